"""Placing the search's attempts in a plot of size against error. The error's axis is logarithmic."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passwright.verification.diagnosis import Attempt

_LEFT_AND_RIGHT, _BOTTOM_AND_TOP = (100, 430), (226, 14)


class Scatter(NamedTuple):
    points: list[tuple[int, int, Attempt]]
    sizes: list[tuple[int, int]]
    """The labels along the bottom, each after its place."""
    errors: list[tuple[int, float]]


def scatter(attempts: Sequence[Attempt]) -> Scatter:
    if not (shown := [each for each in attempts if 0 < each.error < math.inf]):
        return Scatter([], [], [])
    sizes, powers = sorted(each.bytes for each in shown), sorted(math.log10(each.error) for each in shown)
    lowest, highest = math.floor(powers[0]), math.floor(powers[-1]) + 1

    def across(size: int) -> int:
        return round(np.interp(size, (sizes[0], sizes[-1] + 1), _LEFT_AND_RIGHT))

    def up(power: float) -> int:
        return round(np.interp(power, (lowest, highest), _BOTTOM_AND_TOP))

    return Scatter(
        [(across(each.bytes), up(math.log10(each.error)), each) for each in shown],
        [(across(size), size) for size in dict.fromkeys((sizes[0], sizes[-1]))],
        [(up(power), 10.0**power) for power in range(lowest, highest + 1)],
    )
