"""The planner's core: put each node of an acyclic graph in a slot, with as few backend slots as possible.

A node's lane is the number of its backend, or FALLBACK. Slots run in order, each belongs to one lane, and
no node's slot comes before a predecessor's. Even slots are the fallback's; each odd slot is a partition.
Nodes are numbered so that predecessors come first, which makes every function here a plain sweep.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from typing import NamedTuple

FALLBACK = -1

Edges = Sequence[Sequence[int]]


class Schedule(NamedTuple):
    slots: list[int]
    """The slot of each node."""
    partitions: list[int]
    """The lane of each partition; partition k is slot 2k + 1."""


class SlotFinder:
    """Finds the nearest slot that a lane owns."""

    def __init__(self, partitions: Sequence[int]) -> None:
        self._owned: dict[int, list[int]] = {}
        for number, lane in enumerate(partitions):
            self._owned.setdefault(lane, []).append(2 * number + 1)

    def at_or_after(self, lane: int, slot: int) -> int:
        if lane == FALLBACK:
            return slot + slot % 2
        return self._owned[lane][bisect_left(self._owned[lane], slot)]

    def at_or_before(self, lane: int, slot: int) -> int:
        if lane == FALLBACK:
            return slot - slot % 2
        return self._owned[lane][bisect_right(self._owned[lane], slot) - 1]


def reverse(predecessors: Edges) -> list[list[int]]:
    successors: list[list[int]] = [[] for _ in predecessors]
    for node, before in enumerate(predecessors):
        for other in before:
            successors[other].append(node)
    return successors


def earliest(predecessors: Edges, lanes: Sequence[int]) -> Schedule:
    """Every node as early as it can run. With one backend no schedule has fewer partitions."""
    backends = set(lanes) - {FALLBACK}
    if len(backends) > 1:
        return _greedy(predecessors, lanes)
    slots = _alternate(predecessors, [lane != FALLBACK for lane in lanes])
    return Schedule(slots, list(backends) * _partitions_in(slots))


def latest(predecessors: Edges, lanes: Sequence[int], partitions: Sequence[int]) -> list[int]:
    """Every node as late as it can run, given the same partitions."""
    finder = SlotFinder(partitions)
    slots = [2 * len(partitions)] * len(lanes)
    for node in reversed(range(len(lanes))):
        slot = slots[node] = finder.at_or_before(lanes[node], slots[node])
        for other in predecessors[node]:
            if slots[other] > slot:
                slots[other] = slot
    return slots


def lower_bound(predecessors: Edges, lanes: Sequence[int]) -> int:
    """Count the partitions that any schedule needs: one for each run of a backend along any one path."""
    backends = set(lanes) - {FALLBACK}
    return sum(_partitions_in(_alternate(predecessors, [lane == own for lane in lanes])) for own in backends)


def worth_moving(predecessors: Edges, lanes: Sequence[int], offers: dict[int, int]) -> Collection[int]:
    """Which fallback nodes to move to the lane on offer: enough for the fewest partitions, and no more."""
    hoped = [offers.get(node, lane) for node, lane in enumerate(lanes)]
    partitions = earliest(predecessors, hoped).partitions
    if len(partitions) >= len(earliest(predecessors, lanes).partitions):
        return ()
    finder, last = SlotFinder(partitions), latest(predecessors, hoped, partitions)
    successors = reverse(predecessors)
    slots: list[int] = []
    moved = set()
    for node, before in enumerate(predecessors):
        ready = max((slots[other] for other in before), default=0)
        lane = lanes[node]
        if node in offers:
            deadline = min((last[other] for other in successors[node]), default=2 * len(partitions))
            if finder.at_or_after(FALLBACK, ready) > deadline:
                lane = offers[node]
                moved.add(node)
        slots.append(finder.at_or_after(lane, ready))
    return moved


def _alternate(predecessors: Edges, supported: Sequence[bool]) -> list[int]:
    slots: list[int] = []
    for before, inside in zip(predecessors, supported):
        slot = 0
        for other in before:
            if slots[other] > slot:
                slot = slots[other]
        slots.append(slot + (slot % 2 != inside))
    return slots


def _partitions_in(slots: Sequence[int]) -> int:
    return (max(slots, default=0) + 1) // 2


def _greedy(predecessors: Edges, lanes: Sequence[int]) -> Schedule:
    """Open, each time, the backend with the most runs still ahead. With several, the minimum is NP-hard."""
    successors = reverse(predecessors)
    ahead = [0] * len(lanes)
    for node in reversed(range(len(lanes))):
        own = lanes[node] != FALLBACK
        after = (ahead[other] + (own and lanes[other] != lanes[node]) for other in successors[node])
        ahead[node] = max(after, default=int(own))

    waiting = [len(before) for before in predecessors]
    ready: dict[int, list[int]] = {lane: [] for lane in sorted({FALLBACK, *lanes})}
    urgency = dict.fromkeys(ready, 0)
    schedule = Schedule([0] * len(lanes), [])

    def release(node: int) -> None:
        ready[lanes[node]].append(node)
        urgency[lanes[node]] = max(urgency[lanes[node]], ahead[node])

    def drain(lane: int, slot: int) -> None:
        while ready[lane]:
            node = ready[lane].pop()
            schedule.slots[node] = slot
            for other in successors[node]:
                waiting[other] -= 1
                if not waiting[other]:
                    release(other)
        urgency[lane] = 0

    for node, before in enumerate(predecessors):
        if not before:
            release(node)
    while True:
        drain(FALLBACK, 2 * len(schedule.partitions))
        lane = max(urgency, key=urgency.__getitem__)
        if not ready[lane]:
            return schedule
        drain(lane, 2 * len(schedule.partitions) + 1)
        schedule.partitions.append(lane)
