"""Where an inexact ONNX model is measured: on its devices' runtimes, or on the reference where they are only tables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.isolated import Loaded, in_child
from passwright.base.child_process import Failure
from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.base.progress import report_progress, with_progress
from passwright.measuring.budget import Accuracy, Budget
from passwright.measuring.inputs.cases import Case, Cases
from passwright.measuring.measurement import CaseError, Judge, Measurement, steps_along, worst_by_slack
from passwright.measuring.metrics import Scores, scores_of
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.precision.integers.folding import with_weights_in_floats
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.verification.diagnosis import ErrorSource
from passwright.verification.executable import Chain, Executable, Values
from passwright.verification.harness import Harness, Members
from passwright.verification.tolerance import is_float

_SCORED = 16


class Testbed:
    """Measures models against one original. Runtimes run in a child process."""

    is_emulated = False

    def __init__(self, devices: Sequence[Device], original: Harness, cases: Cases, budget: Budget) -> None:
        self.devices, self.cases, self.budget = devices, cases, budget
        self.original = cast(OnnxHarness, original)
        self._runtimes = {
            each.name: each.runtime
            for each in devices
            if each.has_runtime and (budget.is_fixed_point or not each.runtime.skips_roundings)
        }
        self.is_real = bool(self._runtimes)
        """Whether some device has a runtime. If not, the reference stands in."""
        self.name = " and ".join(self._runtimes) or "the reference"
        self.places_nodes = self.is_real and len(devices) == 1 and devices[0].runtime.places_nodes
        """Whether its one runtime is given whole models."""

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
        """The worst error of a model over the cases."""
        report_progress(doing := f"measuring the error on {self.name}")
        try:
            with Judge(self.original, self.budget, model, self.load) as judge:
                cases = with_progress(doing, self.cases, len(self.cases))
                found = itertools.chain(map(judge.error, cases), judge.errors_along(self.cases))
                errors = worst_by_slack(found, self.budget.metric)
                return Measurement(errors, judge.refusals, confirmed=errors[0].case)
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def confirm(self, model: Any, file: Path | None, measured: Measurement) -> Measurement:
        """Run the final form of a model that was measured, or the file that it was written to, on one case again."""
        assert measured.confirmed is not None
        report_progress(f"checking the result on {self.name}")
        try:
            with self.load(model, file) as (executable, _):
                error = self.budget.error(measured.confirmed, executable(measured.confirmed.feed))
        except Failure as failure:
            return Measurement(failure=failure.detail)
        if self.budget.metric.is_pooled:  # one case says little by itself
            return self.quick.measure(model)
        return Measurement([CaseError(error, measured.confirmed)])

    def error_unrounded(self, model: Any, case: Case) -> float:
        """The error of a model on the reference, which is that of its repairs and approximations alone."""
        with Judge(self.original, self.budget, model, self._load_on_reference) as judge:
            return judge.error(case).error

    def accepted(
        self,
        measured: Measurement,
        kept: Sequence[str] = (),
        causes: Sequence[ErrorSource] = (),
        remedies: Sequence[str] = (),
    ) -> Accuracy:
        """The accuracy of a model within the budget. For any other, raise an error that names the `causes`."""
        if not measured.errors:
            raise InputError(f"{self.name} can't run the model: {measured.failure}")
        (error, case), max_error = measured.errors[0], self.budget.max_error
        accuracy = Accuracy(
            error,
            max_error,
            self.name,
            not self.cases.are_given,
            tuple(kept),
            self.cases.ranges,
            case.description,
            metric=self.budget.metric.name,
        )
        for error, edge in measured.errors[1:]:
            accuracy = dataclasses.replace(
                accuracy,
                edge_error=error * edge.slack,
                max_edge_error=max_error * edge.slack,
                worst_edge=edge.description,
            )
        self.budget.enforce(accuracy, causes, remedies)
        return accuracy

    @contextlib.contextmanager
    def _load_on_reference(self, model: Any, file: Path | None = None) -> Iterator[Loaded]:
        if self.budget.is_fixed_point and file is None and isinstance(model, ir.Model):
            model = with_weights_in_floats(model)
        with _as_failure(), self.original.rewritten(model, [file] if file else []).load() as executable:
            yield Loaded(executable)

    @contextlib.contextmanager
    def load(self, model: ir.Model, file: Path | None = None) -> Iterator[Loaded]:
        """Load a model, or its `file`, for a block. A runtime that refuses, crashes or hangs raises a `Failure`."""
        with contextlib.ExitStack() as stack, _as_failure():
            if self.places_nodes:
                yield stack.enter_context(in_child(self.devices[0].runtime, model, file, is_whole=True))
            elif self.is_real:
                yield Loaded(self._partitioned(model, stack))
            else:
                yield stack.enter_context(self._load_on_reference(model, file))

    @contextlib.contextmanager
    def load_whole(self, model: ir.Model) -> Iterator[Executable]:
        """Load any model in one piece: on the runtime if that is on this CPU, and else on the reference."""
        if self.places_nodes and self.devices[0].runtime.on_host:
            with self.load(model) as loaded:
                yield loaded.executable
        else:
            with self._load_on_reference(model) as loaded:
                yield loaded.executable

    def _partitioned(self, model: ir.Model, stack: contextlib.ExitStack) -> Executable:
        overridden = [spec.name for spec in self.original.inputs if spec.default and spec.name in self.cases[0].feed]
        harness = self.original.rewritten(model).in_groups(overridden)
        segments = make_plan(harness.view, Target(self.devices)).placement.segments
        parts = [_Segment(harness, members, self._runtimes.get(backend or ""), stack) for backend, members in segments]
        return _WholeModel([part for part in parts if part.has_outputs], harness)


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
