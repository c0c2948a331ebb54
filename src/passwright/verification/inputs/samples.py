"""The inputs on which a model is judged, each with the original's outputs."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from passwright.base.interval import Interval
from passwright.base.progress import report_progress
from passwright.base.spool import Spool
from passwright.verification.executable import Values
from passwright.verification.harness import Harness
from passwright.verification.observers import Ranges, Statistics, Watch, merged, statistics_of, watched_names

_HELD_OUT_ONE_IN = 4


class Sample(NamedTuple):
    feed: Values
    expected: Values
    """What the original makes of the feed."""

    @property
    def has_empty_input(self) -> bool:
        return 0 in map(np.size, self.feed.values())


class Samples:
    """First the ordinary samples, then the edge cases derived from them. They are read one at a time."""

    def __init__(self, *, are_given: bool) -> None:
        self.are_given = are_given
        """Whether the ordinary ones are the user's, and not generated."""
        self.ordinary, self.edges = Spool[Sample](), Spool[Sample]()

    def __len__(self) -> int:
        return len(self.ordinary) + len(self.edges)

    def __getitem__(self, number: int) -> Sample:
        return self.edges[number - len(self.ordinary)] if self.is_edge(number) else self.ordinary[number]

    def __iter__(self) -> Iterator[Sample]:
        yield from self.ordinary
        yield from self.edges

    def is_edge(self, number: int) -> bool:
        return len(self.ordinary) <= number < len(self)

    def feeds(self) -> Iterator[Values]:
        return (sample.feed for sample in self)

    def calibration(self) -> Iterator[Sample]:
        """The ordinary samples on which scales may be chosen.

        Every fourth is held out, so that some of the error is measured on inputs that the choice did not see.
        One that holds the least or the greatest number of an input is never held out.
        """
        for number, sample in enumerate(self.ordinary, 1):
            if number % _HELD_OUT_ONE_IN or self._holds_an_extreme(sample):
                yield sample

    @functools.cached_property
    def ranges(self) -> dict[str, Interval]:
        """The range of each input over the ordinary samples."""
        statistics: Statistics = {Ranges(): {}}
        for feed, _ in self.ordinary:
            statistics = merged(statistics, statistics_of(feed, {Ranges(): feed}))
        return statistics[Ranges()]

    def statistics(self, model: Harness, watch: Watch) -> Statistics:
        """The ranges of the inputs, and the watched statistics from one run of the model on each calibration sample."""
        statistics: Statistics = {Ranges(): self.ranges}
        if watch:
            report_progress("observing each value on the samples")
            with model.load(watched_names(watch)) as executable:
                for sample in self.calibration():
                    statistics = merged(statistics, executable.observe(sample.feed, watch)[1])
        return statistics

    def drop_edges(self, is_dropped: Callable[[Sample], bool]) -> bool:
        """Leave out some edge cases. Returns whether there were any."""
        count = len(self.edges)
        self.edges = Spool(sample for sample in self.edges if not is_dropped(sample))
        return len(self.edges) < count

    def _holds_an_extreme(self, sample: Sample) -> bool:
        own = statistics_of(sample.feed, {Ranges(): sample.feed})[Ranges()]
        floats = (name for name in own if sample.feed[name].dtype.kind == "f")
        return any(
            own[name].low == self.ranges[name].low or own[name].high == self.ranges[name].high for name in floats
        )
