"""Find the steps of a run that changed the model's results, by running it again with fewer of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passwright.base.progress import progress_shown, report_progress
from passwright.base.wording import counted
from passwright.passes.base import Pass, is_built_in
from passwright.passes.instrument import Instrument, Step, StopRun
from passwright.passes.pipeline import Pipeline, Result
from passwright.passes.runner import PassRunner
from passwright.verification.verdict import Culprit, Verification
from passwright.verification.verifier import Verifier


class Finding(NamedTuple):
    """A culprit, with what it takes to reproduce its fault."""

    culprit: Culprit
    owner: Pass
    before: Any
    """The model as the step found it."""
    feed: int
    verifier: Verifier
    """The one whose feed of that number shows the fault."""
    excused: bool = False
    """Whether it is a built-in step that is wrong only at an edge. That is left out, and does not fail the run."""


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
        return _key(step) not in self.guilty and step.name not in self.guilty

    def after(self, step: Step, model: Any) -> None:
        self.made += step.atomic
        if self.made == self.limit:
            raise StopRun

    def forbids_call(self, rule: str, node: str) -> bool:
        return (rule, node) in self.guilty or rule in self.guilty


class CulpritSearch:
    def __init__(self, verifier: Verifier, pipeline: Pipeline, runner: PassRunner) -> None:
        self._verifier, self._pipeline, self._runner = verifier, pipeline, runner
        self._guilty: set[object] = set()

    def rerun(self, steps: int | None = None) -> Result:
        """Run on the original again, without the culprits found so far, and stop after so many `steps`."""
        runner = self._runner.for_trials(_Veto(self._guilty, steps))
        return runner.run(self._pipeline, self._verifier.copy_of_original(runner.dialect))

    def run(self, result: Result, verdict: Verification, limit: int | None) -> SearchResult:
        """Find one culprit after another, until the other steps are right or `limit` are found."""
        findings: list[Finding] = []
        good = 0
        while verdict.outcome == "different" and sum(not each.excused for each in findings) != limit:
            steps = [step for step in result.trace if step.atomic]
            # A rule that was wrong once is likely to be wrong the next time too.
            repeats = (at for at in range(good, len(steps)) if findings and steps[at].owner is findings[-1].owner)
            found = self._bisect(steps, good, next(repeats, None))
            if found is None:
                break
            at, finding = found
            findings.append(finding)
            key = (lambda step: step.name) if finding.excused else _key
            self._guilty.add(key(steps[at]))
            good = list(map(key, steps)).index(key(steps[at]))  # it may have run before, without harm
            result = self.rerun()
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
        report_progress(f"seeking the culprit, after {counted(count, 'step')}" if count else "seeking the culprit")
        with progress_shown(lambda _: None):
            model = self.rerun(count).model
        return model, self._verifier.judge(model)

    def _finding(self, step: Step, before: Any, after: Any, verdict: Verification) -> Finding:
        verdict = self._verifier.located(verdict, after)
        node, source = step.node, step.source
        if node is None and verdict.first_node is not None:
            node = verdict.first_node
            source = next(op.source for op in self._verifier.harness.rewritten(after).view.ops if op.name == node)
        assert step.owner is not None
        culprit = Culprit(step.name, node, source, verdict.first_value, step.path, verdict.reason)
        # A fused kernel adds masks up in another order, which shows where they swamp a whole row of scores.
        is_fusion = getattr(step.owner, "is_fusion", False)
        excused = is_built_in(step.owner) and (is_fusion or self._verifier.samples.is_edge(verdict.feed_number))
        return Finding(culprit, step.owner, before, verdict.feed_number, self._verifier, excused)
