"""Choosing a lane for each unit where several backends take it, for few partitions or for a short time.

Both problems are NP-hard. Each function here is a few sweeps over the graph, and offers one candidate.
"""

import heapq
from collections.abc import Callable, Sequence

from passwright.planning.scheduling.schedule import FALLBACK, Edges, Schedule, reverse

LaneOptions = Sequence[Sequence[int]]
"""For each unit, the lanes that take it, by priority. Empty for one that only the fallback has."""


def few_partitions(predecessors: Edges, options: LaneOptions) -> Schedule:
    """Schedule every unit that a backend takes on one, in few partitions. It sweeps both ways."""
    end = len(options) - 1
    forward = _longest_first(predecessors, options)
    mirrored = [[end - user for user in users] for users in reversed(reverse(predecessors))]
    backward = _longest_first(mirrored, options[::-1])
    if len(forward.partitions) <= len(backward.partitions):
        return forward
    slots = [2 * len(backward.partitions) - slot for slot in reversed(backward.slots)]
    return Schedule(slots, backward.partitions[::-1])


def _longest_first(predecessors: Edges, options: LaneOptions) -> Schedule:
    """Open, each time, the best lane for the ready unit that has most partitions still ahead, and fill it."""
    successors = reverse(predecessors)
    # For each unit and each of its lanes, the partitions that must follow along some path.
    ahead: list[dict[int, int]] = [{} for _ in options]
    for unit in reversed(range(len(options))):
        for lane in options[unit] or [FALLBACK]:
            onward = (
                min(count + (other not in (lane, FALLBACK)) for other, count in ahead[user].items())
                for user in successors[unit]
            )
            ahead[unit][lane] = max(onward, default=0)

    schedule, waiting = Schedule([-1] * len(options), []), list(map(len, predecessors))
    ready: dict[int, list[int]] = {lane: [] for lanes in ahead for lane in lanes} | {FALLBACK: []}
    urgent: list[tuple[int, int, int]] = []

    def release(unit: int) -> None:
        for lane in ahead[unit]:
            ready[lane].append(unit)
        if options[unit]:
            heapq.heappush(urgent, (-min(ahead[unit].values()), len(options[unit]), unit))

    def fill(lane: int, slot: int) -> None:
        while ready[lane]:
            if schedule.slots[unit := ready[lane].pop()] < 0:
                schedule.slots[unit] = slot
                for user in successors[unit]:
                    waiting[user] -= 1
                    if not waiting[user]:
                        release(user)

    for unit in [unit for unit, count in enumerate(waiting) if not count]:
        release(unit)
    fill(FALLBACK, 0)
    while urgent:
        if schedule.slots[unit := heapq.heappop(urgent)[-1]] < 0:
            schedule.partitions.append(min(ahead[unit], key=ahead[unit].__getitem__))
            fill(schedule.partitions[-1], 2 * len(schedule.partitions) - 1)
            fill(FALLBACK, 2 * len(schedule.partitions))
    return schedule


def quickest_lanes(
    order: Sequence[int],
    options: LaneOptions,
    seconds: Callable[[int, int], float],
    switch: Callable[[int, int, int], float],
) -> list[int]:
    """The lanes that take least time if the units run in this order: a shortest path. `options` list the fallback too.

    `seconds` is given a unit and a lane. `switch` is given a position in the order, and the lanes before and after it.
    """
    spent, choices = {FALLBACK: 0.0}, list[dict[int, int]]()
    for position, unit in enumerate(order):
        routes = {}
        for lane in options[unit]:
            switches = {old: 0 if old == lane else switch(position, old, lane) for old in spent}
            routes[lane] = min((total + switches[old], old) for old, total in spent.items())
        spent = {lane: total + seconds(unit, lane) for lane, (total, _) in routes.items()}
        choices.append({lane: old for lane, (_, old) in routes.items()})
    lanes, lane = [FALLBACK] * len(order), min(spent, key=spent.__getitem__)
    for unit, previous in zip(reversed(order), reversed(choices)):
        lanes[unit], lane = lane, previous[lane]
    return lanes
