"""The error budget: the one judge of a model whose results are not exact."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from passwright.base.wording import counted, listed
from passwright.verification.executable import Executable, Values
from passwright.verification.inputs.samples import Sample
from passwright.verification.verdict import MismatchError, Verification, finite

DEFAULT_MAX_ERROR = 0.02
"""Rounding to float16 alone costs ResNet-50 about half of this."""

Metric = Callable[[Any, Any], float]
"""The error in one output, given the original's value and then the other model's."""


@dataclass(frozen=True)
class Accuracy:
    """How far a model with inexact changes is from the original."""

    error: float
    """The L2 distance of an output from the original's, relative to that one's norm. It is the worst on any input."""
    max_error: float
    """The budget."""
    measured_on: str
    """The backend that ran the model, or "the reference"."""
    on_generated_inputs: bool
    """Whether the error and the ranges of values were measured without inputs of the user's."""
    kept: tuple[str, ...] = ()
    """The nodes that stay in float32, since a narrower format would overflow or cost too much there."""

    def __str__(self) -> str:
        kept = f"; {counted(len(self.kept), 'node')} kept in float32: {listed(self.kept, 5)}" if self.kept else ""
        return f"an error of {self.error:.2g} on {self.measured_on}, where the budget is {self.max_error:g}{kept}"

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return vars(self) | {"error": finite(self.error)}


def relative_distance(want: Any, got: Any) -> float:
    """The L2 distance over the norm of `want`. It is infinite where shapes, NaNs or infinities differ."""
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return max(map(relative_distance, want, got), default=0.0)
    a, b = np.asarray(want), np.asarray(got)
    if a.shape != b.shape or a.dtype.kind in "OSU":
        return 0.0 if np.array_equal(a, b) else math.inf
    a, b = (each.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for each in (a, b))
    counts = np.isfinite(a)
    if not np.isfinite(b[counts]).all() or not np.array_equal(a[~counts], b[~counts], equal_nan=True):
        return math.inf
    return float(np.linalg.norm(b[counts] - a[counts]) / (np.linalg.norm(a[counts]) or 1))


@dataclass(frozen=True)
class Budget:
    """No output may err by more than `max_error` on any sample."""

    max_error: float = DEFAULT_MAX_ERROR
    metric: Metric = relative_distance

    @classmethod
    def of(cls, max_error: float | None) -> Self:
        return cls() if max_error is None else cls(max_error)

    def error(self, expected: Values, actual: Values) -> float:
        """The error of the worst output."""
        return max((self.metric(want, actual[name]) for name, want in expected.items()), default=0.0)

    def worst(self, model: Executable, samples: Iterable[Sample]) -> tuple[float, Sample]:
        """Run a model on each sample, and give its largest error with the sample that shows it."""
        errors = ((self.error(sample.expected, model(sample.feed)), sample) for sample in samples)
        return max(errors, key=lambda pair: pair[0])

    def enforce(self, accuracy: Accuracy, causes: Sequence[str] = ()) -> None:
        """Raise a `MismatchError` if the error is too large. `causes` describe the nodes that it comes from."""
        if accuracy.error <= self.max_error:
            return
        notes = [f"most of it comes from {listed(causes, 8)}"] if causes else []
        if accuracy.on_generated_inputs:
            notes.append("it was measured on generated inputs, so pass real ones with --inputs")
        raise MismatchError(Verification("different", f"the inexact changes make {accuracy}"), [], notes)
