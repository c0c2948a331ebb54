"""Judging a loaded model on one case after another."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.backends.isolated import Loaded
from passwright.backends.toolchains.interface import Artifact
from passwright.base.child_process import Failure
from passwright.measuring.accuracy import Source
from passwright.measuring.evidence import Bound, CaseError
from passwright.measuring.inputs.case import Case, step_description
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.judge import Judge
from passwright.measuring.ties import Ties
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.verification.executable import Executable, Values

Loader = Callable[..., AbstractContextManager[Loaded]]


class Measurement(NamedTuple):
    errors: Sequence[CaseError] = ()
    """The worst of the cases without slack and, if there are any, the worst of those with some."""
    artifact: Artifact | None = None
    """Where the nodes went, and at what cost, if a toolchain placed them."""
    cases_run: Mapping[Source, int] = {}
    bound: Bound = Bound()
    failure: str | None = None
    """Why the model could not be run."""
    confirmed: Case | None = None
    """A case that ran on the device itself, with the ties decided as they were there."""
    estimate: float = 0
    """The error on an emulator's stand-in, if that ran."""

    @property
    def refusals(self) -> Mapping[str, str] | None:
        return None if self.artifact is None else self.artifact.refusals

    @property
    def error(self) -> float:
        return max((each.error for each in self.errors), default=math.inf)

    @property
    def next_error(self) -> float:
        """The error that the next input is unlikely to exceed, and that no case did."""
        return max(self.error, self.bound.error)

    @property
    def worst(self) -> Case | None:
        return max(self.errors, key=lambda each: each.error).case if self.errors else None


def steps_along(cases: Cases, model: Executable) -> Iterator[tuple[Case, Values]]:
    """Each step of the runs as a case, with what the model makes of it once it has made all the steps before."""
    for run in cases.runs:
        assert cases.state is not None
        past = run.start
        for number, (new, expected) in enumerate(run.steps, run.first):
            description = step_description(number if past.is_open is None else past.length)
            actual = model(feed := cases.state.feed(past, new))
            yield Case(feed, expected, description, "run"), actual
            past = cases.state.after(past, new, actual)


class Trial(contextlib.ExitStack):
    """Gives a model's error on one case after another, and forgives the decisions that it turns at ties."""

    def __init__(
        self, original: OnnxHarness, judge: Judge, model: Any, load: Loader, source: Source, file: Path | None = None
    ) -> None:
        super().__init__()
        self._judge, self._original, self._model, self._load, self._source = judge, original, model, load, source
        self._run, self.artifact = self.enter_context(load(model, file))
        self.count = 0
        """How many cases it has run."""

    def error(self, case: Case) -> CaseError:
        """The error, and the case with the outputs that it is the distance from."""
        return self._error(case, self._run(case.feed))

    def errors_along(self, cases: Cases) -> Iterator[CaseError]:
        """The same for each step of the runs, in which the model is fed its own state."""
        return (self._error(case, actual) for case, actual in steps_along(cases, self._run))

    def _error(self, case: Case, actual: Values) -> CaseError:
        self.count += 1
        error = self._judge.error(case, actual)
        if error > self._judge.budget.limit / 2 and self._showing_decisions is not None:
            ties, run = self._showing_decisions
            with contextlib.suppress(Failure):  # the original may refuse a wrong decision
                if (expected := ties.expected(case.feed, run(case.feed))) is not None:
                    decided_alike = case._replace(expected=expected)
                    if (less := self._judge.error(decided_alike, actual)) < error:
                        return CaseError(less, decided_alike, self._source)
        return CaseError(error, case, self._source)

    @functools.cached_property
    def _showing_decisions(self) -> tuple[Ties, Executable] | None:
        if not isinstance(self._model, ir.Model):
            return None
        ties = self.enter_context(Ties(self._original, self._judge.budget.tie_width))
        if (shown := ties.shown_by(self._model)) is None:
            return None
        shows_all = len(shown.graph.outputs) == len(self._model.graph.outputs)
        return ties, self._run if shows_all else self.enter_context(self._load(shown)).executable
