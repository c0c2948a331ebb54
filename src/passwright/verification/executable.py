"""A model, or a part of one, that is loaded once and then called many times."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from passwright.verification.observers import Statistics, Watch

Values = dict[str, Any]
"""NumPy arrays by name. A value may also be a list of arrays, or None."""


class Executable(ABC):
    """A loaded model. It is called on a feed, which it never changes."""

    inputs: Collection[str] = ()
    """The names of the values that it reads. A `Chain` passes each of its parts only these."""

    @abstractmethod
    def __call__(self, feed: Values) -> Values:
        """The outputs by name."""

    def observe(self, feed: Values, watch: Watch) -> tuple[Values, Statistics]:
        """The outputs, and the statistics of the watched values. By default, only inputs and outputs can be seen."""
        from passwright.verification.observers import statistics_of

        outputs = self(feed)
        return outputs, statistics_of(feed | outputs, watch)


class Chain(Executable):
    """Runs its parts in order. Each reads the feed and the outputs of those before it.

    A value is dropped after its last reader. A chain holds nothing of any one call, so threads can share it.
    """

    def __init__(self, parts: Sequence[Executable], results: Collection[str] | None) -> None:
        """A call returns the values named in `results`, or with None all values."""
        self.parts, self._results = parts, results
        self.inputs = list(dict.fromkeys(name for part in parts for name in part.inputs))
        last_reader = {name: part for part in parts for name in part.inputs}
        self._spent: dict[Executable, list[str]] = {part: [] for part in parts}
        if results is not None:
            for name in last_reader.keys() - set(results):
                self._spent[last_reader[name]].append(name)

    def __call__(self, feed: Values) -> Values:
        return self.observe(feed, {})[0]

    def observe(self, feed: Values, watch: Watch) -> tuple[Values, Statistics]:
        values, statistics = dict(feed), dict[Any, dict[str, Any]]()
        for part in self.parts:
            given = {name: values[name] for name in part.inputs if name in values}
            if watch:
                outputs, found = part.observe(given, watch)
                for observer, by_name in found.items():
                    statistics.setdefault(observer, {}).update(by_name)
            else:
                outputs = part(given)
            values.update(outputs)
            for name in self._spent[part]:
                values.pop(name, None)
        if self._results is not None:
            values = {name: values[name] for name in self._results if name in values}
        return values, statistics
