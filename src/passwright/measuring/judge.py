"""The one judge of a model whose results are not exact."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.measuring import policy
from passwright.measuring.budget import Budget
from passwright.measuring.inputs.case import Case
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.inputs.runs import OutputRole
from passwright.measuring.metrics import ErrorFunction
from passwright.measuring.output_parts import OutputProfile, fills_in, rms
from passwright.verification.executable import Values
from passwright.verification.tolerance import is_float


class Judge:
    """Gives the error of a model's outputs on a case: that of the worst one, or of the worst part of one.

    An output's small channels, and its values beside a mask's fill, are such parts. Integers must be exact.
    """

    def __init__(
        self, budget: Budget, cases: Cases, levels: Mapping[str, float], *, has_grids: bool, gets_grids: bool
    ) -> None:
        """`levels` gives the zero point of each output whose integers are quantised numbers.

        A model that `gets_grids` errs by as much on a very faint input as on any other, and is judged by that amount.
        If the original `has_grids`, that holds for a quieter input too, where its own steps are as coarse.
        """
        self.budget, self.is_fixed_point, self._has_grids = budget, has_grids or gets_grids, has_grids
        self._levels, self._roles, self._is_batched = levels, cases.output_roles, cases.is_batched
        self._is_stream = cases.is_stream
        self._state = {name for name, role in self._roles.items() if role is not OutputRole.PER_TOKEN}
        self._profiles: dict[str, OutputProfile] = {}
        for case in (case for case in cases if not case.is_faint and (case.is_sample or case.is_edge)):
            for name, value in case.expected.items():
                if self._is_numeric(name, value):
                    profile = self._profiles.setdefault(name, OutputProfile())
                    profile.add(self._numbers(name, value), is_sample=case.is_sample)
        # What a small channel of the state loses shows in the other outputs along a run, as far as it matters.
        is_shown_later = bool(cases.runs) and not self._state.issuperset(self._profiles)
        judged_apart = self._profiles.keys() - self._state if is_shown_later else self._profiles.keys()
        self._small = {name: list(self._profiles[name].small_channels()) for name in judged_apart}

    def error(self, case: Case, actual: Values) -> float:
        """The error in the budget's unit, over the case's slack. No budget allows a wrong integer."""
        if any(self._share_wrong(name, want, actual[name]) for name, want in case.expected.items()):
            return math.inf
        return self._worst(case, actual, self.budget.function) / case.slack

    def distance(self, case: Case, actual: Values) -> float:
        """The L2 error, whatever the budget's unit. It is smooth, and so tells small causes apart."""
        return self._worst(case, actual, None)

    def _worst(self, case: Case, actual: Values, function: ErrorFunction | None) -> float:
        # A function of the user's is not meant for the state, whose error shows in the later steps of a run.
        names = [name for name in case.expected if function is None or name not in self._state] or case.expected
        errors = []
        for name in names:
            want, got = case.expected[name], actual[name]
            if case.slack == 1 and np.shape(want) == np.shape(got):
                if function is None and self._roles.get(name) is OutputRole.PER_TOKEN:
                    want, got = (np.split(each, each.shape[1] or 1, axis=1) for each in (want, got))
                elif self._is_batched and np.ndim(want) > 1 and not self.budget.is_pooled:
                    want, got = (np.split(each, len(each) or 1) for each in (want, got))
            errors.append(self._error(name, want, got, case, function))
        return max(errors, default=0.0)

    def _share_wrong(self, name: str, want: Any, got: Any) -> float:
        """The share of an output's integers, booleans or strings that differ."""
        if isinstance(want, list) and isinstance(got, list):
            return max((self._share_wrong(name, a, b) for a, b in zip(want, got)), default=0.0)
        if isinstance(want, dict) or self._is_numeric(name, want) or np.shape(want) != np.shape(got):
            return 0.0
        return float(np.mean(want != got)) if np.size(want) else 0.0

    def _error(self, name: str, want: Any, got: Any, case: Case, function: ErrorFunction | None) -> float:
        if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
            return max((self._error(name, a, b, case, function) for a, b in zip(want, got)), default=0.0)
        if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
            want, got = np.array(list(want.values())), np.array([got[key] for key in want])
        if np.shape(want) != np.shape(got):
            return math.inf
        if not self._is_numeric(name, want):
            return 1 + wrong if (wrong := self._share_wrong(name, want, got)) else 0.0
        a, b = self._numbers(name, want), self._numbers(name, got)
        counts = np.isfinite(a)
        # Where the original has no answer for a derived case, any will do.
        is_excused = np.isnan(a) if not case.is_sample else np.zeros(a.shape, bool)
        others = ~counts & ~is_excused
        if not np.isfinite(b[counts]).all() or not np.array_equal(a[others], b[others], equal_nan=True):
            return math.inf
        if function is not None:
            return _by_function(function, np.where(counts, a, 0), np.where(counts, b, 0))
        return max(
            (rms(b[part] - a[part]) / (max(rms(a[part]), floor) or 1) for part, floor in self._parts(name, a, case)),
            default=0.0,
        )

    def _parts(self, name: str, want: np.ndarray, case: Case) -> Iterator[tuple[np.ndarray, float]]:
        """Yield masks of the parts of an output, each with the least size that its error is relative to.

        On an edge case that is the size on a sample, as an output may cancel to nearly nothing there. A stream's
        frame is a part of one signal, and is judged by that, as it would be if the model got all frames at once.
        """
        fills, profile = fills_in(want), self._profiles.get(name, OutputProfile())
        plain, typical = np.isfinite(want) & ~fills, profile.overall_size if self._is_stream else profile.least_size
        keeps_digits = case.is_faint and not (self.is_fixed_point or profile.is_probability)
        is_derived = not case.is_sample if self._has_grids else case.is_edge
        is_floored = (is_derived and not keeps_digits) or not want[plain].any()
        yield fills, 0
        if self._roles.get(name) is OutputRole.CACHE_ENTRIES:  # in a whole cache, the first token's may be nearly 0
            yield plain, profile.overall_size
        elif self._is_stream and not case.is_edge:
            yield plain, case.gain * typical
        elif case.kind in ("variation", "made up") and not is_floored:
            yield plain, policy.CANCELLED * typical
        else:
            yield plain, typical if is_floored else 0
        for channels, share in self._small.get(name, ()):
            if (chosen := channels.in_shape(want.shape)) is not None:
                yield plain & chosen, share * typical

    def _is_numeric(self, name: str, value: Any) -> bool:
        return isinstance(value, np.ndarray) and (is_float(value.dtype) or name in self._levels)

    def _numbers(self, name: str, value: np.ndarray) -> np.ndarray:
        real = np.stack([value.real, value.imag], -1) if value.dtype.kind == "c" else value
        return np.asarray(real.astype(np.float64) - self._levels.get(name, 0))


def _by_function(function: ErrorFunction, want: np.ndarray, got: np.ndarray) -> float:
    try:
        error = float(function(want, got))
    except PasswrightError:
        raise
    except Exception as failure:
        raise InputError(f"the metric must give one number for two arrays, but: {first_line(failure)}") from failure
    return math.inf if math.isnan(error) else error
