"""What a plan is predicted to take: each node's time on each backend, and the price of each partition."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from passwright.planning.scheduling import transfer_cost
from passwright.planning.scheduling.schedule import FALLBACK
from passwright.planning.speed import Speed
from passwright.planning.view import Flow


@dataclass(frozen=True)
class Costs:
    seconds: Sequence[Sequence[float]]
    """For each lane and then for the fallback, the time of each node. It is infinite where the node can't run."""
    speeds: Sequence[Speed]
    """For each lane."""

    def crossings(
        self, slots: Sequence[int], lanes: Sequence[int], flows: Iterable[Flow], nbytes: Callable[[Any], int]
    ) -> float:
        """The seconds that go into calling partitions and moving values. `lanes` are those of the partitions."""
        total = sum(self.speeds[lane].crossing_ms for lane in lanes) / 1000
        for flow in flows:
            if len(places := set(transfer_cost.places(flow, slots))) > 1:
                size = nbytes(flow.value)
                total += sum(self.speeds[lanes[slot // 2]].transfer_seconds(size) for slot in places - {FALLBACK})
        return total

    def predicted(
        self, slots: Sequence[int], lanes: Sequence[int], flows: Iterable[Flow], nbytes: Callable[[Any], int]
    ) -> float:
        """The seconds of one run, given the slot of each node."""
        own = sum(self.seconds[lanes[slot // 2] if slot % 2 else FALLBACK][node] for node, slot in enumerate(slots))
        return own + self.crossings(slots, lanes, flows, nbytes)
