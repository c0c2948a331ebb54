"""The steps of a run, and the hooks through which an instrument watches them."""

from dataclasses import dataclass, field
from typing import Any

from passwright.passes.dialect import Dialect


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
    owner: Any = field(default=None, repr=False, compare=False)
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

    def forbids_call(self, rule: str, node: str) -> bool:
        """Return True if the rule must not even be called on the node, as one that edits a weight does harm by that."""
        return False

    def wants_reasons(self, rule: str) -> bool:
        """Return True to have `declined` called for this rule."""
        return False

    def declined(self, rule: str, node: str, reason: str) -> None:
        """A rule was called on a node, and made no rewrite."""
