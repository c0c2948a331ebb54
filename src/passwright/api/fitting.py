"""The stages of `optimize` that measure on a backend: its partitions, its native ops, and the inexact changes.

Those come last, so that all before them is verified, and their error stands alone.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from passwright.api.job import Job
from passwright.backends.base import Backend
from passwright.base.errors import InputError
from passwright.base.wording import counted
from passwright.passes.base import Pass
from passwright.passes.instrument import Instrument, Step
from passwright.passes.pipeline import Pipeline, Result, with_passes
from passwright.passes.rules import Rule
from passwright.planning.assign import Target
from passwright.planning.support import Support

if TYPE_CHECKING:
    from passwright.fitting.variants import Workshop
    from passwright.onnx.frontend.harness import OnnxHarness
    from passwright.verification.budget import Accuracy
    from passwright.verification.verifier import Verifier

_PRECISIONS = ("auto", "float16", "float32")


def checked_precision(precision: str | None, max_error: float | None, ir: str, *, has_backend: bool) -> str:
    if precision is not None and precision not in _PRECISIONS:
        raise InputError(f"the precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    if precision == "float16" and ir != "onnx":
        raise InputError("a precision of float16 is for ONNX models only")
    chosen = precision or ("float32" if max_error is None else "auto")
    return "float32" if ir != "onnx" or (chosen == "auto" and not has_backend) else chosen


def once_narrowed(backends: Sequence[Support]) -> list[Support]:
    """What exact lowerings aim at, when dtypes will be narrowed after them."""
    from passwright.onnx.precision.signatures import OnceNarrowed

    return [OnceNarrowed(backend) for backend in backends]


def never_worse(job: Job, pipeline: Pipeline, backends: Sequence[Support], model: Any) -> tuple[Pipeline, list[str]]:
    """For a backend with a partitioner of its own: as much of the pipeline as makes that cut no more than it did."""
    if len(backends) != 1 or (before := backends[0].count_partitions(model)) is None:
        return pipeline, []
    name, unlowered = backends[0].name, with_passes(pipeline, [p for p in pipeline.passes if p.name != "lower"])
    if math.isinf(before):
        return pipeline, [f"{name} fails on the original, so its partitions were not counted"]
    for candidate, left_out in ((pipeline, ""), (unlowered, ", with no lowerings, which would make it worse")):
        after = backends[0].count_partitions(job.run(candidate, model, under=Instrument()).model)
        if after is not None and after <= before:
            return candidate, [f"{name} makes {counted(int(after), 'partition')}, where it made {before}{left_out}"]
    return with_passes(pipeline, []), [
        f"no pass was run, as {name} would then fail, or make more than {before} partitions"
    ]


def native_backend(backends: Sequence[Support], ir: str) -> Backend:
    if ir != "onnx" or len(backends) != 1 or not isinstance(backends[0], Backend):
        raise InputError("native ops need an ONNX model and one backend that runs it, such as onnxruntime")
    return backends[0]


def with_native_ops(job: Job, pipeline: Pipeline, backend: Backend, verifier: Verifier) -> tuple[Pipeline, list[str]]:
    """The pipeline followed by those of the backend's fusions that make its result faster, and a note on each."""
    from passwright.fitting.native_ops import NativeOps, faster_fusions

    if not backend.native_fusions():
        return pipeline, [f"{backend.name} offers no fusions into ops of its own"]
    if not verifier.feeds:
        return pipeline, [f"no native op was tried, as none can be timed: {verifier.baseline.doubt}"]
    plain = job.run(pipeline, verifier.harness.model, under=Instrument()).model

    def fused(rules: Sequence[Rule]) -> Result:
        return job.run(Pipeline([NativeOps(rules)]), plain, under=Instrument(), after=pipeline)

    rules, notes = faster_fusions(plain, backend, verifier.feeds[0], fused)
    return with_passes(pipeline, [*pipeline.passes, NativeOps(rules)]), notes


@dataclass(frozen=True)
class Fitted:
    model: Any
    trace: list[Step]
    notes: list[str]
    accuracy: Accuracy | None = None
    largest_error: float | None = None


@dataclass(frozen=True)
class Fitting:
    job: Job
    backends: Sequence[Support]
    after: Pipeline
    """The exact passes. Their rules run again on what a lowering makes."""
    approximate: bool
    max_error: float
    has_inputs: bool

    def approximated(self, model: Any, lowering: Pipeline) -> Fitted | None:
        """Make the approximations alone, for either IR. None if there were none to make."""
        from passwright.verification.budget import Accuracy, over_budget

        rough = self.job.run(lowering, model, copy=False, after=self.after)
        if not rough.changed:
            return None
        if (measured := self.job.verifier.measure(rough.model) if self.job.verifier else None) is None:
            return Fitted(rough.model, rough.trace, ["approximations were made, and their error was not measured"])
        accuracy = Accuracy(measured.relative, self.max_error, "the reference", not self.has_inputs)
        if accuracy.error > self.max_error:
            raise over_budget(
                accuracy,
                [
                    f"'{step.node}' ({step.name})"
                    for step in rough.trace
                    if step.node and getattr(step.owner, "is_lowering", False)
                ],
            )
        note = f"approximations were made, and their error in the outputs is up to {measured.largest:.3g}"
        return Fitted(rough.model, rough.trace, [note], accuracy, measured.largest)

    def needs_narrowing(self, model: Any) -> bool:
        """Whether a backend computes in float16, or takes some node only in a narrower dtype."""
        from passwright.backends.targets import runtime_of
        from passwright.onnx.analysis.view import OnnxView
        from passwright.onnx.precision.choosing import wanted_narrowings

        is_half = any(runtime_of(backend).precision == "float16" for backend in self.backends)
        return is_half or bool(wanted_narrowings(OnnxView(model), self.backends, all_floats=False))

    def narrowed(self, model: Any, verifier: Verifier, *, all_floats: bool) -> Fitted:
        """Fit an ONNX model to narrower dtypes, with approximations where they are allowed."""
        from passwright.fitting.search import Search
        from passwright.verification.budget import Accuracy, over_budget

        if not all_floats and not verifier.baseline.ordinary:
            return Fitted(
                model, [], [f"no dtype was narrowed, as the error can't be measured: {verifier.baseline.doubt}"]
            )
        workshop = self.workshop(model, verifier, all_floats=all_floats)
        search = Search(workshop, self.max_error, self.job.lowerings)
        best = search.best()
        accuracy = Accuracy(
            best.error, self.max_error, workshop.device.name, not self.has_inputs, tuple(best.kept), best.refusals
        )
        if best.error > search.allowed:
            raise over_budget(accuracy, search.causes)
        notes = best.notes + [
            f"each {op_type} is written in another form, which errs less on {workshop.device.name}"
            for op_type in best.choices.avoided
        ]
        if best.error > self.max_error:
            notes.append(
                f"the error is above the budget, but {workshop.device.name} errs as much on the quantised original"
            )
        if workshop.is_half and not self.has_inputs:
            notes.append(
                "ranges come from generated inputs, and real ones may overflow float16; pass some with --inputs"
            )
        measured = self.job.verifier.measure(best.model) if self.job.verifier else None
        return Fitted(best.model, best.trace, notes, accuracy, measured.largest if measured else None)

    def workshop(self, model: Any, verifier: Verifier, *, all_floats: bool) -> Workshop:
        from passwright.fitting.device import Device
        from passwright.fitting.variants import Workshop

        baseline, harness = verifier.baseline, cast("OnnxHarness", verifier.harness)
        if not baseline.ordinary:
            raise InputError(f"the error of narrower dtypes can't be measured: {baseline.doubt}")
        feeds, expected = baseline.feeds[: baseline.ordinary], baseline.expected[: baseline.ordinary]
        return Workshop(
            model, harness, Device(self.backends, harness), feeds, expected, self._run, all_floats, self.approximate
        )

    def _run(self, passes: Sequence[Pass], model: Any, backends: Sequence[Support], skipped: Collection[str]) -> Result:
        job = dataclasses.replace(
            self.job, target=Target(backends) if backends else None, skipped={*self.job.skipped, *skipped}
        )
        return job.run(Pipeline(passes), model, copy=False, after=self.after)
