"""Grids: the evenly spaced numbers that the integers of a quantised tensor stand for."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.precision.integers.observers import LEVELS, Histogram

_MOST_HEADROOM, _EDGE_HEADROOM, _LEAST_EDGE_HEADROOM = 16, 2, 1.1
"""At 16 bits, how many times larger than on any sample, or on any edge case, a value may get on other inputs."""
_FEWEST_STEPS, _AMPLE_STEPS = 100, 1000
"""Headroom should leave a typical number the first count of steps, and is free while it leaves the second."""
_HEADROOM_OF_BYTES = 3
"""At 8 bits, the most room for peaks that differ. The search sees what room costs, but not the next input clip."""
_SHARES_KEPT = np.linspace(1.25, 0.25, 21)
"""The 8-bit grids that are tried, as shares of all that was seen."""
_LEAST_SCALE = 1e-20
"""A bias has the product of two scales, which must still be a normal float32."""


@functools.cache
def _ends(dtype: ir.DataType) -> tuple[int, int]:
    return int(dtype.min), int(dtype.max)


class Grid(NamedTuple):
    """The integer q stands for `(q - zero) * scale`."""

    scale: float
    zero: int
    dtype: ir.DataType

    @property
    def interval(self) -> Interval:
        return Interval(*((end - self.zero) * self.scale for end in _ends(self.dtype)))

    def aligned(self, step: int) -> "Grid":
        """The finest grid that holds the same numbers, and whose zero point is a multiple of the step."""
        if not self.zero % step:
            return self
        (least, most), (low, high) = _ends(self.dtype), self.interval
        zero = min(max(round(self.zero / step) * step, least + step), most + 1 - step)
        return Grid(max(low / (least - zero), high / (most - zero)), zero, self.dtype)

    def levels(self, array: np.ndarray) -> np.ndarray:
        """The nearest integers. A NaN becomes 0."""
        nearest = np.rint(np.nan_to_num(array / np.float32(self.scale))) + self.zero
        return np.asarray(np.clip(nearest, self.dtype.min, self.dtype.max), self.dtype.numpy())

    def remainder(self, array: np.ndarray) -> np.ndarray:
        """What rounding to the grid leaves of each number."""
        return np.asarray(array - (self.levels(array).astype(np.float32) - self.zero) * np.float32(self.scale))

    @property
    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, for a QuantizeLinear or a DequantizeLinear."""
        return np.array(self.scale, np.float32), np.array(self.zero, self.dtype.numpy())


class IntType(NamedTuple):
    """The integers that a grid may use."""

    dtype: ir.DataType
    peak: int | None = None
    """If the grid must be symmetric, the greatest magnitude among them."""
    avoids_zero: bool = False
    """Whether the zero point must not be 0."""

    def covering(self, interval: Interval) -> Grid:
        """The finest grid that holds the interval, and 0 exactly."""
        low, high, (least, most) = min(interval.low, 0), max(interval.high, 0), _ends(self.dtype)
        if high == low:
            low, high = -1, 1
        if self.peak is not None:
            return Grid(max(max(-low, high) / self.peak, _LEAST_SCALE), 0, self.dtype)
        scale = max((high - low) / (most - least), _LEAST_SCALE)
        if (zero := least + round(-low / scale)) or not self.avoids_zero:
            return Grid(scale, zero, self.dtype)
        return Grid(max(low / (least + 1), high / (most + 1), _LEAST_SCALE), -1, self.dtype)

    def spanning(self, low: float, high: float) -> Grid:
        """The grid that divides a kernel's fixed range evenly, and so ends one step short of `high`."""
        scale = (high - low) / 2**self.dtype.bitwidth
        return Grid(scale, int(self.dtype.min) + round(-low / scale), self.dtype)

    def holding(self, constant: np.ndarray) -> Grid:
        """The grid for a constant. One with a single magnitude, such as an exponent or a mask, is held exactly."""
        finite = constant if np.isfinite(constant).all() else constant[np.isfinite(constant)]
        extent = Interval(float(finite.min(initial=0)), float(finite.max(initial=0)))
        if extent.peak and np.isin(finite, (0, extent.peak, -extent.peak)).all():
            steps = 2 ** (self.dtype.bitwidth - 2)
            return Grid(
                extent.peak / steps, -int(self.avoids_zero) if self.dtype.is_signed() else 2 * steps, self.dtype
            )
        return self.covering(extent)


def _typical_size(seen: Histogram) -> float:
    """The median magnitude of the numbers that are not 0."""
    shares = np.cumsum(seen.shares.reshape(2, -1).sum(0)[1:])
    return float(-LEVELS[1 + np.searchsorted(shares, shares[-1] / 2)])


def headroom(peaks: Sequence[float], affordable: float) -> float:
    """How many times larger than on any sample a value may get, by its `peaks` on the samples."""
    for_unseen = 1.2 + 3 / len(peaks)  # the greatest of a few samples is soon beaten
    typical = statistics.median(peaks)
    spread = max(peaks) / typical - 1 if typical else math.inf
    wanted = for_unseen + 3 * spread  # peaks that differ much have a long tail
    # Room costs digits, so beyond what is affordable it makes only a small allowance for that.
    granted = max(affordable, for_unseen + min(spread, 0.5))
    return min(wanted, granted, _MOST_HEADROOM)


def roomy_grid(seen: Histogram, peaks: Sequence[float], possible: Interval, kind: IntType, noise: float) -> Grid:
    """The 16-bit grid for a value with these numbers, of which those beyond `possible` can't occur or don't count.

    Rounding costs little there, so it has headroom. The kernels that read it err `noise` times as much as rounding.
    """
    low, high = min(seen.extent.low, 0), max(min(seen.extent.high, possible.high), 0)
    is_filled = low < possible.low < 0  # with a mask's fill, which says nothing of how high a score may get
    low = possible.low if is_filled else low
    steps = _typical_size(seen) * 2**16 / (high - low or 1) / noise
    affordable, free = steps / _FEWEST_STEPS, min(steps / _AMPLE_STEPS, _MOST_HEADROOM)
    room, edge_room = headroom(peaks, affordable), min(max(affordable, _LEAST_EDGE_HEADROOM), _EDGE_HEADROOM)

    def with_room(size: float, other_side: float) -> float:
        on_samples = min(size, max(peaks))
        # Where the edge cases go beyond the samples, other inputs in the range may go further still.
        for_edges = min(size * edge_room, on_samples + 3 * (size - on_samples))
        return max(on_samples * room, for_edges, size * free, other_side * min(max(room, free) - 1, 1))

    return _within(possible, -with_room(-low, high), with_room(high, 0 if is_filled else -low), kind)


def tight_grid(seen: Histogram, peaks: Sequence[float], possible: Interval, kind: IntType) -> Grid:
    """The 8-bit grid with the least squared error, of those that hold the samples with some headroom.

    One that clipped the samples' rare outliers would err less on those, and far more on inputs that have many.
    """
    low, high, room = min(seen.extent.low, 0), max(seen.extent.high, 0), headroom(peaks, _HEADROOM_OF_BYTES)
    least, most = max(low, -max(peaks)) * room, min(high, max(peaks)) * room
    numbers = np.clip(np.clip(LEVELS, low, high), *possible)

    def squared_error(each: Grid) -> float:
        return float(seen.shares @ (np.square(numbers - np.clip(numbers, *each.interval)) + each.scale**2 / 12))

    grids = (_within(possible, min(low * share, least), max(high * share, most), kind) for share in _SHARES_KEPT)
    return min(grids, key=squared_error)


def _within(possible: Interval, low: float, high: float, kind: IntType) -> Grid:
    return kind.covering(Interval(max(low, possible.low), min(high, possible.high)))
