"""What the search and each kind of move share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from passwright.fitting.fitter import Candidate, Fitter
from passwright.verification.diagnosis import ErrorSource

UNEXPLAINED = 3
"""A device that errs this many times more than its stand-in has another fault than rounding."""


@dataclass(frozen=True)
class Goal:
    """What the search is after, and how it ranks candidates."""

    max_error: float
    is_on_device: bool

    def is_proven_by(self, candidate: Candidate) -> bool:
        """Whether the next input is likely to meet the budget too."""
        return candidate.measured.next_error <= self.max_error

    def aim_for(self, candidate: Candidate) -> float:
        """The worst error at which a model like this one would be proven."""
        error, next_error = candidate.error, candidate.measured.next_error
        return self.max_error * (error / next_error if 0 < error < next_error < math.inf else 1)

    def needs_wider(self, candidate: Candidate) -> bool:
        """Whether nodes should go to float32. On a device that costs a partition, which no margin is worth."""
        if self.is_on_device or not candidate.error:  # only more samples can prove a share that is already 0
            return not self.is_met_by(candidate)
        return not self.is_proven_by(candidate)

    def is_met_by(self, candidate: Candidate) -> bool:
        return candidate.error <= self.max_error

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Lower is better. Within the budget, nodes that are off the device or in float32 count the most."""
        if not self.is_met_by(candidate):
            return math.inf, candidate.error, candidate.measured.failure is not None
        (partitions, work_on_cpu, _), recipe = candidate.footprint, candidate.recipe
        placement = self.needs_wider(candidate), partitions, work_on_cpu, len(candidate.kept)
        if not self.is_proven_by(candidate):
            return *placement, math.inf, math.inf, candidate.measured.next_error
        costs = candidate.seconds, recipe.layer_cost, recipe.choices.activation_bits or math.inf
        return *placement, *costs, candidate.error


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

    @classmethod
    def suits(cls, current: Candidate, goal: Goal) -> bool:
        """False if it has no move to make, whatever it might measure."""
        return True

    def openings(self, prepared: Candidate) -> Iterator[Candidate]:
        """Yield ever better candidates to begin the climb with. The search takes the last that it has time for."""
        return iter(())

    @abstractmethod
    def after(self, current: Candidate) -> Iterator[Move]:
        """Yield the moves that may improve a measured candidate."""

    def closing(self, best: Candidate) -> Candidate:
        """Give the candidate to deliver in place of the climb's best."""
        return best
