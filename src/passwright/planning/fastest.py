"""The plan that is predicted to take least time."""

import itertools
from collections.abc import Sequence

from passwright.planning.assign import Assignment, Scheduled
from passwright.planning.costs import Costs
from passwright.planning.scheduling import aims
from passwright.planning.scheduling.schedule import FALLBACK
from passwright.planning.view import OUTSIDE, Flow, GraphView

_CLEAR_GAIN = 0.95
"""A plan that mixes lanes rests on more guesses than the plain ones, so it must be predicted this much quicker."""


def fastest(view: GraphView, assignment: Assignment, costs: Costs) -> Scheduled:
    """Pick the quickest plan: by priority, for fewest partitions, on one backend or none, or mixed by cost."""
    flows, units = view.flows(), assignment.units

    def predicted(candidate: Scheduled) -> float:
        slots = [candidate.schedule.slots[unit] for unit in units.of]
        return costs.predicted(slots, candidate.schedule.partitions, flows, view.nbytes)

    def seconds(unit: int, lane: int) -> float:
        return sum(costs.seconds[lane][node] for node in units.members[unit])

    plain = list(assignment.candidates(assignment.options))
    order = sorted(range(len(units.members)), key=plain[0].schedule.slots.__getitem__)
    live = _live_bytes(view, flows, {unit: at for at, unit in enumerate(order)}, units.of)

    def switch(position: int, old: int, new: int) -> float:
        moving = sum(costs.speeds[lane].transfer_seconds(live[position]) for lane in {old, new} - {FALLBACK})
        return moving + (0 if new == FALLBACK else costs.speeds[new].crossing_ms / 1000)

    options = [
        lanes if lanes and assignment.is_held(unit) else [*lanes, FALLBACK]
        for unit, lanes in enumerate(assignment.options)
    ]
    none = assignment.scheduled([lanes[-1] for lanes in options])
    best = min([*plain, none], key=predicted)
    mixed = assignment.scheduled(aims.quickest_lanes(order, options, seconds, switch))
    return mixed if predicted(mixed) < _CLEAR_GAIN * predicted(best) else best


def _live_bytes(view: GraphView, flows: Sequence[Flow], position: dict[int, int], unit_of: Sequence[int]) -> list[int]:
    """For each position in the order, the bytes that are made before it and read from there on."""
    changes = [0] * (len(position) + 1)
    for flow in flows:
        start = 0 if flow.producer == OUTSIDE else position[unit_of[flow.producer]] + 1
        end = max((position[unit_of[user]] + 1 for user in flow.consumers if user != OUTSIDE), default=0)
        if start < end:
            changes[start] += (size := view.nbytes(flow.value))
            changes[end] -= size
    return list(itertools.accumulate(changes))
