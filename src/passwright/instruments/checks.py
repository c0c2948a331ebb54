"""Instruments that stop a run at the pass that went wrong."""

from collections.abc import Callable
from typing import Any

from passwright.base.errors import PasswrightError
from passwright.passes.dialect import Dialect
from passwright.passes.instrument import Instrument, Step


class Checks(Instrument):
    """Before and after each pass, check that the model is valid, and call each of `checks` on it.

    A check fails by raising or by returning False.
    """

    def __init__(self, *checks: Callable[[Any], object]) -> None:
        self.checks = checks

    def start(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def before(self, step: Step, model: Any) -> None:
        if step.node is None:
            self._dialect.check(model)
            for check in self.checks:
                if check(model) is False:
                    raise PasswrightError(f"the check '{getattr(check, '__name__', check)}' does not hold")

    def after(self, step: Step, model: Any) -> None:
        self.before(step, model)


class Audit(Instrument):
    """Fail a pass that reports wrongly whether it changed the model, or whether it works in place."""

    def start(self, dialect: Dialect) -> None:
        self._fingerprint = dialect.fingerprint

    def before(self, step: Step, model: Any) -> None:
        if step.node is None:
            self._given, self._before = model, self._fingerprint(model)

    def after(self, step: Step, model: Any) -> None:
        if step.node is not None:
            return
        if step.changed != (self._fingerprint(model) != self._before):
            raise PasswrightError(
                "it reported a change but made none" if step.changed else "it changed the model but reported no change"
            )
        if step.owner and step.owner.in_place is False and self._fingerprint(self._given) != self._before:
            raise PasswrightError("it says that it does not work in place, but changed the model it was given")
