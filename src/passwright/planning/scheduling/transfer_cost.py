"""Among schedules with the same partitions, find one that moves few bytes.

A value costs its size once for each place that reads it but does not hold it. Each partition is a place,
and the fallback, with the caller, is one more.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from passwright.planning.scheduling.groups import DisjointSets
from passwright.planning.scheduling.schedule import FALLBACK, Edges, Schedule, SlotFinder, latest, reverse
from passwright.planning.view import OUTSIDE, Flow


def place(slot: int) -> int:
    return slot if slot % 2 else FALLBACK


def places(flow: Flow, slots: Sequence[int]) -> list[int]:
    """Where the flow's producer is, and then each of its consumers."""
    return [FALLBACK if node == OUTSIDE else place(slots[node]) for node in (flow.producer, *flow.consumers)]


def cheapest(
    predecessors: Edges,
    lanes: Sequence[int],
    first: Schedule,
    flows: Callable[[], Iterable[Flow]],
    nbytes: Callable[[Any], int],
) -> list[int]:
    """Slots that cost no more than the earliest ones, nor than the latest."""
    last = latest(predecessors, lanes, first.partitions)
    loose = {node for node, (early, late) in enumerate(zip(first.slots, last)) if early != late}
    movable = {node for node in loose if lanes[node] != FALLBACK}
    if not movable:
        return first.slots
    at_stake = [flow for flow in flows() if flow.producer in movable or not movable.isdisjoint(flow.consumers)]
    sizes = [nbytes(flow.value) for flow in at_stake]

    # Regions of loose nodes that share no edge and no value can each take their own better extreme.
    regions = DisjointSets()
    for node in loose:
        regions.join([node, *(other for other in predecessors[node] if other in loose)])
    ends = [[node for node in (flow.producer, *flow.consumers) if node in movable] for flow in at_stake]
    for nodes in ends:
        regions.join(nodes)
    saving: Counter[int] = Counter()
    for flow, nodes, size in zip(at_stake, ends, sizes):
        saving[regions.find(nodes[0])] += size * (len(set(places(flow, first.slots))) - len(set(places(flow, last))))
    slots = list(first.slots)
    for node in loose:
        if saving[regions.find(node)] > 0:
            slots[node] = last[node]

    _Slider(predecessors, lanes, first.partitions, slots, at_stake, sizes).settle(sorted(loose))
    return slots


class _Slider:
    """Moves single nodes wherever that costs nothing, so that a cut slides along a chain to its narrowest value."""

    def __init__(
        self,
        predecessors: Edges,
        lanes: Sequence[int],
        partitions: Sequence[int],
        slots: list[int],
        flows: Sequence[Flow],
        sizes: Sequence[int],
    ) -> None:
        self._predecessors, self._lanes, self._slots = predecessors, lanes, slots
        self._finder, self._end = SlotFinder(partitions), 2 * len(partitions)
        self._touching: dict[int, list[tuple[int, Counter[int]]]] = {}
        for flow, size in zip(flows, sizes):
            nodes = {flow.producer, *flow.consumers}
            census = Counter(FALLBACK if node == OUTSIDE else place(slots[node]) for node in nodes)
            for node in nodes:
                self._touching.setdefault(node, []).append((size, census))

    def settle(self, loose: Sequence[int]) -> None:
        slots, successors = self._slots, reverse(self._predecessors)
        for node in reversed(loose):
            limit = min((slots[other] for other in successors[node]), default=self._end)
            self._try(node, self._finder.at_or_before(self._lanes[node], limit))
        for node in loose:
            limit = max((slots[other] for other in self._predecessors[node]), default=0)
            self._try(node, self._finder.at_or_after(self._lanes[node], limit))

    def _try(self, node: int, slot: int) -> None:
        here, there = place(self._slots[node]), place(slot)
        if here != there:
            touching = self._touching.get(node, ())
            if sum(size * ((not census[there]) - (census[here] == 1)) for size, census in touching) > 0:
                return
            for _, census in touching:
                census[here] -= 1
                census[there] += 1
        self._slots[node] = slot
