"""Rounding weights so that the layer's results change least, which the nearest integers don't achieve.

Each weight's rounding error is made up for by the weights that are still to be rounded, as far as their inputs are
correlated with its own (Frantar et al., "GPTQ", 2022). This is the form with one Cholesky factor and no inverse, from
Chee et al., "QuIP", 2023. What remains of the error on average goes into the bias (Nagel et al., 2019).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_BLOCK = 64
_LEAST_DAMPING = 0.01
_WIDEST = 8192
"""The factor of a wider layer would take too much time and memory."""
_SHARES_KEPT = np.linspace(1, 0.55, 10)


class Rounded(NamedTuple):
    """Matrices of shape [groups, channels, width], as integers."""

    levels: np.ndarray
    scales: np.ndarray
    """Of shape [groups, channels, blocks]."""
    shift: np.ndarray | None = None
    """What to add to each channel's bias."""
    centre: np.ndarray | None = None
    """What the kernel subtracts from each input first, if it does."""
    at_centre: np.ndarray | None = None
    """The exact product of that `centre` and the weight, which the kernel adds to its results."""


Rounding = Callable[[np.ndarray, np.ndarray | None, bool], Rounded]
"""Rounds matrices, given some of their inputs as `rounded` is, and whether the layer has a bias."""


def scales_for(matrices: np.ndarray, largest: int, block: int) -> np.ndarray:
    """For each `block` of a row, or with 0 each row. With few levels it pays to clip the outliers."""
    blocks = matrices.reshape(*matrices.shape[:2], -1, block or matrices.shape[2])
    full = np.abs(blocks).max(-1, keepdims=True) / np.float32(largest)
    full[full == 0] = full.max() or 1
    if largest > 2**4:
        return np.asarray(full[..., 0])
    tried = [full * np.float32(share) for share in _SHARES_KEPT]
    errors = [np.square(np.clip(np.rint(blocks / each), -largest, largest) * each - blocks).sum(-1) for each in tried]
    return np.asarray(full[..., 0] * _SHARES_KEPT[np.argmin(errors, axis=0)], np.float32)


def rounded(
    matrices: np.ndarray,
    scales: np.ndarray,
    largest: int,
    rows: np.ndarray | None,
    *,
    has_bias: bool,
    in_pairs: bool = False,
) -> Rounded:
    """`rows` are some of the layer's inputs, of shape [groups, count, width]. With none, it rounds to the nearest.

    With `in_pairs`, the sum of the integers at 2k and 2k + 1 stays within `largest` too. The scales must allow that.
    """
    dtype, width = np.int8 if largest < 2**7 else np.int16, matrices.shape[2]
    steps = np.repeat(scales, width // scales.shape[2], axis=2) if scales.shape[2] > 1 else scales
    mean = None if rows is None or not has_bias else rows.mean(1, keepdims=True)
    if rows is None or width > _WIDEST:
        levels = np.clip(np.rint(matrices / steps), -largest, largest).astype(dtype)
        if in_pairs:
            levels[..., 1::2] = _beside(levels[..., :-1:2], levels[..., 1::2], largest)
    else:
        centred = rows if mean is None else rows - mean
        all_steps = np.broadcast_to(steps, matrices.shape)
        levels = _compensated(matrices, all_steps, largest, centred, in_pairs).astype(dtype)
    return Rounded(levels, scales, None if mean is None else ((matrices - levels * steps) @ mean.mT).ravel())


def _beside(partners: np.ndarray, levels: np.ndarray, largest: int) -> np.ndarray:
    """Clip the levels so that the sum of each and its partner is within `largest`."""
    return np.asarray(np.clip(levels, -largest - np.minimum(partners, 0), largest - np.maximum(partners, 0)))


def _compensated(matrices: np.ndarray, steps: np.ndarray, largest: int, rows: np.ndarray, in_pairs: bool) -> np.ndarray:
    # The weights with the largest inputs go first, while most others can still make up for them.
    order = np.argsort(-np.square(rows).sum((0, 1)), kind="stable")
    feedback = _feedback(rows[..., order])
    wanted, steps = (np.ascontiguousarray(each[..., order].mT) for each in (matrices, steps))
    levels, errors, places = np.zeros_like(wanted), np.empty_like(wanted), np.argsort(order)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = wanted[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for at in range(start, start + aims.shape[1]):
            aim = aims[:, at - start] + (feedback[:, at : at + 1, start:at] @ errors[:, start:at])[:, 0]
            levels[:, at] = np.minimum(np.maximum(np.rint(aim / steps[:, at]), -largest), largest)
            if in_pairs and (partner := order[at] ^ 1) < len(order):
                levels[:, at] = _beside(levels[:, places[partner]], levels[:, at], largest)
            errors[:, at] = wanted[:, at] - levels[:, at] * steps[:, at]
    return np.asarray(levels[:, places].mT)


def _feedback(rows: np.ndarray) -> np.ndarray:
    """Entry [k, j], for j < k, says how much of the error of weight j is made up for by weight k."""
    count, width = rows.shape[1:]
    scaled = rows[..., ::-1] / (np.abs(rows).max((1, 2), keepdims=True) + np.finfo(np.float32).tiny)
    moments, at = scaled.mT @ scaled, np.arange(width)
    squares = moments[:, at, at]
    # Few rows show correlations that are not there, so the diagonal then counts for more.
    doubt = _LEAST_DAMPING + width / (4 * count)
    moments[:, at, at] += doubt * squares + _LEAST_DAMPING * np.median(squares, 1, keepdims=True) + 1e-6
    factor = np.linalg.cholesky(moments)
    factor /= factor[:, at, at][:, None]
    return np.ascontiguousarray(factor[:, ::-1, ::-1].mT)
