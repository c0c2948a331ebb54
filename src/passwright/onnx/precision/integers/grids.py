"""Grids: the evenly spaced numbers that the integers of a quantised tensor stand for."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.precision.integers.observers import LEVELS, Histogram

UNSIGNED = {8: ir.DataType.UINT8, 16: ir.DataType.UINT16}
LARGEST_INT16 = 0x7F7F
"""Kernels that split a signed 16-bit number into two signed bytes clip any above this."""
_MOST_HEADROOM, _EDGE_HEADROOM, _LEAST_EDGE_HEADROOM = 16, 2, 1.1
"""At 16 bits, how many times larger than on any sample, or on any edge case, a value may get on other inputs."""
_FEWEST_STEPS, _AMPLE_STEPS = 100, 1000
"""Headroom should leave a typical number the first count of steps, and is free while it leaves the second."""
_SHARES_KEPT = np.linspace(1.25, 0.25, 21)
_LEAST_SCALE = 1e-20


class Grid(NamedTuple):
    """The integer q stands for `(q - zero) * scale`."""

    scale: float
    zero: int
    dtype: ir.DataType

    @classmethod
    def covering(cls, interval: Interval, dtype: ir.DataType) -> Self:
        """It holds 0 exactly. A signed one is symmetric."""
        low, high = min(interval.low, 0), max(interval.high, 0)
        if high == low:
            low, high = -1, 1
        if dtype.is_signed():
            return cls(max(max(-low, high) / min(int(dtype.max), LARGEST_INT16), _LEAST_SCALE), 0, dtype)
        scale = max((high - low) / int(dtype.max), _LEAST_SCALE)
        return cls(scale, round(-low / scale), dtype)

    @classmethod
    def of_constant(cls, array: np.ndarray, dtype: ir.DataType) -> Self:
        """A constant with one magnitude, such as an exponent or a mask, is held exactly."""
        finite = array if np.isfinite(array).all() else array[np.isfinite(array)]
        extent = Interval(float(finite.min(initial=0)), float(finite.max(initial=0)))
        if extent.peak and np.isin(finite, (0, extent.peak, -extent.peak)).all():
            steps = 2 ** (dtype.bitwidth - 2)
            return cls(extent.peak / steps, 0 if dtype.is_signed() else 2 * steps, dtype)
        return cls.covering(extent, dtype)

    @property
    def interval(self) -> Interval:
        return Interval(*((int(end) - self.zero) * self.scale for end in (self.dtype.min, self.dtype.max)))

    def levels(self, array: np.ndarray) -> np.ndarray:
        """The nearest integers. A NaN becomes 0."""
        nearest = np.rint(np.nan_to_num(array / np.float32(self.scale))) + self.zero
        return np.asarray(np.clip(nearest, self.dtype.min, self.dtype.max), self.dtype.numpy())

    @property
    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, for a QuantizeLinear or a DequantizeLinear."""
        return np.array(self.scale, np.float32), np.array(self.zero, self.dtype.numpy())


def _typical_size(seen: Histogram) -> float:
    """The median magnitude of the numbers that are not 0."""
    shares = np.cumsum(seen.shares.reshape(2, -1).sum(0)[1:])
    return float(-LEVELS[1 + np.searchsorted(shares, shares[-1] / 2)])


def headroom(peaks: Sequence[float], affordable: float) -> float:
    """How many times larger than on any sample a value may get. The more samples, and the more alike their `peaks`
    are, the less that is. What it allows for their differences stays within what is `affordable`.
    """
    excess = max(peaks) / typical - 1 if (typical := statistics.median(peaks)) else math.inf
    least = 1.2 + 3 / len(peaks)
    return min(least + 3 * excess, max(affordable, least + min(excess, 0.5)), _MOST_HEADROOM)


def roomy_grid(seen: Histogram, peaks: Sequence[float], possible: Interval, noise: float) -> Grid:
    """The 16-bit grid for a value with these numbers, of which those beyond `possible` can't occur or don't count.

    Rounding costs little there, so it has headroom. The kernels that read it err `noise` times as much as rounding.
    """
    low, high = min(seen.extent.low, 0), max(seen.extent.high, 0)
    steps = _typical_size(seen) * 2**16 / (high - low or 1) / noise
    affordable, free = steps / _FEWEST_STEPS, min(steps / _AMPLE_STEPS, _MOST_HEADROOM)
    room, edge_room = headroom(peaks, affordable), min(max(affordable, _LEAST_EDGE_HEADROOM), _EDGE_HEADROOM)

    def with_room(size: float, other_side: float) -> float:
        on_samples = min(size, max(peaks))
        # Where the edge cases go beyond the samples, other inputs in the range may go further still.
        for_edges = min(size * edge_room, on_samples + 3 * (size - on_samples))
        return max(on_samples * room, for_edges, size * free, other_side * min(max(room, free) - 1, 1))

    return _within(possible, -with_room(-low, high), with_room(high, -low), 16)


def tight_grid(seen: Histogram, peaks: Sequence[float], possible: Interval) -> Grid:
    """The 8-bit grid with the least squared error, of those that hold the samples with some headroom.

    One that clipped the samples' rare outliers would err less on those, and far more on inputs that have many.
    """
    low, high, room = min(seen.extent.low, 0), max(seen.extent.high, 0), headroom(peaks, 0)
    least, most = max(low, -max(peaks)) * room, min(high, max(peaks)) * room
    numbers = np.clip(np.clip(LEVELS, low, high), *possible)

    def squared_error(each: Grid) -> float:
        return float(seen.shares @ (np.square(numbers - np.clip(numbers, *each.interval)) + each.scale**2 / 12))

    grids = (_within(possible, min(low * share, least), max(high * share, most), 8) for share in _SHARES_KEPT)
    return min(grids, key=squared_error)


def _within(possible: Interval, low: float, high: float, bits: int) -> Grid:
    return Grid.covering(Interval(max(low, possible.low), min(high, possible.high)), UNSIGNED[bits])
