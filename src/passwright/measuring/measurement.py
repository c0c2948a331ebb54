"""Judging a loaded model on one case after another."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.backends.isolated import Loaded
from passwright.base.child_process import Failure
from passwright.measuring.budget import Budget
from passwright.measuring.inputs.cases import Case, Cases, step_description
from passwright.measuring.metrics import Metric
from passwright.measuring.ties import Ties
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.verification.executable import Executable, Values

Loader = Callable[[Any], AbstractContextManager[Loaded]]


class CaseError(NamedTuple):
    error: float
    case: Case


class Measurement(NamedTuple):
    errors: Sequence[CaseError] = ()
    """The worst of the cases without slack and, if there are any, the worst of those with some."""
    refusals: Mapping[str, str] | None = None
    """The nodes that the runtime left to the CPU, if it placed them itself."""
    failure: str | None = None
    """Why the model could not be run."""
    confirmed: Case | None = None
    """A case that ran on the device itself, with the ties decided as they were there."""
    estimate: float = 0
    """The error on an emulator's stand-in, if that ran."""
    ran_as: Hashable = None
    """The structure of the very model that an emulator ran."""

    @property
    def error(self) -> float:
        return max((each.error for each in self.errors), default=math.inf)

    @property
    def worst(self) -> Case | None:
        return max(self.errors, key=lambda each: each.error).case if self.errors else None


def worst_by_slack(errors: Iterable[CaseError], metric: Metric) -> list[CaseError]:
    """For a pooled metric, each worst case comes with the mean error of its group."""
    worst: dict[float, CaseError] = {}
    figures: dict[float, list[float]] = {}
    for each in errors:
        worst[each.case.slack] = max(worst.get(each.case.slack, each), each, key=lambda pair: pair.error)
        figures.setdefault(each.case.slack, []).append(each.error)
    if metric.is_pooled:
        worst = {slack: each._replace(error=statistics.fmean(figures[slack])) for slack, each in worst.items()}
    return [worst[slack] for slack in sorted(worst)]


def steps_along(cases: Cases, model: Executable) -> Iterator[tuple[Case, Values]]:
    """Each step of the runs as a case, with what the model makes of it once it has made all the steps before."""
    for run in cases.runs:
        assert cases.state is not None
        past = run.start
        for number, (new, expected) in enumerate(run.steps, run.first):
            description = step_description(number if past.is_open is None else past.length)
            actual = model(feed := cases.state.feed(past, new))
            yield Case(feed, expected, description, is_edge=True), actual
            past = cases.state.after(past, new, actual)


class Judge(contextlib.ExitStack):
    """Gives a model's error on one case after another, and forgives the decisions that it turns at ties."""

    def __init__(self, original: OnnxHarness, budget: Budget, model: Any, load: Loader, fused: Any = None) -> None:
        """It runs the model's `fused` form, if one is given."""
        super().__init__()
        self._budget, self._original, self._model, self._load = budget, original, model, load
        self._run, self.refusals = self.enter_context(load(fused or model))

    def error(self, case: Case) -> CaseError:
        """The error, and the case with the outputs that it is the distance from."""
        return self._error(case, self._run(case.feed))

    def errors_along(self, cases: Cases) -> Iterator[CaseError]:
        """The same for each step of the runs, in which the model is fed its own state."""
        return (self._error(case, actual) for case, actual in steps_along(cases, self._run))

    def _error(self, case: Case, actual: Values) -> CaseError:
        error = self._budget.error(case, actual)
        if error > self._budget.max_error / 2 and self._showing_decisions is not None:
            ties, run = self._showing_decisions
            with contextlib.suppress(Failure):  # the original may refuse a wrong decision
                if (expected := ties.expected(case.feed, run(case.feed))) is not None:
                    decided_alike = case._replace(expected=expected)
                    if (less := self._budget.error(decided_alike, actual)) < error:
                        return CaseError(less, decided_alike)
        return CaseError(error, case)

    @functools.cached_property
    def _showing_decisions(self) -> tuple[Ties, Executable] | None:
        if not isinstance(self._model, ir.Model):
            return None
        ties = self.enter_context(Ties(self._original, self._budget.max_error))
        if (shown := ties.shown_by(self._model)) is None:
            return None
        shows_all = len(shown.graph.outputs) == len(self._model.graph.outputs)
        return ties, self._run if shows_all else self.enter_context(self._load(shown)).executable
