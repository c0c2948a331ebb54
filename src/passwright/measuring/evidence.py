"""What the errors on some cases say of the error on the next input.

Errors are about log-normal. Each group of cases, such as the held-out samples or the quieter ones, has its own mean,
and all share one deviation. The bound is the top of the worst group's prediction interval, so it widens as the errors
differ more and as they get fewer. A share, such as that of the top choices, gets an exact binomial bound instead.
The next input of a stream is a stretch of many frames, so there the bound is on the root mean square of their errors.
"""

import bisect
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from passwright.measuring import policy
from passwright.measuring.accuracy import Source
from passwright.measuring.budget import Budget
from passwright.measuring.inputs.case import HELD_OUT, Case
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.metrics import choice_count

_PRIOR_SAMPLES = 2
"""The assumed deviation counts as much as so many samples."""
_NEGLIGIBLE = 0.05
"""An error below this share of its group's worst counts as that much, or luck would pass for a wide spread."""
_LARGEST_LOG = 50
"""Its exponential is beyond any budget, and still a float."""
_MOST_SAMPLES = 100_000
"""If so many samples would not do, the errors themselves are too near the budget."""


class CaseError(NamedTuple):
    error: float
    case: Case
    source: Source


class Bound(NamedTuple):
    error: float = 0
    """What the next input is unlikely to exceed."""
    samples_needed: int | None = None
    """With about so many samples, errors like these would bring it within the budget. None if no number would."""
    choices: int = 0
    """For a share, how many choices it rests on."""


class Evidence:
    """Gathers errors one by one, and keeps only the worst cases."""

    def __init__(self, budget: Budget, cases: Cases, *, is_fixed_point: bool) -> None:
        self._budget, self._samples, self._are_unseen = budget, cases.independent_count, cases.are_unseen
        self._is_fitted = bool(cases.held_out) and not cases.are_unseen
        self._least_spread = policy.LEAST_SPREAD_OF_GRIDS if is_fixed_point else policy.LEAST_SPREAD_OF_FLOATS
        self._is_stream = cases.is_stream
        self._worst: dict[float, CaseError] = {}
        self._groups: dict[str, list[float]] = {}
        self._choices: dict[str, list[int]] = {}
        self._sources: set[Source] = set()

    def add(self, found: CaseError, expected_error: float | None = None) -> None:
        """The bound rests on the `expected_error`, if the device is known to err more than where this ran."""
        case = found.case._replace(is_held_out=False) if self._are_unseen else found.case
        if self._budget.is_pooled and math.isfinite(found.error):
            if case.kind not in ("sample", "step", "run"):  # a choice may well change on an input that nobody labels
                return
            self._sources.add(found.source)
            self._choices.setdefault(case.group, []).append(max(map(choice_count, case.expected.values())))
        if case.kind != "made up":
            self._worst[case.slack] = max(self._worst.get(case.slack, found), found, key=lambda each: each.error)
        # The weights suit that sample less than the others that calibration saw, which would feign a spread.
        is_unlike_its_group = case.is_for_ranking and self._is_fitted and not self._budget.is_pooled
        if case.group and not is_unlike_its_group:
            self._groups.setdefault(case.group, []).append(expected_error or found.error)

    def extend(self, errors: Iterable[CaseError]) -> None:
        for each in errors:
            self.add(each)

    @property
    def errors(self) -> list[CaseError]:
        """The worst of the cases without slack and, if there are any, the worst of those with some."""
        errors = [self._worst[slack] for slack in sorted(self._worst)]
        if self._budget.is_pooled and math.isfinite(errors[0].error):
            wrong, count = self._counts(self._choices)
            source: Source = "stand-in" if "stand-in" in self._sources else errors[0].source
            errors[0] = errors[0]._replace(error=wrong / count, source=source)
        return errors

    def bound(self) -> Bound:
        if not all(math.isfinite(error) for errors in self._groups.values() for error in errors):
            return Bound(math.inf)
        counts = range(max(self._samples + 1, 2 * policy.HELD_OUT_ONE_IN), _MOST_SAMPLES)  # a spread takes two held out
        error_from = self._share_from if self._budget.is_pooled else self._error_from
        error, needed = error_from(self._samples), None
        if error > self._budget.limit:
            enough = bisect.bisect_left(counts, True, key=lambda count: error_from(count) <= self._budget.limit)
            needed = counts[enough] if enough < len(counts) else None
        return Bound(error, needed, self._counts(self._vouching(self._choices))[1])

    def _vouching(self, groups: Iterable[str]) -> list[str]:
        """Leave out the samples that calibration has seen, if there are others."""
        return [group for group in groups if group != "sample" or not self._is_fitted]

    def _error_from(self, samples: int) -> float:
        """The bound, if errors like these had been seen on so many samples."""
        logs = {group: _logarithms(errors) for group, errors in self._groups.items() if max(errors) > 0}
        # Only the deviations above the mean count, as those below say nothing of the tail.
        squares = sum(2 * float(np.square(np.maximum(each - each.mean(), 0)).sum()) for each in logs.values())
        freedom, growth = sum(len(each) - 1 for each in logs.values()), samples / self._samples
        assumed = self._least_spread * math.sqrt(_PRIOR_SAMPLES / (_PRIOR_SAMPLES + samples))
        seen = math.sqrt(squares / max(freedom, 1))

        def top(group: str) -> float:
            missed = policy.MISSED_SAMPLES if group in ("sample", HELD_OUT) else policy.MISSED_VARIATIONS
            reach = max(seen * _student(missed, freedom * growth + _PRIOR_SAMPLES), assumed * _normal(missed))
            centre, variance = logs[group].mean(), 1 + 1 / len(logs[group]) / growth
            if self._is_stream:
                centre, variance = math.log(np.square(self._groups[group]).mean()) / 2, variance - 1
            return math.exp(min(centre + reach * math.sqrt(variance), _LARGEST_LOG))

        return max(map(top, self._vouching(logs)), default=0.0)

    def _share_from(self, samples: int) -> float:
        """The bound, if the same share had been seen on so many samples. A limit of 0 is about the samples alone."""
        wrong, count = self._counts(self._vouching(self._choices))
        if not self._budget.limit:
            return 0.0
        growth = samples / self._samples
        if not self._is_fitted and not self._are_unseen and samples >= policy.HELD_OUT_ONE_IN:
            growth /= policy.HELD_OUT_ONE_IN
        return _highest_share(round(wrong * growth), round(count * growth))

    def _counts(self, groups: Iterable[str]) -> tuple[int, int]:
        """How many choices changed, and how many there are."""
        pairs = [pair for group in groups for pair in zip(self._groups[group], self._choices[group])]
        return round(sum(share * count for share, count in pairs)), sum(count for _, count in pairs)


def _logarithms(errors: Sequence[float]) -> np.ndarray:
    return np.asarray(np.log(np.maximum(errors, _NEGLIGIBLE * max(errors))))


def _normal(tail: float) -> float:
    return statistics.NormalDist().inv_cdf(1 - tail)


def _student(tail: float, freedom: float) -> float:
    """The quantile of Student's t that has this much above it, by inverting a normal approximation."""
    z = _normal(tail)
    return math.sqrt(freedom * math.expm1(z * z * (freedom - 1.5) / (freedom - 1) ** 2))


def _highest_share(wrong: int, count: int) -> float:
    """The highest share of wrong choices at which so few are still likely (Clopper and Pearson, 1934)."""
    if wrong >= count:
        return 1.0
    k = np.arange(wrong + 1)
    ways = np.concatenate([[0], np.cumsum(np.log((count - k[:-1]) / k[1:]))])

    def is_unlikely(share: float) -> bool:
        return bool(
            np.exp(ways + k * math.log(share) + (count - k) * math.log1p(-share)).sum() < 1 - policy.SHARE_CONFIDENCE
        )

    shares = np.geomspace(1e-6, 1 - 1e-6, 2**14)
    return float(shares[bisect.bisect_left(shares[:-1], True, key=is_unlikely)])
