"""Where each node of a model runs. This is the data behind a `Plan`, with nodes as their numbers in the view."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.planning.assign import Assignment, Objection
from passwright.planning.ranking import Gain, rank
from passwright.planning.scheduling import schedule, transfer_cost
from passwright.planning.view import GraphView


class Segment(NamedTuple):
    """One step of the running order: a partition, or the fallback nodes between two."""

    backend: str | None
    members: list[int]
    """Numbers in the view."""


@dataclass(eq=False, repr=False)
class Placement:
    view: GraphView
    slots: Sequence[int]
    """For each node. Slot 2k + 1 is partition k, and the even ones are the fallback's."""
    backends: Sequence[str]
    """For each partition."""
    objections: dict[int, Objection]
    """For each node on the fallback."""
    assignment: Assignment
    predicted_seconds: float | None = None

    @functools.cached_property
    def segments(self) -> list[Segment]:
        """In running order."""
        members: dict[int, list[int]] = {}
        for node, slot in enumerate(self.slots):
            members.setdefault(slot, []).append(node)
        return [Segment(self.backends[s // 2] if s % 2 else None, members[s]) for s in sorted(members)]

    @functools.cached_property
    def partition_segments(self) -> list[int]:
        """For each partition, its position among the segments."""
        return [number for number, segment in enumerate(self.segments) if segment.backend]

    @functools.cached_property
    def lower_bound(self) -> int:
        lanes = [self.backends.index(self.backends[s // 2]) if s % 2 else schedule.FALLBACK for s in self.slots]
        return schedule.lower_bound(self.view.predecessors, lanes)

    @functools.cached_property
    def boundary_bytes(self) -> int:
        hops = ((flow, len(set(transfer_cost.places(flow, self.slots))) - 1) for flow in self.view.flows())
        return sum(count * self.view.nbytes(flow.value) for flow, count in hops if count)

    @functools.cached_property
    def ranking(self) -> list[Gain]:
        return rank(self.assignment, len(self.partition_segments))

    @functools.cached_property
    def much_fewer(self) -> tuple[int, int] | None:
        """Where minimising would more than halve a plan by priority: the partitions then, and the fallback nodes."""
        assignment = self.assignment
        if assignment.minimize or len(set(self.backends)) < 2 or assignment.find_options is None:
            return None
        lanes, fewest = assignment.chosen("partitions")
        left = sum(lanes[unit] == schedule.FALLBACK for unit in assignment.units.of)
        return (len(fewest.partitions), left) if 2 * len(fewest.partitions) < len(self.backends) else None

    def path_between(self, first: int, second: int) -> list[int]:
        """A shortest path from one partition to a later one through a segment in between; empty if there is none."""
        begin, end = self.partition_segments[first], self.partition_segments[second]
        segments = [segment.members for segment in self.segments[begin : end + 1]]
        predecessors, start = self.view.predecessors, set(segments[0])
        routes: dict[int, tuple[int, int]] = dict.fromkeys(start, (0, -1))
        for node in itertools.chain.from_iterable(segments[1:-1]):
            if reached := [(routes[other][0] + 1, other) for other in predecessors[node] if other in routes]:
                routes[node] = min(reached)
        ends = [(routes[b][0], a, b) for a in segments[-1] for b in predecessors[a] if b in routes and b not in start]
        if not ends:
            return []
        path = list(min(ends)[1:])
        while path[-1] not in start:
            path.append(routes[path[-1]][1])
        return path[::-1]

    def check_fits(self, view: GraphView) -> None:
        if view.signature != self.view.signature:
            raise InputError("the plan was made for another graph; partition this model to get one that fits")
