"""Finding the outputs that continue inputs, by what the graph does with them."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.flows import inputs_behind
from passwright.onnx.analysis.inputs import KEEP_VALUES
from passwright.onnx.graph.operators import attribute
from passwright.onnx.graph.walk import is_standard, op_name, subgraphs
from passwright.onnx.rewriting.conditions import inputs
from passwright.planning.scheduling.groups import reachable

_MOVES = (KEEP_VALUES | {"Gather", "QuantizeLinear", "DequantizeLinear"}) - {"Concat", "Expand", "Tile"}
_FINAL_STATES = {5: 1, 6: 2}
"""By the position of a recurrent op's initial state, that of the output which continues it."""


class Continued(NamedTuple):
    """An input, and the output that is its next value."""

    input: ir.Value
    output: ir.Value
    join: ir.Node
    """The node that appends to it, updates it or adds to it, or the recurrent op that it starts."""
    axis: int | None
    """The dynamic axis of the input along which it grows, if it does."""


def continued_inputs(facts: Facts) -> Iterator[Continued]:
    """Caches, the histories of filters, and the states of recurrent ops."""
    graph, taken = facts.model.graph, set[ir.Value]()
    owners = {body: node for node in graph.all_nodes() if is_standard(node, "If") for body in subgraphs(node)}
    for start in (value for value in graph.inputs if not value.is_initializer() and facts[value].dims):
        for join, joined in _joins(start, owners, facts):
            axis = _growing_axis(start, join, facts)
            ends = (value for value in _moved(joined, owners, into_concat=True) if value in graph.outputs)
            if end := next((each for each in ends if each not in taken and _fits(each, start, axis, facts)), None):
                taken.add(end)
                yield Continued(start, end, join, axis)
                break


def _moved(start: ir.Value, owners: dict[ir.Graph, ir.Node], *, into_concat: bool) -> list[ir.Value]:
    """The value, and those that only hold some of its elements."""

    def onward(value: ir.Value) -> Iterator[ir.Value]:
        for node, position in value.uses():
            if (op_name(node) in _MOVES and position == 0) or (
                into_concat and is_standard(node, "Concat", "ScatterND")
            ):
                yield from node.outputs
        if value.is_graph_output() and value.graph in owners:
            pairs = zip(value.graph.outputs, owners[value.graph].outputs)
            yield from (outer for inner, outer in pairs if inner is value)

    return reachable([start], onward)


def _joins(start: ir.Value, owners: dict[ir.Graph, ir.Node], facts: Facts) -> Iterator[tuple[ir.Node, ir.Value]]:
    copies = _moved(start, owners, into_concat=False)
    for node, position in (use for value in copies for use in value.uses()):
        if is_standard(node, "GRU", "LSTM", "RNN") and _FINAL_STATES.get(position, 3) < len(node.outputs):
            yield node, node.outputs[_FINAL_STATES[position]]
        elif is_standard(node, "Concat") and position == 0:
            if any(facts.tensor(value) is None and value not in copies for value in inputs(node)[1:]):
                yield node, node.outputs[0]
        elif is_standard(node, "ScatterND") and position == 0 and _is_all_of(inputs(node)[0], start, facts):
            yield node, node.outputs[0]
        elif is_standard(node, "Mul", "Sub"):
            yield from ((add, add.outputs[0]) for add in _gated_sums(node, position))


def _is_all_of(value: ir.Value, start: ir.Value, facts: Facts) -> bool:
    return facts[value].dims == facts[start].dims


def _gated_sums(reader: ir.Node, position: int) -> Iterator[ir.Node]:
    """The Adds of a recurrent cell that is written out: `gate * old + new`, or `gate * (old - new) + new`."""
    products = reader.outputs[0].uses() if is_standard(reader, "Sub") and position == 0 else [(reader, position)]
    for product, at in products:
        if is_standard(product, "Mul") and _is_gate(inputs(product)[1 - at]):
            yield from (add for add in product.outputs[0].consumers() if is_standard(add, "Add"))


def _is_gate(value: ir.Value) -> bool:
    if (maker := value.producer()) is None:
        return False
    if is_standard(maker, "Sub"):  # one minus a gate
        return _is_gate(inputs(maker)[1])
    return _is_gate(inputs(maker)[0]) if op_name(maker) in _MOVES else is_standard(maker, "HardSigmoid", "Sigmoid")


def _growing_axis(start: ir.Value, join: ir.Node, facts: Facts) -> int | None:
    if not is_standard(join, "Concat") or not (dims := facts[inputs(join)[0]].dims):
        return None
    length, own = dims[attribute(join, "axis")], facts.dims(start)
    return own.index(length) if not isinstance(length, int) and length in own else None


def _fits(output: ir.Value, start: ir.Value, axis: int | None, facts: Facts) -> bool:
    """Whether the output could be fed as that input."""
    dims = facts[output].dims or output.shape
    if (facts[output].dtype or output.dtype) != start.dtype or (dims and len(dims) != len(facts.dims(start))):
        return False
    pairs = (pair for at, pair in enumerate(zip(dims or (), facts.dims(start))) if at != axis)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def feeding(cache: Continued, graph: ir.Graph) -> list[ir.Value]:
    """The inputs from which its new entries are computed."""
    return inputs_behind(inputs(cache.join)[1:], graph)
