"""What the search and each kind of move share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from passwright.fitting.fitter import Candidate, Fitter
from passwright.verification.diagnosis import ErrorSource

_AIM_OF_ONE, _AIM_OF_MANY, _MANY = 0.65, 0.95, 24
"""The share of the budget that the worst sample may use, as other inputs may do worse."""


@dataclass(frozen=True)
class Goal:
    max_error: float
    is_on_device: bool
    samples: int

    @property
    def aim(self) -> float:
        return self.max_error * (_AIM_OF_ONE + (_AIM_OF_MANY - _AIM_OF_ONE) * min((self.samples - 1) / _MANY, 1))

    @property
    def widens_above(self) -> float:
        """On a device, a node in float32 costs a partition, which a mere margin is not worth."""
        return self.max_error if self.is_on_device else self.aim

    def is_met_by(self, candidate: Candidate) -> bool:
        return candidate.error <= self.max_error

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Lower is better. Within the budget, nodes that are off the device or in float32 count the most."""
        if not self.is_met_by(candidate):
            return math.inf, candidate.error, candidate.measured.failure is not None
        (partitions, work_on_cpu, _), widths = candidate.footprint, candidate.recipe.widths
        placement = candidate.error > self.widens_above, partitions, work_on_cpu, len(candidate.kept)
        if candidate.error > self.aim:
            return *placement, math.inf, candidate.error
        return *placement, widths.cost, widths.activation_bits or math.inf, candidate.error


class Move(NamedTuple):
    """A candidate to measure next."""

    candidate: Candidate
    is_progress: Callable[[Candidate], bool]
    """Whether to go on from it, once it is measured."""


class Moves(ABC):
    """One kind of change. It lasts for a search, and remembers what it has tried."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        self.fitter, self.testbed, self.goal = fitter, fitter.testbed, goal
        self.causes: list[ErrorSource] = []
        """The nodes that it has found to cause the error."""

    @abstractmethod
    def after(self, current: Candidate) -> Iterator[Move]:
        """The moves that may improve a measured candidate."""
