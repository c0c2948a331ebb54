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

    def hull(self, other: Interval) -> Interval:
        """The smallest interval that holds both."""
        return Interval(min(self.low, other.low), max(self.high, other.high))


EMPTY = Interval(math.inf, -math.inf)
