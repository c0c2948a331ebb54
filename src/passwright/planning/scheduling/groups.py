"""Nodes that must stay together, and the graph in which each such group is one unit."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from passwright.base.errors import InputError
from passwright.planning.scheduling.schedule import Edges
from passwright.planning.support import op_key
from passwright.planning.view import OUTSIDE, GraphView

_T = TypeVar("_T", bound=Hashable)


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """List the starts and all that following `neighbours` leads to, each once, in the order found."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        new = dict.fromkeys(each for each in neighbours(pending.pop()) if each not in found)
        found |= new
        pending += new
    return list(found)


class DisjointSets:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def find(self, item: int) -> int:
        parents = self._parents
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parent
        return item

    def join(self, items: Iterable[int]) -> None:
        roots = {self.find(item) for item in items}
        self._parents.update(dict.fromkeys(roots, min(roots, default=0)))


class Units(NamedTuple):
    """What the scheduler places. Without groups, each node is its own unit."""

    of: Sequence[int]
    """The unit of each node."""
    members: Sequence[Sequence[int]]
    predecessors: Edges


def find_groups(view: GraphView, patterns: Iterable[Sequence[str]]) -> Iterator[Iterable[int]]:
    """Find the nodes that patterns tie. A pattern is node names, or op types along a path, with "*" for any."""
    named: dict[str, int] = {}
    for pattern in patterns:
        if isinstance(pattern, str) or len(pattern) < 2:
            raise InputError(f"a group must list two or more op types or node names, unlike {pattern!r}")
        named = named or {op.name: node for node, op in enumerate(view.ops)}
        if all(name in named for name in pattern):
            yield [named[name] for name in pattern]
        else:
            view.check_op_names([name for name in pattern if name != "*"], "together")
            yield from _paths(view, [op_key(name) for name in pattern])


def _paths(view: GraphView, types: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The edges that lie on a path with these op types."""
    edges = [(f.producer, user) for f in view.flows() for user in f.consumers if OUTSIDE not in (f.producer, user)]
    reached = {node for node, op in enumerate(view.ops) if types[0] in ("*", *op.aliases)}
    hops = []
    for wanted in types[1:]:
        hops.append([(a, b) for a, b in edges if a in reached and wanted in ("*", *view.ops[b].aliases)])
        reached = {b for _, b in hops[-1]}
    for hop in reversed(hops):
        complete = [(a, b) for a, b in hop if b in reached]
        reached = {a for a, _ in complete}
        yield from complete


def contract(predecessors: Edges, groups: Iterable[Iterable[int]]) -> Units:
    """Merge each group into one unit, together with whatever lies on a path that leaves it and comes back."""
    count = len(predecessors)
    ties = [(a, b) for group in map(list, groups) for a, b in zip(group, [*group[1:], group[0]])]
    if not ties:
        return Units(range(count), [(node,) for node in range(count)], predecessors)
    import networkx

    graph = networkx.DiGraph()
    graph.add_nodes_from(range(count))
    graph.add_edges_from([*ties, *((other, node) for node, before in enumerate(predecessors) for other in before)])
    merged = networkx.condensation(graph)
    inside = {unit: sorted(nodes) for unit, nodes in merged.nodes(data="members")}
    order = list(networkx.lexicographical_topological_sort(merged, key=lambda unit: inside[unit][0]))
    number = {unit: position for position, unit in enumerate(order)}
    return Units(
        [number[merged.graph["mapping"][node]] for node in range(count)],
        [inside[unit] for unit in order],
        [sorted(number[other] for other in merged.predecessors(unit)) for unit in order],
    )
