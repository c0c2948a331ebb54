"""Find the steps of a run that changed the model's results, by running it again with fewer of them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passwright.base.errors import PasswrightError
from passwright.passes.base import Pass
from passwright.passes.instrument import Instrument, Step, StopRun
from passwright.passes.pipeline import Result
from passwright.verification.verifier import Verification, Verifier

Replay = Callable[[Instrument], Result]
"""Runs the pipeline on a fresh copy of the original, under one instrument."""


@dataclass(frozen=True)
class Culprit:
    """A step before which the model was right, and after which it was not."""

    step: str
    """The name of the rule or the pass."""
    node: str | None
    """The node that the rule rewrote or, for a whole pass, the first node whose result differs."""
    source: str | None
    """The module that the node came from, where that was recorded."""
    value: str | None
    """The first value that differs."""
    path: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        where = f" at node '{self.node}'" if self.node else ""
        source = f" from {self.source}" if self.source else ""
        return f"'{self.step}'{where}{source}: {self.reason}"


class MismatchError(PasswrightError):
    """The passes changed the model's results. `culprits` holds the steps that did it."""

    def __init__(self, verification: Verification, culprits: Sequence[Culprit], notes: Sequence[str] = ()) -> None:
        self.verification, self.culprits = verification, list(culprits)
        blamed = "; and by ".join(map(str, culprits))
        unblamed = f"{verification.reason}, but not when the passes run again; one of them may keep state"
        said = f"the results were changed by {blamed}" if culprits else f"the results changed: {unblamed}"
        super().__init__("; ".join([said, *notes]))


class Finding(NamedTuple):
    """A culprit, with what it takes to reproduce its fault."""

    culprit: Culprit
    owner: Pass
    before: Any
    """The model as the step found it."""
    feed: int


class SearchResult(NamedTuple):
    findings: list[Finding]
    result: Result
    """The run without the guilty steps."""
    verification: Verification


def _key(step: Step) -> tuple[object, ...]:
    return (step.name, step.node) if step.node is not None else (step.name, id(step.owner))


@dataclass
class _Veto(Instrument):
    """Leaves out the guilty steps, and ends the run after `limit` others."""

    guilty: Collection[object]
    limit: int | None = None
    made: int = field(default=0, init=False)

    def allow(self, step: Step) -> bool:
        if self.limit == 0:
            raise StopRun
        return _key(step) not in self.guilty

    def after(self, step: Step, model: Any) -> None:
        self.made += step.atomic
        if self.made == self.limit:
            raise StopRun

    def forbids_call(self, rule: str, node: str) -> bool:
        return (rule, node) in self.guilty


class CulpritSearch:
    def __init__(self, verifier: Verifier, replay: Replay) -> None:
        self._verifier, self._replay = verifier, replay
        self._guilty: set[object] = set()

    def run(self, result: Result, verdict: Verification, limit: int | None) -> SearchResult:
        """Find one culprit after another, until the other steps are right or `limit` are found."""
        findings: list[Finding] = []
        good = 0
        while verdict.outcome == "different" and len(findings) != limit:
            steps = [step for step in result.trace if step.atomic]
            # A rule that was wrong once is likely to be wrong the next time too.
            repeats = (at for at in range(good, len(steps)) if findings and steps[at].owner is findings[-1].owner)
            found = self._bisect(steps, good, next(repeats, None))
            if found is None:
                break
            at, finding = found
            findings.append(finding)
            self._guilty.add(_key(steps[at]))
            good = list(map(_key, steps)).index(_key(steps[at]))  # a pass may have run before, without harm
            result = self._replay(_Veto(self._guilty))
            verdict = self._verifier.judge(result.model)
        return SearchResult(findings, result, verdict)

    def _bisect(self, steps: Sequence[Step], good: int, hunch: int | None) -> tuple[int, Finding] | None:
        """Find the step that turns a right model into a wrong one. The first `good` steps are known to be right."""
        bad = len(steps)
        hunches = [] if hunch is None else [hunch, hunch + 1]
        right: Any = None
        wrong: tuple[Any, Verification] | None = None
        while bad - good > 1:
            hunches = [count for count in hunches if good < count < bad]
            count = hunches.pop() if hunches else (good + bad) // 2
            model, verdict = self._probe(count)
            if verdict.outcome == "different":
                bad, wrong = count, (model, verdict)
            else:
                good, right = count, model
        if bad <= good:
            return None
        # Both sides of the culprit must have been seen, not assumed.
        after, verdict = wrong or self._probe(bad)
        if right is None:
            right, earlier = self._probe(good)
            if earlier.outcome == "different":
                return None
        if verdict.outcome != "different":
            return None
        return good, self._finding(steps[good], right, after, verdict)

    def _probe(self, count: int) -> tuple[Any, Verification]:
        model = self._replay(_Veto(self._guilty, count)).model
        return model, self._verifier.judge(model)

    def _finding(self, step: Step, before: Any, after: Any, verdict: Verification) -> Finding:
        verdict = self._verifier.located(verdict, after)
        node, source = step.node, step.source
        if node is None and verdict.first_node is not None:
            node = verdict.first_node
            source = next(op.source for op in self._verifier.harness.rewritten(after).view.ops if op.name == node)
        assert step.owner is not None
        culprit = Culprit(step.name, node, source, verdict.first_value, step.path, verdict.reason)
        return Finding(culprit, step.owner, before, verdict.feed_number)
