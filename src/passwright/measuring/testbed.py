"""Where an inexact ONNX model is measured: on its devices' runtimes, or on the reference where they are only tables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.isolated import Loaded, in_child
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.base.child_process import Failure
from passwright.base.errors import PasswrightError, first_line
from passwright.base.progress import report_progress, with_progress
from passwright.base.wording import counted
from passwright.measuring.accuracy import Accuracy, BudgetError, Source
from passwright.measuring.default_session import DefaultSession
from passwright.measuring.evidence import CaseError, Evidence
from passwright.measuring.inputs.case import Case
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.judge import Judge
from passwright.measuring.measurement import Loader, Measurement, Trial, steps_along
from passwright.measuring.metrics import scores_of
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.io.child_session import CUSTOM_OP_LIBRARIES
from passwright.onnx.precision.integers.folding import with_weights_in_floats
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.verification.diagnosis import ErrorSource
from passwright.verification.executable import Chain, Executable, Values
from passwright.verification.harness import Harness, Members
from passwright.verification.tolerance import is_float
from passwright.verification.verdict import Shortfall, ShortfallError

_SCORED = 16
"""Scores are shown and not judged, so a few samples will do."""
_REFERENCE = "the reference"


class Testbed:
    """Measures models against one original. Runtimes run in a child process."""

    def __init__(self, devices: Sequence[Device], original: Harness, cases: Cases, judge: Judge) -> None:
        self.devices, self.cases, self.judge, self.budget = devices, cases, judge, judge.budget
        self.original = cast(OnnxHarness, original)
        self.toolchain = devices[0].toolchain if len(devices) == 1 else None
        """The compiler of its one device, if that is given whole models."""
        self._runtimes = {each.name: each.runtime for each in devices if self._shows_error(each)}
        self.name = " and ".join(self._runtimes) or _REFERENCE
        self.source: Source = "stand-in"
        if self._runtimes:
            is_emulated = any(each.toolchain and each.toolchain.runs_on == "emulator" for each in devices)
            self.source = "emulator" if is_emulated else "device"

    def _shows_error(self, device: Device) -> bool:
        """Whether running on the device tells more than the stand-in does."""
        rounds = self.judge.is_fixed_point or not device.chip.skips_roundings
        return device.can_run and (rounds or device.toolchain is not None)

    @property
    def is_real(self) -> bool:
        """Whether a runtime or a compiler has a say, and not just the stand-in."""
        return bool(self._runtimes) or self.toolchain is not None

    @functools.cached_property
    def quick(self) -> Testbed:
        """Where many runs are affordable."""
        return self

    def with_scores(self, accuracy: Accuracy, model: ir.Model, file: Path | None = None) -> Accuracy:
        """Score each float output but the state: along the runs, or else on the held-out samples if there are any."""
        if math.isinf(accuracy.error):
            return accuracy
        numbers = (self.cases.held_out or range(self.cases.sample_count))[:_SCORED]
        with self.quick.load(model, file) as (run, _):
            samples = ((case, run(case.feed)) for case in map(self.cases.__getitem__, numbers))
            pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
            for case, got in steps_along(self.cases, run) if self.cases.runs else samples:
                for name, want in case.expected.items():
                    if isinstance(want, np.ndarray) and is_float(want.dtype):
                        pairs.setdefault(name, []).append((want, got[name]))
        cases = counted(len(numbers), "held-out sample" if self.cases.held_out else "sample")
        if self.cases.runs:
            cases = counted(sum(len(run.steps) for run in self.cases.runs), "step")
        scores = {name: scores_of(each) for name, each in pairs.items()}
        return dataclasses.replace(accuracy, scores=scores, scored_on=f"{cases} on the {self.quick.source}")

    def measure(self, model: Any, file: Path | None = None) -> Measurement:
        """Find the worst error of a model over the cases. With a `file`, that is what is loaded."""
        report_progress(doing := f"measuring the error on {self.name}")
        measurements = []
        try:
            for load in self._loaders:
                evidence = self.evidence()
                with Trial(self.original, self.judge, model, load, self.source, file) as trial:
                    evidence.extend(map(trial.error, with_progress(doing, self.cases, len(self.cases))))
                    evidence.extend(trial.errors_along(self.cases))
                errors, counts = evidence.errors, {self.source: trial.count}
                measurements.append(Measurement(errors, trial.artifact, counts, evidence.bound(), None, errors[0].case))
        except Failure as failure:
            return Measurement(failure=failure.detail)
        worst = max(measurements, key=lambda each: each.error)
        return worst._replace(bound=max((each.bound for each in measurements), key=lambda bound: bound.error))

    def trial(self, model: Any) -> Trial:
        return Trial(self.original, self.judge, model, self.load, self.source)

    def evidence(self) -> Evidence:
        return Evidence(self.budget, self.cases, is_fixed_point=self.judge.is_fixed_point)

    @property
    def _loaders(self) -> list[Loader]:
        """On this CPU, a quantised model must hold both with onnxruntime's optimisations and without them."""
        is_on_cpu = self._is_on_fallback or not self.is_real
        return (
            [self._load_on_reference, self._load_by_default] if is_on_cpu and self.judge.is_fixed_point else [self.load]
        )

    def confirm(self, model: Any, file: Path | None, measured: Measurement) -> Measurement:
        """Run the final form of a model that was measured, or the file that it was written to, on one case again."""
        case = measured.confirmed
        assert case is not None
        report_progress(f"checking the result on {self.name}")
        error = 0.0
        try:
            for load in self._loaders:
                with load(model, file) as (executable, _):
                    error = max(error, self.judge.error(case, executable(case.feed)))
        except Failure as failure:
            return Measurement(failure=failure.detail)
        if self.budget.is_pooled:  # one case says little by itself
            return measured
        return Measurement([CaseError(error, case, self.source)])

    def error_unrounded(self, model: Any, case: Case) -> float:
        """The error of a model on the reference, which is that of its repairs and approximations alone."""
        with Trial(self.original, self.judge, model, self._load_on_reference, "stand-in") as trial:
            return trial.error(case).error

    def accuracy(self, measured: Measurement, kept: Sequence[str] = ()) -> Accuracy:
        """Describe a measurement to the user. `kept` are the nodes that stay in float32."""
        if not measured.errors:
            text = f"{self.name} fails on each form of the model that was tried: {measured.failure}"
            next_step = "--exclude keeps nodes on the CPU, and --keep-output cuts the model down to find the ones"
            raise ShortfallError(Shortfall("not_compiled", text, next_step))
        (error, case, source), *edges = measured.errors
        accuracy = Accuracy(
            error,
            self.budget.limit,
            _REFERENCE if source == "stand-in" else self.name,
            self.cases.origin in ("made up", "generated"),
            tuple(kept),
            self.cases.promised_ranges,
            case.description,
            metric=self.budget.unit,
            source=source,
            cases_run=measured.cases_run,
            cost=measured.artifact.cost if measured.artifact else None,
            next_error=max(error, measured.bound.error),
            samples_needed=measured.bound.samples_needed,
            choice_count=measured.bound.choices,
            variations=() if self.budget.is_pooled else tuple(self.cases.variations),
            holds_whole_ranges=self.cases.holds_whole_ranges and not self.budget.is_pooled,
        )
        for error, edge, _ in edges:
            edge_error, limit = error * edge.slack, self.budget.limit * edge.slack
            accuracy = dataclasses.replace(
                accuracy, edge_error=edge_error, max_edge_error=limit, worst_edge=edge.description
            )
        return accuracy

    def accepted(
        self, measured: Measurement, causes: Sequence[ErrorSource] = (), remedies: Sequence[str] = ()
    ) -> Accuracy:
        """The accuracy of a model within the budget. For any other, raise an error that names the `causes`."""
        if (miss := self.miss(measured, accuracy := self.accuracy(measured), causes, remedies)) is not None:
            raise miss
        return accuracy

    def miss(
        self, measured: Measurement, accuracy: Accuracy, causes: Sequence[ErrorSource], remedies: Sequence[str]
    ) -> BudgetError | None:
        """The error for a model that is over the budget. What the measurement suggests goes before `remedies`."""
        if accuracy.is_within_budget:
            return None
        if next(each for each in measured.errors if each.error > self.budget.limit).case.kind == "edge":
            remedies = ["if the inputs never get there, state a narrower --range", *remedies]
        scores = accuracy.scores.values()
        if self.budget.function is None and scores and all(each.top1 == 1 and each.choices > 2 for each in scores):
            agreeing = f"all {sum(each.choices for each in scores):,} top choices agree"
            remedies = [f"{agreeing}, so if only those matter, judge them with --metric top1=0.95", *remedies]
        return BudgetError(accuracy, causes, remedies)

    @contextlib.contextmanager
    def _load_on_reference(self, model: Any, file: Path | None = None) -> Iterator[Loaded]:
        if self.judge.is_fixed_point and file is None and isinstance(model, ir.Model):
            model = with_weights_in_floats(model)
        with _as_failure(), self.original.rewritten(model, [file] if file else []).load() as executable:
            yield Loaded(executable)

    @contextlib.contextmanager
    def _load_by_default(self, model: ir.Model, file: Path | None = None) -> Iterator[Loaded]:
        is_binary = file is not None and file.suffix.lower() != ".onnxtxt"
        session = DefaultSession(self.original.model.meta.get(CUSTOM_OP_LIBRARIES, ()))
        with _as_failure(), in_child(session, model, file if is_binary else None) as loaded:
            yield loaded

    @contextlib.contextmanager
    def load(self, model: ir.Model, file: Path | None = None) -> Iterator[Loaded]:
        """Load a model, or its `file`, for a block. A runtime that refuses, crashes or hangs raises a `Failure`."""
        with contextlib.ExitStack() as stack, _as_failure():
            if self.toolchain is not None:
                loaded = stack.enter_context(in_child(self.devices[0].runtime, model, file, is_whole=True))
                if self.toolchain.runs_on is None and loaded.artifact is not None:
                    stand_in = self._load_on_reference(rounded(self.devices[0], model, loaded.artifact.refusals))
                    loaded = loaded._replace(executable=stack.enter_context(stand_in).executable)
                yield loaded
            elif self._is_on_fallback:
                yield stack.enter_context(self._load_on_reference(model, file))
            elif self._runtimes:
                yield Loaded(self._partitioned(model, stack))
            else:
                yield stack.enter_context(self._load_on_reference(model, file))

    def load_on_cpu(self, model: ir.Model, *, optimises: bool) -> AbstractContextManager[Loaded]:
        """Load any model in one piece, in onnxruntime."""
        return self._load_by_default(model) if optimises else self._load_on_reference(model)

    @property
    def _is_on_fallback(self) -> bool:
        """Whether its one device is onnxruntime's CPU, which would also run all that a plan left over."""
        runtimes = list(self._runtimes.values())
        return len(self.devices) == len(runtimes) == 1 and isinstance(runtimes[0], OnnxRuntime) and not self.toolchain

    def _partitioned(self, model: ir.Model, stack: contextlib.ExitStack) -> Executable:
        overridden = [spec.name for spec in self.original.inputs if spec.default and spec.name in self.cases[0].feed]
        harness = self.original.rewritten(model).in_groups(overridden)
        segments = make_plan(harness.view, Target(self.devices)).placement.segments
        parts = [_Segment(harness, members, self._runtimes.get(backend or ""), stack) for backend, members in segments]
        return _WholeModel([part for part in parts if part.has_outputs], harness)


def rounded(device: Device, model: ir.Model, refused: Collection[str]) -> ir.Model:
    """The model for the stand-in: each node that the device takes is in the format that the device rounds it to."""
    if (rounding := device.rounds_to) is None or not rounding.suits(model):
        return model
    taken = [str(node.name) for node in model.graph if node.outputs[0].name not in refused]
    rounding.conversion(frozenset(taken)).run(copy := copy_model(model))
    return copy


class _Segment(Executable):
    """One segment of a plan. It loads on its first call, when the ranks of its inputs are known."""

    def __init__(
        self, harness: OnnxHarness, members: Members, runtime: Backend | None, stack: contextlib.ExitStack
    ) -> None:
        self._harness, self._members, self._runtime, self._stack = harness, members, runtime, stack
        self.inputs, outputs = harness.edges(members)
        self.has_outputs = bool(outputs)
        self._loaded: Executable | None = None

    def __call__(self, feed: Values) -> Values:
        if self._loaded is None:
            piece = self._harness.piece(self._members, feed)
            if self._runtime is None:
                self._loaded = self._stack.enter_context(self._harness.rewritten(piece).load())
            else:
                self._loaded = self._stack.enter_context(in_child(self._runtime, piece)).executable
        return self._loaded(feed)


class _WholeModel(Chain):
    def __init__(self, parts: Sequence[Executable], harness: OnnxHarness) -> None:
        super().__init__(parts, harness.result_names())
        self._harness = harness

    def __call__(self, feed: Values) -> Values:
        defaults = {spec.name: spec.default() for spec in self._harness.original.inputs if spec.default}
        return self._harness.results(super().__call__(self._harness.arguments(defaults | feed)))


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except (Failure, PasswrightError):
        raise
    except Exception as error:
        raise Failure("refused", first_line(error)) from error
