"""Measures of how far results are from the original's, beside the L2 distance."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from passwright.base.errors import InputError
from passwright.base.wording import counted

ErrorFunction = Callable[[np.ndarray, np.ndarray], float]
"""Takes an output of the original and the same output of the other model. 0 means that they agree."""


class Scores(NamedTuple):
    """How well one output agrees with the original's, over several samples."""

    cosine: float
    snr: float
    """The ratio of signal to noise, in decibels."""
    top1: float | None
    """The share of the rows whose greatest element, along the last axis, is the same one."""
    choices: int = 0
    """How many such rows there are."""

    def __str__(self) -> str:
        top = (
            ""
            if self.top1 is None
            else f", and {round(self.top1 * self.choices):,} of {self.choices:,} top choices agree"
        )
        return f"a cosine of {self.cosine:.5f}, a signal-to-noise ratio of {self.snr:.1f} dB{top}"


def cosine_distance(want: np.ndarray, got: np.ndarray) -> float:
    norms = float(np.linalg.norm(want) * np.linalg.norm(got))
    return max(1 - float(np.vdot(want, got)) / norms, 0) if norms else float(not np.array_equal(want, got))


def probability_shift(want: np.ndarray, got: np.ndarray) -> float:
    """The most by which the error of some logits could move a class's probability, whatever that is.

    A Softmax has a slope of a quarter at most, and ignores what is added to all logits alike.
    """
    if not want.size:
        return 0.0
    if not want.ndim or want.shape[-1] == 1:
        return float(np.abs(got - want).max()) / 4
    return float(np.ptp(got - want, axis=-1).max()) / 4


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
    cosines, signal, noise, tops = list[float](), 0.0, 0.0, list[tuple[float, int]]()
    for pair in pairs:
        want, got = (np.where(np.isfinite(pair[0]), each, 0).astype(np.float64) for each in pair)
        cosines.append(1 - cosine_distance(want, got))
        signal, noise = signal + float(np.vdot(want, want)), noise + float(np.vdot(got - want, got - want))
        if want.ndim and want.shape[-1] > 1:
            tops.append((1 - top_disagreement(want, got), choice_count(want)))
    snr = 10 * math.log10(signal / noise) if signal and noise else -math.inf if noise else math.inf
    choices = sum(count for _, count in tops)
    top1 = sum(share * count for share, count in tops) / choices if choices else None
    return Scores(float(np.mean(cosines)), snr, top1, choices)


class Estimate(NamedTuple):
    """A mean, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class TaskScore(NamedTuple):
    """How well both models do on labelled samples."""

    name: str
    """Either "accuracy", or that of the user's function."""
    original: Estimate
    other: Estimate
    samples: int
    better: int
    """On how many samples the other model scores higher than the original."""
    worse: int
    source: str
    """Where the other model ran."""

    def __str__(self) -> str:
        style = ".1%" if self.name == "accuracy" else ".4g"
        other, original = (
            f"{mean:{style}} ({low:{style}} to {high:{style}})" for mean, low, high in (self.other, self.original)
        )
        changes = f"higher on {self.better:,} and lower on {self.worse:,} of {counted(self.samples, 'sample')}"
        return f"{other}, where the original has {original}; {changes}, on the {self.source}"


def task_score(name: str, original: Sequence[float], other: Sequence[float], source: str) -> TaskScore:
    """Each list has one model's score for each sample."""
    gains = np.subtract(other, original, dtype=np.float64)
    counts = len(gains), int((gains > 0).sum()), int((gains < 0).sum())
    return TaskScore(name, _estimate(original), _estimate(other), *counts, source)


def _estimate(scores: Sequence[float]) -> Estimate:
    """Scores of 0 and 1 get Wilson's interval, which stays wide where all are alike. Others get the normal one."""
    count, mean, z = len(scores), float(np.mean(scores)), statistics.NormalDist().inv_cdf(0.975)
    if set(scores) <= {0, 1}:
        centre, weight = mean + z * z / (2 * count), 1 + z * z / count
        reach = z * math.sqrt(mean * (1 - mean) / count + (z / (2 * count)) ** 2)
        return Estimate(mean, max((centre - reach) / weight, 0), min((centre + reach) / weight, 1))
    reach = z * statistics.stdev(scores) / math.sqrt(count) if count > 1 else math.inf
    return Estimate(mean, mean - reach, mean + reach)
