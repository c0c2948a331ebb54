"""Placing the search's attempts in a plot of time, or of size, against error. The error's axis is logarithmic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from passwright.base.wording import byte_size
from passwright.verification.diagnosis import Attempt

_LEFT_AND_RIGHT, _BOTTOM_AND_TOP = (100, 430), (212, 14)


class Point(NamedTuple):
    x: int
    y: int
    kind: str
    """One of "tried", "estimated" and "chosen"."""
    title: str


class Scatter(NamedTuple):
    points: Sequence[Point] = ()
    across: str = ""
    """The title of the axis along the bottom."""
    costs: Sequence[tuple[int, str]] = ()
    """The labels along the bottom, each after its place."""
    errors: Sequence[tuple[int, float]] = ()
    budget: int | None = None
    """The height of its line."""
    given: int | None = None
    """The place of the line for the time of the model as it was given."""


def scatter(found: Any) -> Scatter:
    """Plot the `attempts` of an `Accuracy` or a `Diagnosis`, with the chosen model and the budget if it has those."""
    tried = [("tried" if each.is_measured else "estimated", each) for each in found.attempts]
    cost, before, limit = (getattr(found, name, None) for name in ("cost", "cost_as_given", "max_error"))
    is_timed = bool(cost and cost.seconds) and (not tried or any(each.seconds for _, each in tried))
    tried = [(kind, each) for kind, each in tried if each.seconds or not is_timed]
    if limit is not None and (is_timed or found.layers):
        tried.append(("chosen", Attempt(sum(each.bytes for each in found.layers), found.error, cost and cost.seconds)))
    shown = [
        (kind, each.seconds if is_timed else each.bytes, each.error)
        for kind, each in tried
        if 0 < each.error < math.inf
    ]
    if not shown:
        return Scatter()
    given = before.seconds if is_timed and before is not None else None
    costs = sorted([each for _, each, _ in shown] + ([given] if given else []))
    powers = sorted(math.log10(error) for error in [error for _, _, error in shown] + ([limit] if limit else []))
    lowest, highest = math.floor(powers[0]), math.floor(powers[-1]) + 1

    def across(amount: float) -> int:
        return round(np.interp(amount, (costs[0], costs[-1]), _LEFT_AND_RIGHT))

    def up(error: float) -> int:
        return round(np.interp(math.log10(error), (lowest, highest), _BOTTOM_AND_TOP))

    def words(amount: float) -> str:
        return f"{amount * 1e6:,.0f} µs" if is_timed else byte_size(amount)

    return Scatter(
        [
            Point(across(x), up(error), kind, f"{kind}: {words(x)}, with an error of {error:.2g}")
            for kind, x, error in shown
        ],
        "time of a call" if is_timed else "size of the weights",
        [
            (across(amount), words(amount))
            for amount in dict.fromkeys((costs[0], (costs[0] + costs[-1]) / 2, costs[-1]))
        ],
        [(up(10.0**power), 10.0**power) for power in range(lowest, highest + 1)],
        up(limit) if limit else None,
        across(given) if given else None,
    )
