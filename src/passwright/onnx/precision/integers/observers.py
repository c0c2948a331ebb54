"""What quantising needs to know about a model's values. The child process imports this module, so it imports little."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from passwright.base.interval import EMPTY, Interval
from passwright.verification.fills import BEYOND_SCORES
from passwright.verification.observers import Observer, finite_peak

_COUNTED = 2**14
_BINS, _BINS_PER_OCTAVE = 512, 4
_ROWS_PER_RUN, _MOST_ROWS = 128, 4096


class Histogram(NamedTuple):
    extent: Interval
    """Of the finite numbers."""
    shares: np.ndarray
    """For each of `LEVELS`, the share of the numbers that is nearest to it, summed over the runs."""


_SIZES = 2.0 ** ((np.arange(_BINS) - _BINS // 2) / _BINS_PER_OCTAVE)
LEVELS = np.concatenate([-_SIZES, _SIZES])


def _bins(numbers: np.ndarray) -> np.ndarray:
    quarters = np.log2(np.maximum(np.abs(numbers), _SIZES[0])) * _BINS_PER_OCTAVE
    return np.asarray(np.minimum(np.rint(quarters) + _BINS // 2, _BINS - 1).astype(int) + _BINS * (numbers > 0))


def _extent(numbers: np.ndarray) -> Interval:
    return Interval(float(numbers.min()), float(numbers.max())) if numbers.size else EMPTY


@dataclass(frozen=True)
class Spread(Observer):
    """How a value's numbers are spread, as a `Histogram` on a logarithmic scale."""

    def measure(self, array: np.ndarray) -> Histogram:
        numbers = array.ravel()
        if not all(map(math.isfinite, extent := _extent(numbers))):
            extent = _extent(numbers := numbers[np.isfinite(numbers)])
        if not numbers.size:
            return Histogram(EMPTY, np.zeros(len(LEVELS), np.float32))
        counted = numbers[:: numbers.size // _COUNTED | 1]  # an odd step meets every channel
        shares = np.bincount(_bins(counted), minlength=len(LEVELS)).astype(np.float32) / counted.size
        if counted.size < numbers.size:
            shares[_bins(np.array(extent))] += 1 / numbers.size
        return Histogram(extent, shares)

    def merge(self, first: Histogram, second: Histogram) -> Histogram:
        return Histogram(first.extent.hull(second.extent), first.shares + second.shares)


@dataclass(frozen=True)
class SamplePeaks(Observer):
    """The greatest finite magnitude in a value on each sample, as a list."""

    sees_edge_cases = sees_variations = False

    def measure(self, array: np.ndarray) -> list[float]:
        return [finite_peak(array)]

    def merge(self, first: list[float], second: list[float]) -> list[float]:
        return first + second


@dataclass(frozen=True)
class OpenScores(Observer):
    """The least and the greatest of the scores that no mask has closed."""

    def measure(self, array: np.ndarray) -> Interval:
        return _extent(array[np.abs(array) < BEYOND_SCORES])

    def merge(self, first: Interval, second: Interval) -> Interval:
        return first.hull(second)


class ChannelSizes(NamedTuple):
    peaks: np.ndarray
    squares: np.ndarray
    """Their means, summed over the runs."""
    runs: int
    rows: int
    """How many numbers each channel has shown."""


@dataclass(frozen=True)
class Channels(Observer):
    """How large each channel along an axis is."""

    axis: int
    sees_edge_cases = False

    def measure(self, array: np.ndarray) -> ChannelSizes:
        others = tuple(at for at in range(array.ndim) if at != self.axis % array.ndim)
        count = max(array.size // max(array.shape[self.axis], 1), 1)
        squares = np.square(array).sum(others, np.float64) / count
        return ChannelSizes(np.abs(array).max(others, initial=0), squares, 1, count)

    def merge(self, first: ChannelSizes, second: ChannelSizes) -> ChannelSizes:
        peaks = np.maximum(first.peaks, second.peaks)
        return ChannelSizes(peaks, first.squares + second.squares, first.runs + second.runs, first.rows + second.rows)


@dataclass(frozen=True)
class ChannelPeaks(Observer):
    """The greatest magnitude in each channel along an axis, on the edge cases too."""

    axis: int

    def measure(self, array: np.ndarray) -> np.ndarray:
        others = tuple(at for at in range(array.ndim) if at != self.axis % array.ndim)
        return np.asarray(np.abs(array).max(others, initial=0))

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(np.fmax(first, second))


class SomeRows(NamedTuple):
    parts: list[np.ndarray]
    """In bfloat16, whose rounding matters less than the memory."""
    shape: tuple[int, ...]
    """The value's, in the first run."""


@dataclass(frozen=True)
class Rows(Observer):
    """Some of the vectors that a layer multiplies by its weights: the last axis or, for a `kernel`, its patches."""

    kernel: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    sees_edge_cases = False

    def measure(self, array: np.ndarray) -> SomeRows:
        rng = np.random.default_rng(zlib.crc32(array.ravel()[:: array.size // 64 + 1].tobytes()))
        windows = self._windows(array) if self.kernel else np.atleast_2d(array)
        places = windows.shape[: len(self.kernel) + 1] if self.kernel else windows.shape[:-1]
        chosen = rng.choice(count := math.prod(places), min(count, _ROWS_PER_RUN), replace=False)
        rows = windows[np.unravel_index(chosen, places)].reshape(len(chosen), math.prod(windows.shape[len(places) :]))
        return SomeRows([rows.astype(ml_dtypes.bfloat16)], array.shape)

    def merge(self, first: SomeRows, second: SomeRows) -> SomeRows:
        is_full = sum(map(len, first.parts)) >= _MOST_ROWS
        return first if is_full else SomeRows([*first.parts, *second.parts], first.shape)

    def _windows(self, array: np.ndarray) -> np.ndarray:
        """A view whose axes are the batch, the places, the channels and the kernel's."""
        rank = len(self.kernel)
        padded = np.pad(array, [(0, 0), (0, 0), *zip(self.pads[:rank], self.pads[rank:])])
        reach = [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)]
        spans: Any = np.lib.stride_tricks.sliding_window_view(padded, reach, tuple(range(2, 2 + rank)))
        return np.asarray(np.moveaxis(spans[(..., *(slice(None, None, gap) for gap in self.dilations))], 1, rank + 1))
