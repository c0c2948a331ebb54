"""The state of one run of a pipeline."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, Protocol

from passwright.base.errors import PasswrightError, first_line
from passwright.base.progress import check_deadline
from passwright.passes.dialect import Dialect
from passwright.passes.errors import PassError
from passwright.passes.instrument import Instrument, Step, StopRun


class Site(Protocol):
    """Where a rewrite is about to be made."""

    def signature(self) -> Hashable:
        """Equal for rewrites of one rule that are alike in their ops, attributes, dtypes, ranks and small constants."""

    def has_edges(self, rule: Any) -> bool:
        """Whether it touches an op that changes what it does at some value, or is otherwise easy to get wrong."""

    def excerpt(self, depth: int) -> Any:
        """A model of the node and of those up to `depth` steps before it. None if there can be no such model."""


class Context:
    """What `Pass.run_with` is given: the backends to aim for, and a way to make each change a step."""

    def __init__(
        self,
        dialect: Dialect,
        instruments: Iterable[Instrument] = (),
        target: Any = None,
        lowerings: Sequence[Any] = (),
    ) -> None:
        self.dialect, self.instruments = dialect, tuple(instruments)
        self.target = target
        """The backends that passes rewrite toward, if any."""
        self.lowerings = lowerings
        """The lowerings that plug-ins add."""
        self.passes: Sequence[Any] = ()
        """All the passes and rules of the pipeline."""
        self.skipped: Collection[str] = ()
        """The names of the lowerings that the user left out."""
        self.site_check: Callable[[Step, Site], bool] | None = None
        """Sees each rewrite that is allowed, and may still turn it down."""
        self.trace: list[Step] = []
        self.notes: list[str] = []
        """What the user should know about the result."""
        self.stopped = False
        """Whether an instrument has ended the run."""
        self.path: tuple[str, ...] = ()
        """The names of the pipelines that are running, outermost first."""
        self.finished: list[str] = []
        """The names of the passes that have run."""
        # These hooks are called for every rule on every node, so only those that are overridden.
        self._forbidding = [i for i in self.instruments if type(i).forbids_call is not Instrument.forbids_call]
        self._curious = [i for i in self.instruments if type(i).wants_reasons is not Instrument.wants_reasons]
        self.watches_calls = bool(self._forbidding or self._curious)
        """False if `forbids_call` and `decline` do nothing in this run."""
        for instrument in self.instruments:
            instrument.start(dialect)

    def rewrite(
        self, rule: Any, node: str, source: str | None, model: Any, commit: Callable[[], None], site: Site | None = None
    ) -> bool:
        """Make one rewrite by calling `commit`, unless an instrument vetoes it. Return whether it was made."""
        step = Step(rule.name, self.path, node, source, owner=rule)
        if not self.allows(step) or (site and self.site_check and not self.site_check(step, site)):
            return False
        self.begin(step, model)
        commit()
        step.changed = True
        self.end(step, model)
        return True

    def forbids_call(self, rule: str, node: str) -> bool:
        """Whether a driver must not call this rule on this node."""
        return any(instrument.forbids_call(rule, node) for instrument in self._forbidding)

    def decline(self, rule: str, node: str, reason: str | Callable[[], str]) -> None:
        """Tell the instruments that ask why a rule made no rewrite at a node."""
        for instrument in self._curious:
            if instrument.wants_reasons(rule):
                instrument.declined(rule, node, reason() if callable(reason) else reason)

    def allows(self, step: Step) -> bool:
        """Whether no instrument vetoes the step."""
        try:
            return not self.stopped and all(instrument.allow(step) for instrument in self.instruments)
        except StopRun:
            self.stopped = True
            return False

    def begin(self, step: Step, model: Any) -> None:
        """Record a step that is about to be made, and show it to the instruments."""
        check_deadline()
        self.trace.append(step)
        for instrument in self.instruments:
            instrument.before(step, model)

    def end(self, step: Step, model: Any) -> None:
        """Show the instruments a step that was made."""
        try:
            for instrument in reversed(self.instruments):
                instrument.after(step, model)
        except StopRun:
            self.stopped = True

    def failure(self, name: str, problem: str, cause: Exception) -> PassError:
        """The error to raise, from `cause`, for the pass or rule called `name`."""
        kind = "" if isinstance(cause, PasswrightError) else f"{type(cause).__name__}: "
        return PassError(f"{problem}: {kind}{first_line(cause)}", name, self.path, self.finished)
