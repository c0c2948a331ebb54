"""The error budget: the one judge of a model whose results are not exact."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from passwright.base.interval import Interval
from passwright.base.wording import counted, listed
from passwright.measuring.inputs.cases import Case, Cases
from passwright.measuring.metrics import ErrorFunction, Metric, Scores
from passwright.measuring.output_parts import OutputProfile, fills_in, rms
from passwright.verification.diagnosis import Attempt, ErrorSource, LayerFormat
from passwright.verification.executable import Values
from passwright.verification.tolerance import is_float
from passwright.verification.verdict import MismatchError, Verification, finite


@dataclass(frozen=True)
class Accuracy:
    """How far a model with inexact changes is from the original."""

    error: float
    """The L2 distance of an output from the original's, relative to that one's norm. It is the worst on any case."""
    max_error: float
    """The budget."""
    measured_on: str
    """The backend that ran the model, or "the reference"."""
    on_generated_inputs: bool
    """Whether it was measured without samples of the user's, on inputs that were drawn from the `ranges`."""
    kept: tuple[str, ...] = ()
    """The nodes that stay in float32, since a narrower format would overflow or cost too much there."""
    ranges: Mapping[str, Interval] = field(default_factory=dict)
    """The lowest and the highest value of each input for which it holds. They are in the model's metadata too."""
    worst_case: str = ""
    """The sample or the edge case that shows the error."""
    edge_error: float | None = None
    """The worst error on the edge cases, if they have a limit of their own. `error` is then that of the samples."""
    max_edge_error: float | None = None
    worst_edge: str = ""
    metric: str = "l2"
    """What the errors and the budget are in, if not the L2 distance."""
    scores: Mapping[str, Scores] = field(default_factory=dict)
    """For a quantised model, the `cosine`, the `snr` and the `top1` agreement of each output, on held-out samples."""
    layers: Sequence[LayerFormat] = ()
    """For a quantised model, the `node`, `op`, `format`, `bytes` and `error` of each layer."""
    attempts: Sequence[Attempt] = ()
    """For a quantised model, the `bytes` and the `error` of all that the search tried."""

    @property
    def is_within_budget(self) -> bool:
        """On the samples, and on the edge cases."""
        return self.error <= self.max_error and (self.edge_error or 0) <= (self.max_edge_error or 0)

    def __str__(self) -> str:
        kept = f"; {counted(len(self.kept), 'node')} kept in float32: {listed(self.kept, 5)}" if self.kept else ""
        case = "" if self.worst_case.startswith("sample") else f" for {self.worst_case}"
        unit = "" if self.metric == "l2" else f" ({self.metric})"
        text = (
            f"an error of {self.error:.2g}{unit} on {self.measured_on}{case}, where the budget is {self.max_error:.3g}"
        )
        if self.edge_error is not None:
            text += f", and of {self.edge_error:.2g} for {self.worst_edge}, where it is {self.max_edge_error:.3g}"
        return text + kept

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        ranges = {name: list(map(finite, ends)) for name, ends in self.ranges.items()}
        return vars(self) | {
            "error": finite(self.error),
            "edge_error": finite(self.edge_error),
            "ranges": ranges,
            "scores": {name: each._asdict() | {"snr": finite(each.snr)} for name, each in self.scores.items()},
            "layers": [each._asdict() | {"error": finite(each.error)} for each in self.layers],
            "attempts": [each._asdict() | {"error": finite(each.error)} for each in self.attempts],
        }


class BudgetError(MismatchError):
    """The best model that was found errs too much. It has that one's `accuracy`, and the `causes`, worst first."""

    def __init__(self, accuracy: Accuracy, causes: Sequence[ErrorSource], remedies: Sequence[str]) -> None:
        self.accuracy, self.causes, self.remedies = accuracy, causes, remedies
        super().__init__(Verification("different", f"the best model is over the budget, with {accuracy}"), [])

    def __str__(self) -> str:
        causes = [f"most of it comes from {listed(list(map(str, self.causes)), 8)}"] if self.causes else []
        return "; ".join([self.verification.reason, *causes, *self.remedies])


class Budget:
    """No output may err by more than `max_error` on any case, nor may its small channels or its values beside a fill.

    The error is the L2 distance over the norm of the original's values. Integers and booleans must be exact.
    """

    def __init__(self, metric: Metric, cases: Cases, levels: Mapping[str, float], *, is_fixed_point: bool) -> None:
        """`levels` gives the zero point of each output whose integers are quantised numbers.

        A model that `is_fixed_point` errs by as much on a faint input as on any other, and is judged by that amount.
        """
        self.metric, self.max_error = metric, metric.max_error
        self._levels, self.is_fixed_point = levels, is_fixed_point
        self._carried = frozenset() if cases.state is None else cases.state.outputs
        self._cache_entries = {each.output for each in cases.state.carried if each.is_static} if cases.state else set()
        self._per_token = cases.state.decoder.per_token if cases.state and cases.state.decoder else frozenset()
        self._profiles: dict[str, OutputProfile] = {}
        for case in cases:
            for name, value in () if case.is_faint else case.expected.items():
                if self._is_numeric(name, value):
                    profile = self._profiles.setdefault(name, OutputProfile())
                    profile.add(self._numbers(name, value), is_sample=not case.is_edge)
        # What a small channel of the state loses shows in the other outputs along a run, as far as it matters.
        is_shown_later = bool(cases.runs) and not self._carried.issuperset(self._profiles)
        judged_apart = self._profiles.keys() - self._carried if is_shown_later else self._profiles.keys()
        self._small = {name: list(self._profiles[name].small_channels()) for name in judged_apart}

    def error(self, case: Case, actual: Values) -> float:
        """The error of the worst output, over the case's slack, so that all cases compare with `max_error`."""
        return self._worst(case, actual, self.metric.function) / case.slack

    def distance(self, case: Case, actual: Values) -> float:
        """The L2 error of the worst output, whatever the metric. It is smooth, and so tells small causes apart."""
        return self._worst(case, actual, None)

    def _worst(self, case: Case, actual: Values, function: ErrorFunction | None) -> float:
        """A metric of the user's is not meant for the state, whose error shows in the later steps of a run."""
        names = [name for name in case.expected if function is None or name not in self._carried] or case.expected
        errors = []
        for name in names:
            want, got = case.expected[name], actual[name]
            if function is None and name in self._per_token and case.slack == 1 and np.shape(want) == np.shape(got):
                want, got = (np.split(each, each.shape[1] or 1, axis=1) for each in (want, got))  # each token by itself
            errors.append(self._error(name, want, got, case, function))
        return max(errors, default=0.0)

    def enforce(self, accuracy: Accuracy, causes: Sequence[ErrorSource] = (), remedies: Sequence[str] = ()) -> None:
        """Raise a `BudgetError` if the error is too large."""
        if accuracy.is_within_budget:
            return
        if accuracy.error <= self.max_error or not accuracy.worst_case.startswith(("sample", "step")):
            remedies = ["if the inputs never get there, state a narrower --range", *remedies]
        raise BudgetError(accuracy, causes, remedies)

    def _error(self, name: str, want: Any, got: Any, case: Case, function: ErrorFunction | None) -> float:
        if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
            return max((self._error(name, a, b, case, function) for a, b in zip(want, got)), default=0.0)
        if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
            want, got = np.array(list(want.values())), np.array([got[key] for key in want])
        if np.shape(want) != np.shape(got):
            return math.inf
        if not self._is_numeric(name, want):
            wrong = float(np.mean(want != got)) if np.size(want) else 0.0
            return (1 + wrong) * case.slack if wrong else 0.0
        a, b = self._numbers(name, want), self._numbers(name, got)
        counts = np.isfinite(a)
        # Where the original has no answer for an edge case, any will do.
        is_excused = np.isnan(a) if case.is_edge else np.zeros(a.shape, bool)
        others = ~counts & ~is_excused
        if not np.isfinite(b[counts]).all() or not np.array_equal(a[others], b[others], equal_nan=True):
            return math.inf
        if function is not None:
            return float(np.nan_to_num(function(np.where(counts, a, 0), np.where(counts, b, 0)), nan=math.inf))
        return max(
            (rms(b[part] - a[part]) / (max(rms(a[part]), floor) or 1) for part, floor in self._parts(name, a, case)),
            default=0.0,
        )

    def _parts(self, name: str, want: np.ndarray, case: Case) -> Iterator[tuple[np.ndarray, float]]:
        """Masks of the parts of an output, each with the least size that its error is relative to.

        On an edge case that is the size on a sample, as an output may cancel to nearly nothing there.
        """
        fills, profile = fills_in(want), self._profiles.get(name, OutputProfile())
        plain, typical = np.isfinite(want) & ~fills, profile.least_size
        keeps_digits = case.is_faint and not (self.is_fixed_point or profile.is_probability)
        is_floored = (case.is_edge and not keeps_digits) or not want[plain].any()
        yield fills, 0
        if name in self._cache_entries:  # they join a whole cache, in which the first token's may be nearly 0
            yield plain, profile.overall_size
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
