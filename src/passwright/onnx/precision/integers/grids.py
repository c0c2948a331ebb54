"""Grids: the evenly spaced numbers that the integers of a quantised tensor stand for."""

from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.precision.integers.observers import LEVELS, Histogram

UNSIGNED = {8: ir.DataType.UINT8, 16: ir.DataType.UINT16}
_HEADROOM = 4
"""At 16 bits, how many times larger than on any case a value may get on other inputs."""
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
            return cls(max(max(-low, high) / int(dtype.max), _LEAST_SCALE), 0, dtype)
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


def grid_for(seen: Histogram, possible: Interval, bits: int) -> Grid:
    """The grid for a value with these numbers, of which those beyond `possible` can't occur or don't count.

    At 16 bits rounding costs little, so it has headroom. At 8 bits it is the grid with the least squared error.
    """
    if seen.extent.low > seen.extent.high:
        return Grid.covering(Interval(0, 0), UNSIGNED[bits])

    def grid(low: float, high: float) -> Grid:
        return Grid.covering(Interval(max(low, possible.low), min(high, possible.high)), UNSIGNED[bits])

    low, high = min(seen.extent.low, 0), max(seen.extent.high, 0)
    if bits == 16:  # a sign that was never seen may still turn up
        return grid(min(low * _HEADROOM, -high), max(high * _HEADROOM, -low))
    numbers = np.clip(np.clip(LEVELS, *seen.extent), *possible)

    def squared_error(each: Grid) -> float:
        return float(seen.shares @ (np.square(numbers - np.clip(numbers, *each.interval)) + each.scale**2 / 12))

    return min((grid(low * share, high * share) for share in _SHARES_KEPT), key=squared_error)
