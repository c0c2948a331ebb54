"""Running a pipeline until its result is right: judge it, find the steps that are wrong, and run without them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.progress import report_progress
from passwright.passes.pipeline import Pipeline, Result
from passwright.passes.runner import PassRunner
from passwright.verification.blame import CulpritSearch, Finding
from passwright.verification.reproducer import write_reproducer
from passwright.verification.rewrite_checks import RewriteChecks
from passwright.verification.verdict import Culprit, MismatchError, Verification, refuse_unless_acceptable
from passwright.verification.verifier import Verifier

_CULPRITS_SOUGHT = 2
"""When the run fails anyway, further culprits are not worth the wait."""


class Verified(NamedTuple):
    result: Result
    verification: Verification
    left_out: list[Culprit]


@dataclass(frozen=True)
class VerifiedRun:
    """A pipeline with all that it takes to verify its result, and to run it again."""

    pipeline: Pipeline
    runner: PassRunner
    verifier: Verifier
    checks: RewriteChecks
    """The single rewrites that were cut out during the pipeline's first run."""
    skips_culprits: bool
    """Whether to go on without the wrong steps. If not, a `MismatchError` names them."""
    strict: bool
    reproducer: StrPath | None

    def settle(self, result: Result, output: StrPath | None) -> Verified:
        """Verify the first run's result. On a mismatch, find the wrong steps, and raise or run again without them.

        With an `output`, each result is judged as a file, and only one that does not differ is published.
        """
        search = CulpritSearch(self.verifier, self.pipeline, self.runner)
        drops_empty = bool(_refusing_empty(result)) and self.verifier.baseline.drop_empty_inputs()
        findings: list[Finding] = []
        verdict, found = self._delivered(result.model, output)
        first_verdict = verdict
        while verdict.outcome == "different":
            if found:
                result = search.rerun()
            else:
                found, result, _ = search.run(result, verdict, None if self.skips_culprits else _CULPRITS_SOUGHT)
                self.checks.forget([each.culprit for each in found])
            findings = _each_once([*findings, *found])
            at_fault = [each for each in findings if not each.excused]
            if at_fault and not (found and self.skips_culprits):
                raise MismatchError(first_verdict, [each.culprit for each in at_fault], self._reproduce(at_fault))
            if not found:
                cause = "it is the written file that is wrong" if output else "that is not so when the passes run again"
                raise MismatchError(first_verdict, [], [f"{cause}, or one of the passes may keep state"])
            verdict, found = self._delivered(result.model, output)
        result.notes.extend(self._reproduce(findings))
        if drops_empty and (refusing := _refusing_empty(result)):
            makers = " and ".join(refusing)
            result.notes.append(f"the ops made by {makers} may refuse empty inputs, which the original takes")
        return Verified(result, verdict, [each.culprit for each in findings])

    def _delivered(self, model: Any, output: StrPath | None) -> tuple[Verification, list[Finding]]:
        if output is None:
            return self._judged(model, [])
        report_progress(f"writing {output}")
        with self.runner.dialect.draft(model, output) as draft:
            verdict, found = self._judged(model, [draft.path])
            if verdict.outcome != "different":
                draft.publish()
        return verdict, found

    def _judged(self, model: Any, files: Sequence[Path]) -> tuple[Verification, list[Finding]]:
        """Judge the whole model, and then its rewrites by themselves. Also gives those that are wrong."""
        verdict = self.verifier.judge(model, files)
        if verdict.outcome == "different":
            return verdict, []
        if found := self.checks.findings():
            return Verification("different", str(found[0].culprit)), found
        refuse_unless_acceptable(verdict, strict=self.strict)
        if verdict:
            verdict = dataclasses.replace(verdict, untested=(*verdict.untested, *self.checks.untested))
        return verdict, []

    def _reproduce(self, findings: Sequence[Finding]) -> list[str]:
        """Write a reproducer of the first finding, if one was asked for. Returns a note if that fails."""
        if self.reproducer is not None and findings:
            runner = dataclasses.replace(self.runner, site_check=None).for_trials()
            try:
                write_reproducer(self.reproducer, findings[0], runner)
            except InputError as error:  # the culprit matters more than the folder
                return [f"no reproducer was written: {error}"]
        return []


def _each_once(findings: Sequence[Finding]) -> list[Finding]:
    """Keep one finding for each rule and node. It may be found again, as other rules change its surroundings."""
    first: dict[object, Finding] = {}
    for each in findings:
        first.setdefault((id(each.owner), each.culprit.node, each.excused), each)
    return list(first.values())


def _refusing_empty(result: Result) -> list[str]:
    return list(dict.fromkeys(step.name for step in result.trace if getattr(step.owner, "needs_elements", False)))
