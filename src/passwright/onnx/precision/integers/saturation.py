"""The numbers of a value that its readers can tell apart. Its grid need hold no others."""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import optional_input, selected_inputs
from passwright.onnx.graph.walk import is_standard, op_name, use_count
from passwright.onnx.rewriting.conditions import inputs

_FLAT_BEYOND = {"Erf": 3.5, "Sigmoid": 12, "Tanh": 6}
"""Past this magnitude of its input, each curve moves by less than one step of 16 bits."""
_CHANGING = ("Clip", "Resize", "TopK")
_ALL = Interval()


def numbers_that_count(facts: Facts, extent_of: Callable[[ir.Value], Interval]) -> dict[ir.Value, Interval]:
    """For each computed value, an interval around 0 to which it could be clipped without changing any output."""
    counted: dict[ir.Value, Interval] = {}

    def read_by(node: ir.Node, position: int) -> Interval:
        if node.graph is not facts.model.graph:
            return _ALL
        if limit := _FLAT_BEYOND.get(op_name(node)):
            return Interval(-limit, limit)
        after = _hull([counted[each] for each in node.outputs if use_count(each)])
        if is_standard(node, "Concat") or (
            selected_inputs(node) == [position] == [0] and node.op_type not in _CHANGING
        ):
            return after
        if (clipped := _clipped_to(node, position, facts)) is not None:
            return Interval(max(after.low, min(clipped.low, 0)), min(after.high, max(clipped.high, 0)))
        if is_standard(node, "Add") and after != _ALL:
            other = extent_of(inputs(node)[1 - position]).hull(Interval(0, 0))
            return Interval(after.low - other.high, after.high - other.low)
        return _ALL

    for node in reversed(facts.model.graph):
        for value in node.outputs:
            is_open = value.is_graph_output() or facts[value].dtype != ir.DataType.FLOAT
            counted[value] = _ALL if is_open else _hull([read_by(*use) for use in value.uses()])
    return counted


def _clipped_to(node: ir.Node, position: int, facts: Facts) -> Interval | None:
    """The bounds that the node puts on this input, if it does nothing else."""
    if is_standard(node, "Relu"):
        return Interval(0, math.inf)
    if is_standard(node, "Clip") and not position:
        low, high = (optional_input(node, at) for at in (1, 2))
    elif is_standard(node, "Max") and len(node.inputs) == 2:
        low, high = node.inputs[1 - position], None
    else:
        return None
    if any(bound is not None and facts.tensor(bound) is None for bound in (low, high)):
        return None
    return Interval(
        -math.inf if low is None else float(facts.array(low).min(initial=math.inf)),
        math.inf if high is None else float(facts.array(high).max(initial=-math.inf)),
    )


def _hull(intervals: list[Interval]) -> Interval:
    return functools.reduce(Interval.hull, intervals) if intervals else _ALL
