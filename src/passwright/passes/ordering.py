"""Ordering constraints: check an order, or find the nearest one that holds."""

import graphlib
import heapq
from collections.abc import Iterable, Sequence

from passwright.base.wording import as_names
from passwright.passes.base import Pass
from passwright.passes.errors import OrderError


def stable_order(names: Sequence[str], edges: Iterable[tuple[int, int]]) -> list[int]:
    """Order positions so that each edge runs forward, always taking the earliest one that is free to go."""
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter(dict.fromkeys(range(len(names)), ()))
    for first, then in edges:
        sorter.add(then, first)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(names[at] for at in error.args[1])
        raise OrderError(f"the ordering constraints form a cycle: {cycle}") from None
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def solve(passes: Sequence[Pass]) -> list[Pass]:
    """The passes in an order that meets their constraints. A nested pipeline moves as one."""
    return [passes[at] for at in stable_order([each.name for each in passes], _edges(passes))]


def validate(passes: Sequence[Pass]) -> None:
    """Raise unless the passes, none of them a pipeline, meet their constraints as they stand."""
    present = {each.name for each in passes}
    for each in passes:
        for needed in as_names(each.needs):
            if needed not in present:
                raise OrderError(f"'{each.name}' needs '{needed}', which is not in the pipeline")
    edges = _edges(passes)
    for first, then in edges:
        if first > then:
            stable_order([each.name for each in passes], edges)  # where no order would do, show the cycle
            raise OrderError(
                f"'{passes[first].name}' must run before '{passes[then].name}'; "
                "move it, or let Pipeline.ordered() find the order"
            )


def _edges(passes: Sequence[Pass]) -> list[tuple[int, int]]:
    """List the pairs (earlier, later). `before` and `after` bind every pass of a name, and `needs` the first."""
    places: dict[str, list[int]] = {}
    for at, each in enumerate(passes):
        for leaf in each.leaf_passes():
            places.setdefault(leaf.name, []).append(at)
    edges = []
    for at, each in enumerate(passes):
        for leaf in each.leaf_passes():
            edges += [(at, other) for name in as_names(leaf.before) for other in places.get(name, ())]
            edges += [(other, at) for name in as_names(leaf.after) for other in places.get(name, ())]
            edges += [(other, at) for name in as_names(leaf.needs) for other in places.get(name, ())[:1]]
    return [(first, then) for first, then in edges if first != then]
