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

    def predicted(
        self, slots: Sequence[int], lanes: Sequence[int], flows: Iterable[Flow], nbytes: Callable[[Any], int]
    ) -> float:
        """Predict the seconds of one run, from the slot of each node and the lane of each partition."""
        own = sum(self.seconds[lanes[slot // 2] if slot % 2 else FALLBACK][node] for node, slot in enumerate(slots))
        crossing = sum(self.speeds[lane].crossing_ms for lane in lanes) / 1000
        for flow in flows:
            if len(places := set(transfer_cost.places(flow, slots))) > 1:
                size = nbytes(flow.value)
                crossing += sum(self.speeds[lanes[slot // 2]].transfer_seconds(size) for slot in places - {FALLBACK})
        return own + crossing
