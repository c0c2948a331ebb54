"""The error budget, which bounds all inexact changes together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from passwright.base.errors import InputError
from passwright.base.wording import counted, listed
from passwright.verification.harness import Values
from passwright.verification.verdict import MismatchError, Verification, finite

DEFAULT_MAX_ERROR = 0.02
"""Rounding to float16 alone costs ResNet-50 about half of this."""


@dataclass(frozen=True)
class Accuracy:
    """How far a model with inexact changes is from the original."""

    error: float
    """The L2 distance of an output from the original's, relative to that one's norm. It is the worst on any input."""
    max_error: float
    measured_on: str
    """The backend that ran the model, or "the reference"."""
    on_generated_inputs: bool
    """Whether the error and the ranges of values were measured without inputs of the user's."""
    kept: tuple[str, ...] = ()
    """The nodes that stay in float32, since float16 would overflow or cost too much there."""
    refusals: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    """Where the backend ran the whole model: the nodes that it left to the CPU, by the names of their first outputs."""

    def __str__(self) -> str:
        kept = f"; {counted(len(self.kept), 'node')} kept in float32: {listed(self.kept, 5)}" if self.kept else ""
        return f"an error of {self.error:.2g} on {self.measured_on}, where the budget is {self.max_error:g}{kept}"

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {name: value for name, value in vars(self).items() if name != "refusals"} | {"error": finite(self.error)}


def checked_budget(max_error: float | None) -> float:
    if max_error is not None and not max_error > 0:
        raise InputError(f"the error budget must be a positive number, such as {DEFAULT_MAX_ERROR}, not {max_error}")
    return DEFAULT_MAX_ERROR if max_error is None else max_error


def over_budget(accuracy: Accuracy, causes: Sequence[str] = ()) -> MismatchError:
    notes = [f"most of it comes from {listed(causes, 8)}"] if causes else []
    notes += ["it was measured on generated inputs, so pass real ones with --inputs"] * accuracy.on_generated_inputs
    return MismatchError(Verification("different", f"the inexact changes make {accuracy}"), [], notes)


def relative_error(expected: Sequence[Values], actual: Sequence[Values]) -> float:
    """The worst of any output on any feed. It is infinite where shapes, NaNs or infinities differ."""
    return max((_distance(want[name], got[name]) for want, got in zip(expected, actual) for name in want), default=0.0)


def _distance(want: Any, got: Any) -> float:
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return max(map(_distance, want, got), default=0.0)
    a, b = np.asarray(want), np.asarray(got)
    if a.shape != b.shape or a.dtype.kind in "OSU":
        return 0.0 if np.array_equal(a, b) else math.inf
    a, b = (each.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for each in (a, b))
    counts = np.isfinite(a)
    if not np.isfinite(b[counts]).all() or not np.array_equal(a[~counts], b[~counts], equal_nan=True):
        return math.inf
    return float(np.linalg.norm(b[counts] - a[counts]) / (np.linalg.norm(a[counts]) or 1))
