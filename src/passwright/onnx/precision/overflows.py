"""Finding where a model's values leave the range of float16, and why."""

from collections.abc import Iterator

import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.walk import label, op_name
from passwright.onnx.precision.scaling import LARGEST
from passwright.verification.diagnosis import Overflow
from passwright.verification.observers import finite_peak

_VERBS = {"Add": "adds", "Exp": "takes the exponential of", "Mul": "multiplies", "Pow": "takes a power of"}
_VERBS |= dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), "sums products of")


def overflows_in(view: OnnxView, peaks: dict[str, Interval]) -> Iterator[Overflow]:
    """The nodes at which a value first leaves float16's range. Those that only read such a value are left out."""
    facts = view.facts
    for node in (op.node for op in view.ops):
        given = {
            value: _peak(value, facts, peaks)
            for value in node.inputs
            if value and facts[value].dtype == ir.DataType.FLOAT
        }
        large = [value for value, peak in given.items() if peak > LARGEST]
        if any(value.producer() is not None and facts.tensor(value) is None for value in large):
            continue
        if large:
            kind = "input" if facts.tensor(large[0]) is None else "constant"
            yield Overflow(label(node), op_name(node), given[large[0]], f"it reads the {kind} '{large[0].name}'")
        elif (peak := max(_peak(value, facts, peaks) for value in node.outputs)) > LARGEST:
            operands = " and ".join(f"'{value.name}' (up to {size:.3g})" for value, size in given.items()) or "integers"
            yield Overflow(
                label(node), op_name(node), peak, f"it {_VERBS.get(op_name(node), 'is computed from')} {operands}"
            )


def _peak(value: ir.Value, facts: Facts, peaks: dict[str, Interval]) -> float:
    if facts[value].dtype != ir.DataType.FLOAT:
        return 0.0
    tensor = facts.tensor(value)
    return peaks.get(value.name or "", Interval(0, 0)).high if tensor is None else finite_peak(tensor.numpy())
