"""Where an inexact ONNX model is measured: on its devices' runtimes, or on the reference where they are only tables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.isolated import Loaded, in_child
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.base.child_process import Failure
from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.base.progress import report_progress, with_progress
from passwright.measuring.accuracy import Accuracy, BudgetError, Source
from passwright.measuring.inputs.cases import Case, Cases
from passwright.measuring.judge import Judge
from passwright.measuring.measurement import CaseError, Measurement, Trial, steps_along, worst_by_slack
from passwright.measuring.metrics import Scores, scores_of
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.precision.integers.folding import with_weights_in_floats
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.verification.diagnosis import ErrorSource
from passwright.verification.executable import Chain, Executable, Values
from passwright.verification.harness import Harness, Members
from passwright.verification.tolerance import is_float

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

    def scores(self, model: ir.Model) -> dict[str, Scores]:
        """For each float output but the state: along the runs, or else on the held-out samples if there are any."""
        numbers = (self.cases.held_out or range(self.cases.sample_count))[:_SCORED]
        with self.quick.load(model) as (run, _):
            samples = ((case, run(case.feed)) for case in map(self.cases.__getitem__, numbers))
            pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
            for case, got in steps_along(self.cases, run) if self.cases.runs else samples:
                for name, want in case.expected.items():
                    if isinstance(want, np.ndarray) and is_float(want.dtype):
                        pairs.setdefault(name, []).append((want, got[name]))
        return {name: scores_of(each) for name, each in pairs.items()}

    def measure(self, model: Any) -> Measurement:
        """Find the worst error of a model over the cases."""
        report_progress(doing := f"measuring the error on {self.name}")
        try:
            with self.trial(model) as trial:
                cases = with_progress(doing, self.cases, len(self.cases))
                found = itertools.chain(map(trial.error, cases), trial.errors_along(self.cases))
                errors = worst_by_slack(found, self.budget)
                return Measurement(errors, trial.artifact, {self.source: trial.count}, confirmed=errors[0].case)
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def trial(self, model: Any) -> Trial:
        return Trial(self.original, self.judge, model, self.load, self.source)

    def confirm(self, model: Any, file: Path | None, measured: Measurement) -> Measurement:
        """Run the final form of a model that was measured, or the file that it was written to, on one case again."""
        assert measured.confirmed is not None
        report_progress(f"checking the result on {self.name}")
        try:
            with self.load(model, file) as (executable, _):
                error = self.judge.error(measured.confirmed, executable(measured.confirmed.feed))
        except Failure as failure:
            return Measurement(failure=failure.detail)
        if self.budget.is_pooled:  # one case says little by itself
            return measured
        return Measurement([CaseError(error, measured.confirmed, self.source)])

    def error_unrounded(self, model: Any, case: Case) -> float:
        """The error of a model on the reference, which is that of its repairs and approximations alone."""
        with Trial(self.original, self.judge, model, self._load_on_reference, "stand-in") as trial:
            return trial.error(case).error

    def accuracy(self, measured: Measurement, kept: Sequence[str] = ()) -> Accuracy:
        """Describe a measurement to the user. `kept` are the nodes that stay in float32."""
        if not measured.errors:
            raise InputError(f"{self.name} can't run the model: {measured.failure}")
        (error, case, source), *edges = measured.errors
        accuracy = Accuracy(
            error,
            self.budget.limit,
            _REFERENCE if source == "stand-in" else self.name,
            self.cases.origin in ("made up", "generated"),
            tuple(kept),
            self.cases.ranges,
            case.description,
            metric=self.budget.unit,
            source=source,
            cases_run=measured.cases_run,
            cost=measured.artifact.cost if measured.artifact else None,
        )
        for error, edge, _ in edges:
            edge_error, limit = error * edge.slack, self.budget.limit * edge.slack
            accuracy = dataclasses.replace(
                accuracy, edge_error=edge_error, max_edge_error=limit, worst_edge=edge.description
            )
        return accuracy

    def accepted(
        self,
        measured: Measurement,
        kept: Sequence[str] = (),
        causes: Sequence[ErrorSource] = (),
        remedies: Sequence[str] = (),
    ) -> Accuracy:
        """The accuracy of a model within the budget. For any other, raise an error that names the `causes`."""
        if (accuracy := self.accuracy(measured, kept)).is_within_budget:
            return accuracy
        if next(each for each in measured.errors if each.error > self.budget.limit).case.kind == "edge":
            remedies = ["if the inputs never get there, state a narrower --range", *remedies]
        raise BudgetError(accuracy, causes, remedies)

    @contextlib.contextmanager
    def _load_on_reference(self, model: Any, file: Path | None = None) -> Iterator[Loaded]:
        if self.judge.is_fixed_point and file is None and isinstance(model, ir.Model):
            model = with_weights_in_floats(model)
        with _as_failure(), self.original.rewritten(model, [file] if file else []).load() as executable:
            yield Loaded(executable)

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
                yield stack.enter_context(in_child(self.devices[0].runtime, model, file))
            elif self._runtimes:
                yield Loaded(self._partitioned(model, stack))
            else:
                yield stack.enter_context(self._load_on_reference(model, file))

    def load_on_cpu(self, model: ir.Model) -> contextlib.AbstractContextManager[Loaded]:
        """Load any model in one piece: on the device if that is onnxruntime's CPU, and else on the reference."""
        return self.load(model) if self._is_on_fallback else self._load_on_reference(model)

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
