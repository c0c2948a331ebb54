"""What the search and each kind of move share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from passwright.fitting.fitter import Candidate, Fitter
from passwright.measuring import policy
from passwright.verification.diagnosis import ErrorSource


@dataclass(frozen=True)
class Goal:
    """What the search is after, and how it ranks candidates."""

    max_error: float
    is_on_device: bool
    samples: int

    @property
    def aim(self) -> float:
        """The error that leaves a margin for the next input."""
        evidence = min((self.samples - 1) / policy.MANY_SAMPLES, 1)
        return self.max_error * (policy.AIM_OF_ONE + (policy.AIM_OF_MANY - policy.AIM_OF_ONE) * evidence)

    @property
    def widens_above(self) -> float:
        """The error above which nodes go to float32. On a device that costs a partition, which no margin is worth."""
        return self.max_error if self.is_on_device else self.aim

    def is_met_by(self, candidate: Candidate) -> bool:
        return candidate.error <= self.max_error

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Lower is better. Within the budget, nodes that are off the device or in float32 count the most."""
        if not self.is_met_by(candidate):
            return math.inf, candidate.error, candidate.measured.failure is not None
        (partitions, work_on_cpu, _), recipe = candidate.footprint, candidate.recipe
        placement = candidate.error > self.widens_above, partitions, work_on_cpu, len(candidate.kept)
        if candidate.error > self.aim:
            return *placement, math.inf, candidate.error
        return *placement, recipe.layer_cost, recipe.choices.activation_bits or math.inf, candidate.error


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
        self.notes: list[str] = []

    def openings(self, prepared: Candidate) -> Iterator[Candidate]:
        """Yield ever better candidates to begin the climb with. The search takes the last that it has time for."""
        return iter(())

    @abstractmethod
    def after(self, current: Candidate) -> Iterator[Move]:
        """Yield the moves that may improve a measured candidate."""

    def closing(self, best: Candidate) -> Candidate:
        """Give the candidate to deliver in place of the climb's best."""
        return best
