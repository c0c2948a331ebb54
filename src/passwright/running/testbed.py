"""Where an inexact ONNX model is measured: on its devices' runtimes, or on the reference where they are only tables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from passwright.accuracy.budget import Accuracy, Budget
from passwright.accuracy.cases import Case, Cases
from passwright.accuracy.metrics import Metric, Scores, scores_of
from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.isolated import Loaded, in_child
from passwright.base.child_process import Failure
from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.base.progress import report_progress
from passwright.onnx.analysis.quantised import is_edge_quantiser
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.frontend.fusing import fuse
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.frontend.ties import Ties
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.fingerprint import fingerprint
from passwright.onnx.graph.walk import is_quantised
from passwright.onnx.precision.integers.folding import with_weights_in_floats
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.support import predicate
from passwright.verification.executable import Chain, Executable, Values
from passwright.verification.harness import Harness, Members
from passwright.verification.tolerance import is_float

_EMULATED_WORK, _MOST_EMULATED = 4e7, 16
"""An emulator runs as many cases as take this many operations, and at least one. The stand-in runs them all."""
_SCORED = 16


class CaseError(NamedTuple):
    error: float
    case: Case


class Measurement(NamedTuple):
    errors: Sequence[CaseError] = ()
    """The worst of the cases without slack and, if there are any, the worst of those with some."""
    refusals: Mapping[str, str] | None = None
    """The nodes that the runtime left to the CPU, if it placed them itself."""
    failure: str | None = None
    """Why the model could not be run."""
    confirmed: Case | None = None
    """A case that ran on the device itself, with the ties decided as they were there."""
    estimate: float = 0
    """The error on an emulator's stand-in, if that ran."""
    ran_as: Hashable = None
    """The structure of the very model that an emulator ran."""

    @property
    def error(self) -> float:
        return max((each.error for each in self.errors), default=math.inf)

    @property
    def worst(self) -> Case | None:
        return max(self.errors, key=lambda each: each.error).case if self.errors else None


def _worst_by_slack(errors: Iterable[CaseError], metric: Metric) -> list[CaseError]:
    """For a pooled metric, each worst case comes with the mean error of its group."""
    worst: dict[float, CaseError] = {}
    figures: dict[float, list[float]] = {}
    for each in errors:
        worst[each.case.slack] = max(worst.get(each.case.slack, each), each, key=lambda pair: pair.error)
        figures.setdefault(each.case.slack, []).append(each.error)
    if metric.is_pooled:
        worst = {slack: each._replace(error=statistics.fmean(figures[slack])) for slack, each in worst.items()}
    return [worst[slack] for slack in sorted(worst)]


class Testbed:
    """Measures models against one original. Runtimes run in a child process."""

    def __init__(
        self, devices: Sequence[Device], original: Harness, cases: Cases, budget: Budget, *, fuses: bool = False
    ) -> None:
        """If the job `fuses` the partitions in the end, an emulator is given them fused, which spares it a check."""
        self.devices, self.cases, self.budget, self._fuses = devices, cases, budget, fuses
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
        self._emulator = devices[0] if self.places_nodes and devices[0].runtime.is_emulated else None

    @property
    def is_emulated(self) -> bool:
        return self._emulator is not None

    @functools.cached_property
    def quick(self) -> Testbed:
        """Where many runs are affordable. For an emulator, that is the reference, rounding as the device does."""
        return self if self._emulator is None else _StandIn(self._emulator, self.original, self.cases, self.budget)

    def scores(self, model: ir.Model) -> dict[str, Scores]:
        """For each float output, on the held-out samples if there are any."""
        cases = [self.cases[number] for number in (self.cases.held_out or range(self.cases.sample_count))[:_SCORED]]
        with self.quick.load(model) as (run, _):
            results = [run(case.feed) for case in cases]
        floats = [
            name for name, each in cases[0].expected.items() if isinstance(each, np.ndarray) and is_float(each.dtype)
        ]
        return {
            name: scores_of((case.expected[name], got[name]) for case, got in zip(cases, results)) for name in floats
        }

    def measure(self, model: Any) -> Measurement:
        """The worst error of a model over the cases."""
        report_progress(f"measuring the error on {self.name}")
        try:
            if self._emulator is not None:
                return self._measure_as_delivered(self._emulator, model)
            with _Judge(self, model, self.load) as judge:
                errors = _worst_by_slack(map(judge.error, self.cases), self.budget.metric)
                return Measurement(errors, judge.refusals, confirmed=errors[0].case)
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def confirm(self, model: Any, file: Path | None, measured: Measurement) -> Measurement:
        """Run the final form of a model that was measured, or the file that it was written to, on one case again."""
        assert measured.confirmed is not None
        report_progress(f"checking the result on {self.name}")
        try:
            if measured.ran_as == fingerprint(model).structure:  # so only the writing is left to check
                with self._load_on_reference(model, file):
                    return measured
            with self.load(model, file) as (executable, _):
                error = self.budget.error(measured.confirmed, executable(measured.confirmed.feed))
        except Failure as failure:
            return Measurement(failure=failure.detail)
        if self.budget.metric.is_pooled:  # one case says little by itself
            return self.quick.measure(model)
        return Measurement([CaseError(error, measured.confirmed)])

    def error_unrounded(self, model: Any, case: Case) -> float:
        """The error of a model on the reference, which is that of its repairs and approximations alone."""
        with _Judge(self, model, self._load_on_reference) as judge:
            return judge.error(case).error

    def accepted(
        self, measured: Measurement, kept: Sequence[str] = (), causes: Sequence[str] = (), remedies: Sequence[str] = ()
    ) -> Accuracy:
        """The accuracy of a model within the budget. For any other, raise an error that names the `causes`."""
        if not measured.errors:
            raise InputError(f"{self.name} can't run the model: {measured.failure}")
        (error, case), max_error = measured.errors[0], self.budget.max_error
        accuracy = Accuracy(
            error, max_error, self.name, not self.cases.are_given, tuple(kept), self.cases.ranges, case.description
        )
        accuracy = dataclasses.replace(accuracy, metric=self.budget.metric.name)
        for error, edge in measured.errors[1:]:
            accuracy = dataclasses.replace(
                accuracy,
                edge_error=error * edge.slack,
                max_edge_error=max_error * edge.slack,
                worst_edge=edge.description,
            )
        self.budget.enforce(accuracy, causes, remedies)
        return accuracy

    def _measure_as_delivered(self, device: Device, model: ir.Model) -> Measurement:
        """Fused, if the device can be expected to take all of it. Only loose nodes show what it leaves otherwise."""
        view = OnnxView(model)
        if self._fuses and self._takes_all(device, view):
            plan = make_plan(view, Target([predicate(lambda node: not is_edge_quantiser(node)).named(device.name)]))
            fused, planned = (
                fuse(model, plan),
                {each.outputs[0].name for each in filter(is_edge_quantiser, model.graph)},
            )
            with contextlib.suppress(Failure), _Judge(self, model, self.load, fused) as judge:
                if (judge.refusals or {}).keys() == planned:
                    return self._measure_on_emulator(device, view, judge)._replace(ran_as=fingerprint(fused).structure)
            self._fuses = False
        with _Judge(self, model, self.load) as judge:
            return self._measure_on_emulator(device, view, judge)._replace(ran_as=fingerprint(model).structure)

    @staticmethod
    def _takes_all(device: Device, view: OnnxView) -> bool:
        """A quantised model's nodes can't be asked about by themselves."""
        return all(map((device.runtime if is_quantised(view.model) else device.for_model(view)).check, view.ops))

    def _measure_on_emulator(self, device: Device, view: OnnxView, judge: _Judge) -> Measurement:
        """Run as many of the stand-in's worst cases as are affordable, and any that it finds over the budget."""
        model = view.model
        affordable = min(max(int(_EMULATED_WORK / (sum(map(view.work, range(len(view.ops)))) + 1)), 1), _MOST_EMULATED)
        rounds = device.runtime.emulator_rounds
        estimates = [0.0] * len(self.cases)
        if affordable < len(self.cases) or not rounds:
            with _Judge(self, _rounded(device, model, judge.refusals or ()), self._load_on_reference) as stand_in:
                estimates = [stand_in.error(case).error for case in self.cases]
        order = sorted(range(len(self.cases)), key=lambda number: -estimates[number])
        first = next(number for number in order if number < self.cases.sample_count)
        results: dict[int, CaseError] = {}
        # Kernels have their quirks at zero, of which the stand-in knows nothing.
        faint = [number for number in order if self.cases[number].is_faint]
        suspect = [number for number in order if estimates[number] > self.budget.max_error]
        for number in dict.fromkeys([first, *suspect, *faint, *order]):
            is_settled = any(error > self.budget.max_error for error, _ in results.values())
            if len(results) >= affordable and (is_settled or estimates[number] <= self.budget.max_error):
                break
            results[number] = judge.error(self.cases[number])
        estimated = (CaseError(estimates[at], self.cases[at]) for at in order if at not in results or not rounds)
        errors = _worst_by_slack(itertools.chain(results.values(), estimated), self.budget.metric)
        return Measurement(errors, judge.refusals, confirmed=results[first].case, estimate=max(estimates))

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


class _StandIn(Testbed):
    def __init__(self, device: Device, original: Harness, cases: Cases, budget: Budget) -> None:
        super().__init__([], original, cases, budget)
        self._device = device

    def load(self, model: ir.Model, file: Path | None = None) -> AbstractContextManager[Loaded]:  # type: ignore[override]
        refused = {op.node.outputs[0].name for op in OnnxView(model).ops if not self._device.runtime.check(op)}
        return self._load_on_reference(_rounded(self._device, model, refused))


def _rounded(device: Device, model: ir.Model, refused: Collection[str]) -> ir.Model:
    """The model with the nodes that the device takes in the format that it rounds them to."""
    if (rounding := device.rounds_to) is None or not rounding.suits(model):
        return model
    taken = [str(node.name) for node in model.graph if node.outputs[0].name not in refused]
    rounding.conversion(frozenset(taken)).run(copy := copy_model(model))
    return copy


class _Judge(contextlib.ExitStack):
    """Gives a model's error on one case after another, and forgives the decisions that it turns at ties."""

    def __init__(
        self, testbed: Testbed, model: Any, load: Callable[[Any], AbstractContextManager[Loaded]], fused: Any = None
    ) -> None:
        super().__init__()
        self._budget, self._original, self._model, self._load = testbed.budget, testbed.original, model, load
        self._run, self.refusals = self.enter_context(load(fused or model))

    def error(self, case: Case) -> CaseError:
        """The error, and the case with the outputs that it is the distance from."""
        actual = self._run(case.feed)
        error = self._budget.error(case, actual)
        if error > self._budget.max_error / 2 and self._showing_decisions is not None:
            ties, run = self._showing_decisions
            with contextlib.suppress(Failure):  # the original may refuse a wrong decision
                if (expected := ties.expected(case.feed, run(case.feed))) is not None:
                    decided_alike = case._replace(expected=expected)
                    if (less := self._budget.error(decided_alike, actual)) < error:
                        return CaseError(less, decided_alike)
        return CaseError(error, case)

    @functools.cached_property
    def _showing_decisions(self) -> tuple[Ties, Executable] | None:
        if not isinstance(self._model, ir.Model):
            return None
        ties = self.enter_context(Ties(self._original, self._budget.max_error))
        if (shown := ties.shown_by(self._model)) is None:
            return None
        shows_all = len(shown.graph.outputs) == len(self._model.graph.outputs)
        return ties, self._run if shows_all else self.enter_context(self._load(shown)).executable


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
