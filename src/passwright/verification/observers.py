"""Observers: statistics of the values inside a model, such as the range of each.

They are computed in the process where the model runs, so this module imports little.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from passwright.base.interval import EMPTY, Interval


class Observer(ABC):
    """A statistic of a tensor. Subclass it as a frozen dataclass, so that equal observers share their work."""

    sees_variations = True
    """Whether it also sees the ordinary inputs that are derived from the samples, such as quieter ones."""
    sees_edge_cases = True
    """False for a statistic of what inputs are typically like, which only the samples show."""

    @abstractmethod
    def measure(self, array: np.ndarray) -> Any:
        """The statistic of one value in one run."""

    @abstractmethod
    def merge(self, first: Any, second: Any) -> Any:
        """The statistic of two runs together."""


Watch = Mapping[Observer, Collection[str]]
"""For each observer, the names of the values that it is to see."""

Statistics = dict[Observer, dict[str, Any]]
"""For each observer, what it made of each value, by name."""


@dataclass(frozen=True)
class Ranges(Observer):
    """The least and the greatest number in a value, as an `Interval`. NaNs don't count."""

    def measure(self, array: np.ndarray) -> Interval:
        if not array.size or array.dtype.kind in "OSUc":
            return EMPTY
        low, high = float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
        return Interval(low, high) if low <= high else EMPTY

    def merge(self, first: Interval, second: Interval) -> Interval:
        return first.hull(second)


@dataclass(frozen=True)
class Peaks(Observer):
    """The greatest finite magnitude in a value: as an `Interval`, from the faintest run to the loudest."""

    def measure(self, array: np.ndarray) -> Interval:
        peak = finite_peak(array) if array.dtype.kind == "f" else 0
        return Interval(peak or math.inf, peak)

    def merge(self, first: Interval, second: Interval) -> Interval:
        return first.hull(second)


def finite_peak(array: np.ndarray) -> float:
    """The greatest magnitude among its finite numbers."""
    peak = max(-float(array.min(initial=0)), float(array.max(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def joined(watches: Iterable[Watch]) -> Watch:
    """One watch that serves them all."""
    names: dict[Observer, set[str]] = {}
    for watch in watches:
        for observer, watched in watch.items():
            names.setdefault(observer, set()).update(watched)
    return names


def watched_names(watch: Watch) -> set[str]:
    return set().union(*watch.values())


def statistics_of(values: Mapping[str, Any], watch: Watch) -> Statistics:
    """Apply each observer to the arrays that it watches. Names that are missing, or are no arrays, are skipped."""
    return {
        observer: {name: observer.measure(values[name]) for name in names if isinstance(values.get(name), np.ndarray)}
        for observer, names in watch.items()
    }


def merged(first: Statistics, second: Statistics) -> Statistics:
    """The statistics of two runs, or of two parts of one run, together."""
    both = {observer: dict(found) for observer, found in first.items()}
    for observer, found in second.items():
        known = both.setdefault(observer, {})
        for name, statistic in found.items():
            known[name] = observer.merge(known[name], statistic) if name in known else statistic
    return both


def overlaid(own: Statistics, other: Statistics) -> Statistics:
    """The own statistics, but the other's for each value that both have seen."""
    return {
        observer: {name: other.get(observer, {}).get(name, statistic) for name, statistic in found.items()}
        for observer, found in own.items()
    }
