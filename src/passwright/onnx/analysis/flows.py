"""Where the contents of values flow. A Shape or a Size passes none on."""

from collections.abc import Iterable

import onnx_ir as ir

from passwright.onnx.graph.operators import BROADCASTING, UNARY
from passwright.onnx.graph.walk import is_standard, reads
from passwright.planning.scheduling.groups import reachable

Condition = tuple[ir.Value, bool]
"""A mask, and what it must hold at an element."""


def reads_only_sizes(node: ir.Node) -> bool:
    return is_standard(node, "Shape", "Size")


def downstream(starts: Iterable[ir.Value], graph: ir.Graph) -> set[ir.Value]:
    """These values, and all that are computed from their contents."""
    found = set(starts)
    for node in graph:
        if not reads_only_sizes(node) and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def upstream(ends: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and all from whose contents they are computed."""

    def sources(value: ir.Value) -> Iterable[ir.Value]:
        return () if (maker := value.producer()) is None or reads_only_sizes(maker) else reads(maker)

    return set(reachable(ends, sources))


def following_contents(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on the contents of some inputs, and not just on their sizes."""
    return downstream((value for value in graph.inputs if not value.is_initializer()), graph)


def inputs_behind(ends: Iterable[ir.Value], graph: ir.Graph) -> list[ir.Value]:
    """The inputs from whose contents these values are computed."""
    found = upstream(ends)
    return [value for value in graph.inputs if value in found and not value.is_initializer()]


def conditions_of_use(graph: ir.Graph) -> dict[ir.Value, list[Condition]]:
    """Find, for each value that is read, the conditions without which a Where discards an element of it.

    They are followed back through elementwise ops, so each mask broadcasts against the value.
    """
    found: dict[ir.Value, list[Condition]] = {value: [] for value in graph.outputs}
    for node in reversed(graph):
        if reads_only_sizes(node):
            continue
        if not is_standard(node, "Cast", "Clip", "Identity", "IsNaN", *UNARY, *BROADCASTING):
            found.update({value: [] for value in reads(node)})
            continue
        result, first = node.outputs[0], node.inputs[0]
        if node.op_type == "IsNaN" and first in found and (result, False) in found[first]:
            continue  # it only serves to replace the NaNs
        for position, value in enumerate(node.inputs):
            conditions = list(found.get(result, ()))
            if node.op_type == "Where" and position > 0 and first is not None:
                conditions.append((first, position == 1))
            if value is not None:
                found[value] = [each for each in found.get(value, conditions) if each in conditions]
    return found
