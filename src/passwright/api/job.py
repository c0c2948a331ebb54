"""One call of `optimize`: running its pipeline, judging the result, and leaving out or blaming what is wrong."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.progress import report_progress
from passwright.frontend.interface import Frontend
from passwright.passes.context import Context
from passwright.passes.instrument import Instrument, Step
from passwright.passes.pipeline import Pipeline, Result, run_pipeline
from passwright.passes.rules import Rule
from passwright.planning.assign import Target
from passwright.verification.verdict import Culprit, MismatchError, Verification, refuse_unless_acceptable

if TYPE_CHECKING:
    from passwright.verification.blame import Finding
    from passwright.verification.rewrite_checks import RewriteChecks
    from passwright.verification.verifier import Verifier

_CULPRITS_SOUGHT = 2
"""When the run fails anyway, further culprits are not worth the wait."""


@dataclass
class Job:
    frontend: Frontend
    instruments: tuple[Instrument, ...]
    on_mismatch: str
    reproducer: StrPath | None
    strict: bool
    target: Target | None = None
    lowerings: Sequence[Rule] = ()
    skipped: set[str] = field(default_factory=set)
    verifier: Verifier | None = None
    _checks: RewriteChecks | None = None

    def run(
        self,
        pipeline: Pipeline,
        model: Any,
        *,
        copy: bool = True,
        under: Instrument | None = None,
        after: Pipeline | None = None,
    ) -> Result:
        """`under` an instrument, the user's own may veto but see nothing. `after` is the pipeline that ran before."""
        instruments = self.instruments if under is None else [_Vetoes(self.instruments), under]
        context = Context(self.frontend, instruments, self.target, self.lowerings)
        context.skipped, context.passes = self.skipped, list(after.leaf_passes()) if after else ()
        model = self.frontend.clone(model) if copy else model
        if self.verifier is not None and model is not self.verifier.harness.model:
            model = self.frontend.with_unequal_dimensions(model, self.verifier.baseline.unequal_dimensions)
        if self._checks is not None:
            context.site_check = self._checks.allows
        return run_pipeline(pipeline, model, context)

    def verified(self, pipeline: Pipeline, output: StrPath | None) -> tuple[Result, Verification, list[Culprit]]:
        """Run until a result is right, and write that one. Returns it with the steps that were left out."""
        from passwright.verification.blame import CulpritSearch
        from passwright.verification.rewrite_checks import RewriteChecks

        verifier, findings = self.verifier, list["Finding"]()
        assert verifier is not None
        original, self._checks = verifier.harness.model, RewriteChecks(self.frontend, verifier)
        search = CulpritSearch(verifier, lambda veto: self.run(pipeline, original, under=veto))
        result, first = self.run(pipeline, original), None
        drops_empty = bool(_refusing_empty(result)) and verifier.baseline.drop_empty_inputs()
        while True:
            verdict, found = self._deliver(result.model, output)
            if verdict.outcome != "different":
                break
            first = first or verdict
            if found:
                result = search.rerun()
            else:
                found, result, verdict = search.run(
                    result, verdict, None if self.on_mismatch == "skip" else _CULPRITS_SOUGHT
                )
                self._checks.forget([each.culprit for each in found])
            findings = _each_once([*findings, *found])
            at_fault = [each for each in findings if not each.excused]
            if not found or (at_fault and self.on_mismatch == "fail"):
                cause = "it is the written file that is wrong" if output else "that is not so when the passes run again"
                notes = (
                    self._write_reproducer(at_fault) if at_fault else [f"{cause}, or one of the passes may keep state"]
                )
                raise MismatchError(first, [each.culprit for each in at_fault], notes)
        self._checks = None
        result.notes.extend(self._write_reproducer(findings))
        if drops_empty and (refusing := _refusing_empty(result)):
            result.notes.append(
                f"the ops made by {' and '.join(refusing)} may refuse empty inputs, which the original takes"
            )
        return result, verdict, [each.culprit for each in findings]

    def _deliver(self, model: Any, output: StrPath | None) -> tuple[Verification, list[Finding]]:
        """Judge the whole model, then its rewrites by themselves. The file takes its name only if all is well."""
        verifier, checks, judged = self.verifier, self._checks, []
        assert verifier is not None and checks is not None

        def judge(*files: Path) -> None:
            verdict = verifier.judge(model, files)
            found = [] if verdict.outcome == "different" else checks.findings()
            if found:
                verdict = Verification("different", str(found[0].culprit))
            elif verdict:
                verdict = dataclasses.replace(verdict, untested=(*verdict.untested, *checks.untested))
            judged.append((verdict, found))
            refuse_unless_acceptable(verdict, strict=self.strict)

        with contextlib.suppress(MismatchError):
            if output is None:
                judge()
            else:
                report_progress(f"writing {output}")
                self.frontend.save(model, output, judge)
        return judged[0]

    def _write_reproducer(self, findings: Sequence[Finding]) -> list[str]:
        from passwright.verification.reproducer import write_reproducer

        def rehearsed(pipeline: Pipeline, model: Any) -> Any:
            return dataclasses.replace(self, _checks=None).run(pipeline, model, under=Instrument()).model

        try:
            if self.reproducer is not None and findings:
                write_reproducer(self.reproducer, findings[0], rehearsed, self.frontend.save)
        except InputError as error:  # the culprit matters more than the folder
            return [f"no reproducer was written: {error}"]
        return []


def _each_once(findings: Sequence[Finding]) -> list[Finding]:
    """A rule may be found wrong at one node in several forms, as other rules change what is around it."""
    first: dict[object, Finding] = {}
    for each in findings:
        first.setdefault((id(each.owner), each.culprit.node, each.excused), each)
    return list(first.values())


def _refusing_empty(result: Result) -> list[str]:
    return list(dict.fromkeys(step.name for step in result.trace if getattr(step.owner, "needs_elements", False)))


class _Vetoes(Instrument):
    def __init__(self, instruments: Sequence[Instrument]) -> None:
        self._instruments = instruments

    def allow(self, step: Step) -> bool:
        return all(instrument.allow(step) for instrument in self._instruments)
