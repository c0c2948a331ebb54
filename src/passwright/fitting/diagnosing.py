"""Diagnosing a model on a device, as it is there before any repair."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.wording import counted
from passwright.fitting.attribution import Share
from passwright.fitting.variants import Choices, Prepared, Workshop
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.walk import label, op_name
from passwright.onnx.precision.float16 import LARGEST, finite_peak
from passwright.verification.diagnosis import Diagnosis, ErrorSource, Overflow

_VERBS = {"Add": "adds", "Exp": "takes the exponential of", "Mul": "multiplies", "Pow": "takes a power of"}
_VERBS |= dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), "sums products of")
_NEGLIGIBLE = 1e-6


def diagnosis(workshop: Workshop, ranked: int, notes: list[str]) -> Diagnosis:
    device = workshop.device
    variant = workshop.measured(workshop.narrowed(Choices(), Prepared(workshop.model, [], None)))
    try:
        if variant.failure is not None:
            raise Failure("refused", variant.failure)
        with workshop.attribution(variant) as attribution:
            ops, nodes = (
                attribution.by_op_type(),
                [each for each in attribution.by_node(ranked) if len(each.nodes) == 1],
            )
            in_context = attribution.wrong_in_context(variant.error, _NEGLIGIBLE) if device.is_real else []
    except Failure as failure:
        raise InputError(f"{device.name} can't run the model: {failure.detail}") from failure
    if variant.refusals:
        notes = [
            *notes,
            f"{device.name} leaves {counted(len(variant.refusals), 'node')} to the CPU",
        ]
    overflows = (
        _overflows(workshop.original.rewritten(workshop.model), workshop.ranges(workshop.model))
        if workshop.is_half
        else ()
    )
    return Diagnosis(
        device.name,
        variant.error,
        list(map(_source, nodes[:ranked])),
        list(map(_source, ops)),
        list(overflows),
        list(map(label, in_context)),
        notes,
    )


def _source(share: Share) -> ErrorSource:
    return ErrorSource(op_name(share.nodes[0]), tuple(map(label, share.nodes)), share.error)


def _overflows(harness: OnnxHarness, ranges: dict[str, tuple[float, float]]) -> Iterator[Overflow]:
    """Only where each begins: the nodes that read an overflowed value are left out."""
    facts = harness.view.facts
    for node in (op.node for op in harness.view.ops):
        given = {
            value: _peak(value, facts, ranges)
            for value in node.inputs
            if value and facts[value].dtype == ir.DataType.FLOAT
        }
        large = [value for value, peak in given.items() if peak > LARGEST]
        if any(value.producer() is not None and facts.tensor(value) is None for value in large):
            continue
        if large:
            kind = "input" if facts.tensor(large[0]) is None else "constant"
            yield Overflow(label(node), op_name(node), given[large[0]], f"it reads the {kind} '{large[0].name}'")
        elif (peak := max(_peak(value, facts, ranges) for value in node.outputs)) > LARGEST:
            operands = " and ".join(f"'{value.name}' (up to {size:.3g})" for value, size in given.items()) or "integers"
            yield Overflow(
                label(node), op_name(node), peak, f"it {_VERBS.get(op_name(node), 'is computed from')} {operands}"
            )


def _peak(value: ir.Value, facts: Facts, ranges: dict[str, tuple[float, float]]) -> float:
    if facts[value].dtype != ir.DataType.FLOAT:
        return 0.0
    tensor = facts.tensor(value)
    return finite_peak(np.array(ranges.get(value.name or "", ())) if tensor is None else tensor.numpy())
