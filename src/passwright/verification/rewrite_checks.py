"""Checking a rewrite by itself, on the few nodes around it, where the inputs of the whole model may miss its edges.

The nodes are cut out, and the rule is called on the excerpt. If it fires there too, it rests on nothing outside the
excerpt, so it must be right for any inputs of that. If it does not, the excerpt grows.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from passwright.base.errors import PasswrightError
from passwright.base.progress import progress_shown, report_progress
from passwright.passes.base import is_built_in
from passwright.passes.context import Context, Site
from passwright.passes.dialect import Dialect
from passwright.passes.instrument import Instrument, Step, StopRun
from passwright.passes.pipeline import Pipeline, run_pipeline
from passwright.verification.blame import Finding
from passwright.verification.large_values import on_large_values
from passwright.verification.verdict import Culprit
from passwright.verification.verifier import Verifier

_DEPTHS = (0, 1, 2, 4, 8)
_MOST_CHECKS = 256


class Excerpt(NamedTuple):
    step: Step
    signature: Hashable
    before: Any
    after: Any


class RewriteChecks:
    """Collects one excerpt for each rule and signature during a run, and judges them afterwards."""

    def __init__(self, dialect: Dialect, verifier: Verifier) -> None:
        self._dialect, self._verifier = dialect, verifier
        self._seen: set[Hashable] = set()
        self._pending: list[Excerpt] = []
        self._wrong: set[Hashable] = set()
        self.untested: list[str] = []

    def allows(self, step: Step, site: Site) -> bool:
        """Cut out a new kind of rewrite, and veto a wrong one. Built-in rules are fuzzed, so only edges count."""
        if is_built_in(step.owner) and not site.has_edges(step.owner):
            return True
        if (signature := (step.name, site.signature())) not in self._seen:
            self._seen.add(signature)
            pair = next(self._rewritten(step, site), None) if len(self._seen) <= _MOST_CHECKS else None
            if pair is None:
                self.untested.append(_described(step))
            else:
                self._pending.append(Excerpt(step, signature, *pair))
        return signature not in self._wrong

    def forget(self, culprits: Sequence[Culprit]) -> None:
        """Drop the excerpts of rewrites that were blamed already."""
        blamed = {(each.step, each.node) for each in culprits}
        self._seen -= {each.signature for each in self._pending if (each.step.name, each.step.node) in blamed}
        self._pending = [each for each in self._pending if each.signature in self._seen]

    def findings(self) -> list[Finding]:
        """The rewrites that are wrong, among those that were not judged before."""
        found, harness = [], type(self._verifier.harness)
        while self._pending:
            step, signature, before, after = self._pending.pop(0)
            report_progress(f"checking '{step.name}' by itself")
            with progress_shown(lambda _: None):
                alone = Verifier(harness(before), tolerance=self._verifier.tolerance, thorough=True)
                if getattr(step.owner, "needs_elements", False):
                    alone.baseline.drop_empty_inputs()
                verdict = alone.judge(after)
                if verdict and not is_built_in(step.owner):
                    alone, verdict = alone.at_edges_of(after) or on_large_values(alone, after) or (alone, verdict)
            if verdict.outcome == "inconclusive":
                self.untested.append(_described(step))
            elif verdict.outcome == "different":
                self._wrong.add(signature)
                culprit = Culprit(step.name, step.node, step.source, None, step.path, f"by itself, {verdict.reason}")
                found.append(Finding(culprit, step.owner, before, verdict.feed_number, alone, is_built_in(step.owner)))
        return found

    def _rewritten(self, step: Step, site: Site) -> Iterator[tuple[Any, Any]]:
        for depth in _DEPTHS:
            if (before := site.excerpt(depth)) is None:
                return
            context = Context(self._dialect, [_OneRewrite(step)])
            try:
                after = run_pipeline(Pipeline([step.owner]), self._dialect.clone(before), context)
            except PasswrightError:
                continue  # the rule did not find what it expects in so small a graph
            if after.changed:
                yield before, after.model


class _OneRewrite(Instrument):
    def __init__(self, step: Step) -> None:
        self._node = step.node

    def forbids_call(self, rule: str, node: str) -> bool:
        return node not in (self._node, str(self._node).rpartition(".")[2])  # an excerpt of a body lacks its path

    def after(self, step: Step, model: Any) -> None:
        raise StopRun


def _described(step: Step) -> str:
    return f"'{step.name}' by itself at '{step.node}'"
