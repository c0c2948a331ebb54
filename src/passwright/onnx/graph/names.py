"""Keeping the names of values and nodes unique."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from passwright.onnx.graph.walk import defined, inner_nodes, label, nested_graphs, subgraphs


class Names:
    """The names in use in a scope and all scopes inside it."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._counts = Counter(taken)
        self._suffixes: Counter[str] = Counter()

    @classmethod
    def of_values(cls, graphs: Sequence[ir.Graph]) -> Names:
        return cls(value.name for graph in graphs for value in defined(graph))

    def claim(self, wanted: str) -> str:
        """The wanted name if it is free, else one like it."""
        name = wanted
        while self._counts[name] > 0:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._counts[name] += 1
        return name

    def release(self, name: str | None) -> None:
        self._counts[name] -= 1

    def is_shared(self, name: str | None) -> bool:
        return self._counts[name] > 1


def rename_shadowing(root: ir.Graph) -> None:
    """Rename each value of a subgraph that has the name of one around it.

    A file refers to values by name, so once a read is redirected or a definition moved, such a name means another.
    """
    graphs = nested_graphs(root)
    if len(graphs) == 1:
        return
    names, around = Names.of_values(graphs), {root: ChainMap[str | None, None]()}
    fixed = named_interfaces(root)
    for graph in graphs:
        for value in list(defined(graph)):
            if value.name and value.name in around[graph] and value not in fixed:
                value.name = names.claim(value.name)
        visible = around[graph].new_child({value.name: None for value in defined(graph)})
        around |= {body: visible for node in graph for body in subgraphs(node)}


def names_of(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name for value in values if value.name)


def named_interfaces(nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """The inputs and outputs of the bodies of other domains' ops. BeamSearch, for one, finds them by name."""
    foreign = (each for node in nodes for each in (node, *inner_nodes(node)) if each.domain)
    return {value for node in foreign for body in subgraphs(node) for value in (*body.inputs, *body.outputs)}


def name_nodes(graph: ir.Graph) -> None:
    """Give each node a name of its own, by which a runtime can say where it went."""
    taken = Names(())
    for node in graph:
        node.name = taken.claim(label(node))
