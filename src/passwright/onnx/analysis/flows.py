"""Where the contents of values flow. A Shape or a Size passes none on."""

from collections.abc import Iterable

import onnx_ir as ir

from passwright.onnx.graph.walk import is_standard, reads
from passwright.planning.scheduling.groups import reachable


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
