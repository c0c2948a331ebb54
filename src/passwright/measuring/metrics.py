"""Measures of how far results are from the original's, beside the L2 distance."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from passwright.base.errors import InputError

ErrorFunction = Callable[[np.ndarray, np.ndarray], float]
"""Takes an output of the original and the same output of the other model. 0 means that they agree."""


class Scores(NamedTuple):
    """How well one output agrees with the original's, over several samples."""

    cosine: float
    snr: float
    """The ratio of signal to noise, in decibels."""
    top1: float | None
    """The share of the rows whose greatest element, along the last axis, is the same one."""

    def __str__(self) -> str:
        top = "" if self.top1 is None else f", and {self.top1:.1%} of the top choices agree"
        return f"a cosine of {self.cosine:.5f}, a signal-to-noise ratio of {self.snr:.1f} dB{top}"


def cosine_distance(want: np.ndarray, got: np.ndarray) -> float:
    norms = float(np.linalg.norm(want) * np.linalg.norm(got))
    return max(1 - float(np.vdot(want, got)) / norms, 0) if norms else float(not np.array_equal(want, got))


def top_disagreement(want: np.ndarray, got: np.ndarray) -> float:
    """The share of the rows whose greatest element is another one. Of several that tie in the original, any will do."""
    if not want.size:
        return 0.0
    if not want.ndim or want.shape[-1] == 1:
        raise InputError("top1 needs two scores or more in each output, and one has a single score; use --max-error")
    chosen = np.take_along_axis(want, got.argmax(-1, keepdims=True), -1)
    return float(np.mean(chosen != want.max(-1, keepdims=True)))


def choice_count(output: object) -> int:
    """How many top choices an output holds: one for each row along its last axis."""
    return math.prod(np.shape(output)[:-1]) if isinstance(output, np.ndarray) else 1


def scores_of(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> Scores:
    """Each pair is what the original and the other model give on one sample."""
    cosines, signal, noise, tops = list[float](), 0.0, 0.0, list[float]()
    for pair in pairs:
        want, got = (np.where(np.isfinite(pair[0]), each, 0).astype(np.float64) for each in pair)
        cosines.append(1 - cosine_distance(want, got))
        signal, noise = signal + float(np.vdot(want, want)), noise + float(np.vdot(got - want, got - want))
        if want.ndim and want.shape[-1] > 1:
            tops.append(1 - top_disagreement(want, got))
    snr = 10 * math.log10(signal / noise) if signal and noise else -math.inf if noise else math.inf
    return Scores(float(np.mean(cosines)), snr, float(np.mean(tops)) if tops else None)
