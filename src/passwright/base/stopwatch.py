"""Timing several ways of doing one job against each other."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

Contenders = Sequence[Callable[[], object]]

SECONDS = 3.0
"""What one comparison may take, unless that would mean too few rounds."""
_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 101


def race(contenders: Contenders, rounds: int | None = None, seconds: float = SECONDS) -> list[float]:
    """The median seconds of each, over this many `rounds` or else for about this many `seconds`."""
    timed = timed_rounds(contenders, seconds if rounds is None else math.inf)
    return [statistics.median(each) for each in zip(*itertools.islice(timed, rounds or _MOST_ROUNDS))]


def timed_rounds(
    contenders: Contenders,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    before_each: Callable[[], object] = lambda: None,
) -> Iterator[list[float]]:
    """For each round, the time of each contender. They take turns, so that a busy machine slows all alike."""
    for contender in contenders:  # the first call compiles and allocates
        contender()
    deadline = time.perf_counter() + seconds
    for done in itertools.count():
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            return
        times = [0.0] * len(contenders)
        for at in range(len(contenders))[:: -1 if done % 2 else 1]:
            before_each()
            start = clock()
            contenders[at]()
            times[at] = clock() - start
        yield times
