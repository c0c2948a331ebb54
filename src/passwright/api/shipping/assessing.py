"""Holding a built model to a budget: on its backend here, or by the results that came back from a device."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.api.build import Build
from passwright.api.options import VerifyOptions
from passwright.api.outcome import Outcome
from passwright.api.shipping import packing
from passwright.api.shipping.built import Built, as_built, open_built, testbed_for_built
from passwright.api.shipping.scoring import scored_on_task
from passwright.base.errors import InputError
from passwright.base.progress import in_phase
from passwright.measuring.accuracy import Accuracy
from passwright.verification.inputs.feeds import read_feeds
from passwright.verification.verdict import Verification

if TYPE_CHECKING:
    from passwright.measuring.measurement import Measurement
    from passwright.measuring.testbed import Testbed

_ACCEPTING = "a larger --max-error accepts the error; or build the model again, with such inputs among its samples"


@dataclass(frozen=True)
class Assessment(Verification):
    """What `verify` gives back for a model that is held to a budget. It is true if the model is within that."""

    verdict: Outcome = field(kw_only=True)
    """The same as `compile` gives, with the `accuracy` and the `plan`."""

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        accuracy = self.verdict.accuracy
        document = {key: value for key, value in super().as_json().items() if key != "verdict"}
        said = {"verdict": self.verdict.as_json(), "notes": list(self.verdict.notes)}
        return document | said | ({"accuracy": accuracy.as_json()} if accuracy else {})


@in_phase("verifying")
def assess(options: VerifyOptions, built: Built) -> Assessment:
    """Measure the model as `compile` did before it wrote it."""
    options = as_built(options, built)
    build, testbed = testbed_for_built(options, built)
    if change := testbed.original.rewritten(built.model).interface_change():
        return _refused(build, change)
    measured = testbed.measure(built.unfused, built.code_file)
    if measured.errors and measured.error <= testbed.budget.limit and not built.is_precompiled:
        confirmed = testbed.confirm(built.model, built.file, measured)
        measured = confirmed if confirmed.error > testbed.budget.limit else measured
    if measured.failure is not None:
        return _refused(build, f"the model fails on {testbed.name}: {measured.failure}")
    accuracy = testbed.with_scores(testbed.accuracy(measured), built.unfused, built.code_file)
    if built.description is not None and built.description.backends == options.backend:
        accuracy = dataclasses.replace(accuracy, cost=built.description.cost)
    task, notes = scored_on_task(
        options, build, built, testbed if "stand-in" not in measured.cases_run else testbed.quick
    )
    if measured.refusals is not None:
        build = dataclasses.replace(build, plan=built.plan_on(testbed.devices[0], measured.refusals))
    build = build.noting(*testbed.cases.notes, *notes)
    return _concluded(build, testbed, measured, dataclasses.replace(accuracy, task=task))


@in_phase("verifying")
def assess_results(options: VerifyOptions, folder: Path) -> Assessment:
    """Judge the results that a packed folder has brought back. Nothing runs here but the original."""
    from passwright.measuring.evidence import CaseError
    from passwright.measuring.inputs.case import feed_digest
    from passwright.measuring.measurement import Measurement

    if options.inputs is not None or options.labels is not None or options.score is not None:
        raise InputError("a packed folder is judged on its own inputs, so it takes no others, and no labels")
    built = open_built(folder / packing.MODEL)
    options = as_built(dataclasses.replace(options, backend="onnxruntime"), built)
    steps = read_feeds(folder, built.harness)
    results = dict(zip(map(feed_digest, steps.for_model(built.harness)), packing.results_in(folder, built)))
    build, testbed = testbed_for_built(options, built, steps)
    testbed.cases.are_unseen = True
    evidence, (source, where) = testbed.evidence(), packing.where_it_ran(folder)
    judged = [(case, results[key]) for case in testbed.cases if (key := feed_digest(case.feed)) in results]
    judged = [(case, got) for case, got in judged if case.kind == "sample"]
    evidence.extend(CaseError(testbed.judge.error(case, got), case, source) for case, got in judged)
    measured = Measurement(evidence.errors, None, {source: len(judged)}, evidence.bound())
    accuracy = dataclasses.replace(testbed.accuracy(measured), measured_on=where, variations=(), ranges={})
    return _concluded(dataclasses.replace(build, target=build.target.with_backends([])), testbed, measured, accuracy)


def _concluded(build: Build, testbed: Testbed, measured: Measurement, accuracy: Accuracy) -> Assessment:
    outcome = dataclasses.replace(build.outcome(), accuracy=accuracy)
    if (miss := testbed.miss(measured, accuracy, (), [_ACCEPTING])) is not None:
        outcome = dataclasses.replace(outcome, is_accepted=False, remedies=miss.remedies)
    elif outcome.plan is not None and not outcome.plan.partitions:
        outcome = dataclasses.replace(outcome, is_accepted=False)
    return Assessment("within_budget" if outcome.is_accepted else "different", outcome.verdict, verdict=outcome)


def _refused(build: Build, reason: str) -> Assessment:
    outcome = dataclasses.replace(build.outcome(), is_accepted=False, verification=Verification("different", reason))
    return Assessment("different", reason, verdict=outcome)
