"""One run of a pipeline: its steps, and the instruments that surround them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from passwright.errors import PasswrightError
from passwright.passes.base import Outcome, Pass
from passwright.passes.dialect import Dialect
from passwright.passes.errors import PassError, UnstableError
from passwright.text import first_line


@dataclass(slots=True)
class Step:
    """One pass run, or one rewrite inside a pass."""

    name: str
    path: tuple[str, ...]
    """The pipelines around it, outermost first."""
    node: str | None = None
    """For a rewrite, the node that it replaces. None for a pass."""
    source: str | None = None
    """The module that the node came from, where the exporter recorded it."""
    changed: bool = False
    atomic: bool = True
    """False for a pass whose changes are all steps of their own."""
    owner: Pass | None = field(default=None, repr=False, compare=False)
    """The pass or rule that makes this step."""


class StopRun(Exception):
    """Raised by `Instrument.allow` or `Instrument.after` to end a run, keeping the model as it stands."""


class Instrument:
    """Watches, or vetoes, each step of a run. Override the hooks that you need."""

    def start(self, dialect: Dialect) -> None:
        """A run begins."""

    def allow(self, step: Step) -> bool:
        """Return False to leave the step out."""
        return True

    def before(self, step: Step, model: Any) -> None:
        """The step is about to be made."""

    def after(self, step: Step, model: Any) -> None:
        """The step was made, and `step.changed` holds what it reported."""

    def _bars(self, rule: str, node: str) -> bool:
        """Whether a rule must not even be called on a node. One that edits a weight does harm just by looking."""
        return False


class Context:
    """The state of one run. Every change to the model goes through `run_pass` or `rewrite`."""

    def __init__(self, dialect: Dialect, instruments: Iterable[Instrument] = (), target: Any = None) -> None:
        self.dialect = dialect
        self.instruments = tuple(instruments)
        self.target = target
        """The support rule of the backends that passes rewrite toward, if any."""
        self.trace: list[Step] = []
        self.notes: list[str] = []
        """What the user should know about the result."""
        self.stopped = False
        self._path: tuple[str, ...] = ()
        self._finished: list[str] = []
        self._barring = [each for each in self.instruments if type(each)._bars is not Instrument._bars]
        for instrument in self.instruments:
            instrument.start(dialect)

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        outer, self._path = self._path, (*self._path, name)
        try:
            yield
        finally:
            self._path = outer

    def run_pass(self, pass_: Pass, model: Any) -> tuple[Any, bool]:
        step = Step(pass_.name, self._path, atomic=pass_._atomic, owner=pass_)
        if not self._allows(step):
            return model, False
        self.trace.append(step)
        with self._naming(step.name, "could not start"):
            for instrument in self.instruments:
                instrument.before(step, model)
            if pass_.requires(model) is False:
                raise ValueError("the model is not what it requires")
        with self._naming(step.name, "failed"):
            model, step.changed = self._execute(pass_, model)
        with self._naming(step.name, "failed a check of its result"):
            if pass_.ensures(model) is False:
                raise ValueError("the model is not what it ensures")
            self._after(step, model)
        self._finished.append(step.name)
        return model, step.changed

    def rewrite(self, rule: Pass, node: str, source: str | None, model: Any, commit: Callable[[], None]) -> bool:
        """Make one rewrite by calling `commit`, unless an instrument vetoes it. Return whether it was made."""
        step = Step(rule.name, self._path, node, source, owner=rule)
        if not self._allows(step):
            return False
        self.trace.append(step)
        for instrument in self.instruments:
            instrument.before(step, model)
        commit()
        step.changed = True
        self._after(step, model)
        return True

    def bars(self, rule: Pass, node: str) -> bool:
        """Whether a driver must not call this rule on this node."""
        return any(instrument._bars(rule.name, node) for instrument in self._barring)

    def failure(self, name: str, problem: str, cause: Exception) -> PassError:
        """The error to raise, from `cause`, for the pass or rule called `name`."""
        said = first_line(cause)
        if not isinstance(cause, PasswrightError):
            said = f"{type(cause).__name__}: {said}"
        return PassError(f"{problem}: {said}", name, self._path, self._finished)

    def _allows(self, step: Step) -> bool:
        try:
            return not self.stopped and all(instrument.allow(step) for instrument in self.instruments)
        except StopRun:
            self.stopped = True
            return False

    def _after(self, step: Step, model: Any) -> None:
        try:
            for instrument in reversed(self.instruments):
                instrument.after(step, model)
        except StopRun:
            self.stopped = True

    def _execute(self, pass_: Pass, model: Any) -> tuple[Any, bool]:
        # A pass may keep quiet about changes, and only a fingerprint taken beforehand can then tell.
        before = None if pass_._reports_changes else self.dialect.fingerprint(model)
        outcome = pass_._execute(model, self)
        self._check_outcome(pass_, model, outcome)
        result = self.dialect.refresh(outcome.model)
        if outcome.changed is None:
            return result, self.dialect.fingerprint(result) != before
        return result, bool(outcome.changed)

    def _check_outcome(self, pass_: Pass, given: Any, outcome: Outcome) -> None:
        if not self.dialect.is_model(outcome.model):
            raise TypeError(f"it returned a {type(outcome.model).__name__}, not a model, a bool or None")
        if pass_.in_place and outcome.model is not given:
            raise TypeError("it says that it works in place, but returned another model")
        if pass_.in_place is False and outcome.model is given and outcome.changed:
            raise TypeError("it says that it does not work in place, but changed the model it was given")

    @contextlib.contextmanager
    def _naming(self, name: str, problem: str) -> Iterator[None]:
        try:
            yield
        except (PassError, UnstableError):
            raise
        except Exception as error:
            raise self.failure(name, problem, error) from error
