"""Choosing the nodes that can safely compute in float16 or int32."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.bounds import Bounds, Interval
from passwright.onnx.analysis.facts import MAX_ELEMENTS, Facts
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.operators import COMPARISONS, attribute, selected_inputs
from passwright.onnx.graph.walk import is_standard, reads
from passwright.onnx.precision.float16 import LARGEST, finite_peak
from passwright.onnx.precision.signatures import (
    NARROWINGS,
    TO_FLOAT16,
    TO_INT32,
    Narrower,
    narrow_signature,
    narrowing_for,
)
from passwright.planning.support import Support

_INT32 = Interval(-(2**31), 2**31 - 1)
_ASSUMED_LIMITS = (_INT32.high, 2**24, 2**15, 2**10)
_TAKE_BOUNDS = ("Clip", "Max", "Min", *COMPARISONS)
"""For these, a constant beyond float16's range does what the largest float16 does."""
_STEPS = ("Ceil", "Floor", "Round")


def wanted_narrowings(view: OnnxView, backends: Sequence[Support], *, all_floats: bool) -> dict[ir.Node, Narrower]:
    """The narrowing that gets each refused node taken. With `all_floats`, every other node gets float16."""
    bound, wanted = [backend.for_model(view) for backend in backends], dict[ir.Node, Narrower]()
    choices = [each for each in NARROWINGS if not all_floats or ir.DataType.FLOAT in each]
    for op in view.ops:
        assert isinstance(op, OnnxOp)
        is_taken = not all_floats and any(backend.check(op) for backend in bound)
        offers = () if is_taken else (narrowing_for(backend, op, choices) for backend in bound)
        if narrower := next(filter(None, offers), TO_FLOAT16 if all_floats else None):
            wanted[op.node] = narrower
    return wanted


def unfit_for_float16(facts: Facts, overflowing: Collection[str]) -> set[ir.Node]:
    """The nodes with a value out of range, and the small ones that compute a size, an index or a position."""
    unfit: set[ir.Node] = set()
    exact: set[ir.Value] = set()
    for node in reversed(facts.model.graph):
        narrowed = narrow_signature(node, facts, TO_FLOAT16).inputs
        is_exact = not exact.isdisjoint(node.outputs) and all(_is_small(value, facts) for value in node.outputs)
        if (
            is_exact
            or _has_large_constant(node, facts, narrowed)
            or any(v.name in overflowing for v in (*reads(node), *node.outputs))
        ):
            unfit.add(node)
        to = attribute(node, "to") if is_standard(node, "Cast") else None
        is_step = is_standard(node, *_STEPS) or (to is not None and ir.DataType(to).is_integer())
        for position, value in enumerate(node.inputs):
            if value and facts[value].dtype == ir.DataType.FLOAT and (is_exact or is_step or position not in narrowed):
                exact.add(value)
                unfit.update([node] if is_step and _is_small(value, facts) else ())
    return unfit


def _is_small(value: ir.Value, facts: Facts) -> bool:
    dims = facts[value].dims
    return dims is not None and math.prod(d if isinstance(d, int) else math.inf for d in dims) <= MAX_ELEMENTS


def _has_large_constant(node: ir.Node, facts: Facts, positions: Collection[int]) -> bool:
    tensors = (facts.tensor(node.inputs[at]) for at in positions if not is_standard(node, *_TAKE_BOUNDS))
    return any(tensor is not None and finite_peak(tensor.numpy()) > LARGEST for tensor in tensors)


class Int32Proof(NamedTuple):
    nodes: set[ir.Node]
    """Those whose values all fit."""
    assumption: str | None
    """What that rests on, if anything."""


def fit_for_int32(facts: Facts, nodes: Collection[ir.Node], feeds: Sequence[Mapping[str, np.ndarray]]) -> Int32Proof:
    """Of the limits on the inputs that the feeds keep, assume the loosest that lets as many nodes be narrowed."""
    inputs = [value for value in facts.model.graph.inputs if facts[value].dtype == ir.DataType.INT64]
    arrays = [feed[value.name] for feed in feeds for value in inputs if value.name and value.name in feed]
    seen = max((max(-int(each.min(initial=0)), int(each.max(initial=0))) for each in arrays), default=0)

    def fitting(bounds: Bounds) -> set[ir.Node]:
        return {
            n
            for n in nodes
            if all(_INT32.low <= bounds[v].low <= bounds[v].high <= _INT32.high for v in _narrowed(n, facts))
        }

    best = Int32Proof(fitting(Bounds(facts)), None)
    for limit in (limit for limit in _ASSUMED_LIMITS if limit >= seen and len(best.nodes) < len(nodes)):
        found = fitting(Bounds(facts, dict.fromkeys(inputs, Interval(-limit, limit)), limit))
        if len(found) > len(best.nodes):
            subjects = [f"'{value.name}'" for value in inputs] + ["each dynamic dimension"] * bool(facts.origins)
            best = Int32Proof(found, f"{' and '.join(subjects)} stay within ±{limit:,.0f}")
    return best


def _narrowed(node: ir.Node, facts: Facts) -> Iterator[ir.Value | None]:
    """A Slice's bounds are left out: it clamps them to the axis anyway."""
    inputs, outputs = narrow_signature(node, facts, TO_INT32)
    data = selected_inputs(node)
    for position in inputs:
        is_bound = is_standard(node, "Slice") and position not in data and facts.tensor(node.inputs[position])
        yield from () if is_bound else (node.inputs[position],)
    yield from (node.outputs[position] for position in outputs)
