"""A range of numbers."""

from __future__ import annotations

import math
from typing import NamedTuple


class Interval(NamedTuple):
    """The numbers from `low` to `high`, both included. By default, all numbers."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def peak(self) -> float:
        """The greatest magnitude in it."""
        return max(-self.low, self.high, 0)

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    def covers(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def widened(self, factor: float) -> Interval:
        """With each end moved outward by this factor of its magnitude."""
        return Interval(self.low - (factor - 1) * abs(self.low), self.high + (factor - 1) * abs(self.high))

    def hull(self, other: Interval) -> Interval:
        """The smallest interval that holds both."""
        return Interval(min(self.low, other.low), max(self.high, other.high))


EMPTY = Interval(math.inf, -math.inf)
