"""The parts of an output that are judged by themselves, so that large values don't hide the error of small ones."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from passwright.measuring import policy
from passwright.verification.fills import CLOSING

_FILL_GAP = 50
"""A fill in an output is so many times larger than all its other values. Less may be a peak of the data."""
_SPARSE = 0.25
"""A channel that is not 0 in less than this share of its places is a rare one, as after a Relu, and not a small one."""
_NOISE = 2.0**-21
"""Below this share, a channel holds nothing but the original's own rounding."""


class ChannelGroup(NamedTuple):
    axis: int
    chosen: np.ndarray

    def in_shape(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """As a mask for an array of this shape, or None if its axis has another length."""
        if self.axis >= len(shape) or shape[self.axis] != len(self.chosen):
            return None
        return np.broadcast_to(self.chosen.reshape(-1, *[1] * (len(shape) - self.axis - 1)), shape)


def fills_in(values: np.ndarray) -> np.ndarray:
    """Where the array holds a mask's fill: finite values near its extreme, with nothing else nearly as large."""
    sizes = np.abs(values, where=np.isfinite(values), out=np.zeros(values.shape))
    fills = sizes > max(sizes.max(initial=0) / 4, CLOSING)
    if not fills.any() or np.ptp(np.sign(values[fills])):
        return np.zeros(values.shape, bool)
    return np.asarray(fills & (sizes[fills].min() > _FILL_GAP * sizes[~fills].max(initial=0)))


def rms(values: np.ndarray) -> float:
    return float(np.linalg.norm(values) / math.sqrt(values.size)) if values.size else 0.0


class OutputProfile:
    """What the original's values of one output are like, over many runs."""

    def __init__(self) -> None:
        self.least_size = 0.0
        """Its least root mean square on a sample that gives more than zeros, or 0 if there is none."""
        self._sample_count, self._sum_of_mean_squares = 0, 0.0
        self.is_probability = True
        self._squares: dict[tuple[int, int], np.ndarray] = {}
        """By axis and length, each channel's mean square as a share of its run's, summed over the runs."""
        self._filled: dict[tuple[int, int], np.ndarray] = {}
        """In the same way, by how much the share of each channel that is not 0 exceeds that of a rare one."""

    @property
    def overall_size(self) -> float:
        """The root mean square over all those samples."""
        return math.sqrt(self._sum_of_mean_squares / self._sample_count) if self._sample_count else 0.0

    def add(self, values: np.ndarray, *, is_sample: bool) -> None:
        plain = np.where(np.isfinite(values) & ~fills_in(values), values, 0)
        if not (size := rms(plain)):
            return
        self.is_probability &= bool(plain.min() >= 0 and plain.max() <= 1 + 1e-6)
        if is_sample:
            self.least_size = min(self.least_size, size) if self._sample_count else size
            self._sample_count += 1
            self._sum_of_mean_squares += size * size
        squares = np.square(plain / size)
        for axis, length in enumerate(plain.shape):
            if length > 1:
                others, key = tuple(each for each in range(plain.ndim) if each != axis), (axis, length)
                self._squares[key] = self._squares.get(key, 0) + squares.mean(others)
                self._filled[key] = self._filled.get(key, 0) + (plain != 0).mean(others) - _SPARSE

    def small_channels(self) -> Iterator[tuple[ChannelGroup, float]]:
        """Each group of channels that is far smaller than the others, with its size as a share of the whole."""
        if self.is_probability:
            return
        for (axis, length), squares in self._squares.items():
            sizes = np.where(self._filled[axis, length] >= 0, np.sqrt(squares / squares.mean()), 0)
            is_dead = sizes < policy.DEAD_CHANNEL
            if is_dead.mean() <= policy.MOST_DEAD:
                sizes[is_dead] = 0
            ordered = np.sort(sizes[sizes > _NOISE])
            cuts = {*np.flatnonzero(ordered[1:] > policy.CHANNEL_GAP * ordered[:-1]) + 1, len(ordered) // 2}
            for count in sorted(cuts - {0}):
                if (share := rms(ordered[:count])) < policy.SMALL_CHANNEL:
                    yield ChannelGroup(axis, (sizes > _NOISE) & (sizes <= ordered[count - 1])), share
