"""The inputs on which a model is judged, each with the original's outputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from passwright.base.spool import Spool
from passwright.verification.executable import Values
from passwright.verification.inputs.feeds import Origin


class Sample(NamedTuple):
    feed: Values
    expected: Values
    """What the original makes of the feed."""

    @property
    def has_empty_input(self) -> bool:
        return 0 in map(np.size, self.feed.values())


class Samples:
    """First the ordinary samples, then the edge cases derived from them. They are read one at a time."""

    def __init__(self, origin: Origin) -> None:
        self.origin, self.are_typical = origin, origin != "generated"
        """Whether the ordinary ones show what the model's inputs are like."""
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

    def drop_edges(self, is_dropped: Callable[[Sample], bool]) -> bool:
        """Leave out some edge cases. Returns whether there were any."""
        count = len(self.edges)
        self.edges = Spool(sample for sample in self.edges if not is_dropped(sample))
        return len(self.edges) < count
