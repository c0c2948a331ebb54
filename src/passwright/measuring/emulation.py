"""Measuring on a slow emulator, with a stand-in on the reference for most of the runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.backends.isolated import Loaded
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.measuring.budget import Budget
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.measurement import CaseError, Judge, Measurement, worst_by_slack
from passwright.measuring.testbed import Testbed
from passwright.onnx.analysis.quantised import is_edge_quantiser
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.frontend.fusing import fuse
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.fingerprint import fingerprint
from passwright.onnx.graph.walk import is_quantised
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.support import predicate
from passwright.verification.harness import Harness

_EMULATED_WORK, _MOST_EMULATED = 4e7, 16
"""An emulator runs as many cases as take this many operations, and at least one. The stand-in runs them all."""


def testbed_for(devices: Sequence[Device], original: Harness, cases: Cases, budget: Budget, *, fuses: bool) -> Testbed:
    """If the job `fuses` the partitions in the end, an emulator is given them fused, which spares it a second check."""
    plain = Testbed(devices, original, cases, budget)
    if plain.places_nodes and devices[0].runtime.is_emulated:
        return _OnEmulator(devices[0], original, cases, budget, fuses=fuses)
    return plain


class _Estimates(NamedTuple):
    """The stand-in's errors."""

    by_case: list[float]
    along_runs: list[CaseError] | None
    """The worst step, or None if the runs are left to the emulator."""


def _within_reach(view: OnnxView) -> int:
    """How many runs of the model take the work that an emulator may be given."""
    return int(_EMULATED_WORK / (sum(map(view.work, range(len(view.ops)))) + 1))


def _affordable(view: OnnxView) -> int:
    return min(max(_within_reach(view), 1), _MOST_EMULATED)


class _OnEmulator(Testbed):
    is_emulated = True

    def __init__(self, device: Device, original: Harness, cases: Cases, budget: Budget, *, fuses: bool) -> None:
        super().__init__([device], original, cases, budget)
        self._device, self._fuses = device, fuses

    @functools.cached_property
    def quick(self) -> Testbed:
        return _StandIn(self._device, self.original, self.cases, self.budget)

    def measure(self, model: Any) -> Measurement:
        report_progress(f"compiling for {self.name}")
        view = OnnxView(model)
        if self._fuses and self._may_take_all(view):
            if (measured := self._measure_fused(view)) is not None:
                return measured
            self._fuses = False  # only loose nodes show which ones the device leaves, or fails on
        try:
            with Judge(self.original, self.budget, model, self.load) as judge:
                measured = self._measure_on_emulator(view, judge, self._estimates(view, judge.refusals or ()))
                return measured._replace(ran_as=fingerprint(model).structure)
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def confirm(self, model: Any, file: Path | None, measured: Measurement) -> Measurement:
        """If the emulator has run this very model, it is enough that the file loads on the reference."""
        if measured.ran_as == fingerprint(model).structure:
            with contextlib.suppress(Failure), self._load_on_reference(model, file):
                return measured
        return super().confirm(model, file, measured)

    def _may_take_all(self, view: OnnxView) -> bool:
        """A quantised model's Q and DQ nodes can't be asked about by themselves."""
        support = self._device.runtime if is_quantised(view.model) else self._device.for_model(view)
        return all(map(support.check, view.ops))

    def _measure_fused(self, view: OnnxView) -> Measurement | None:
        """As one partition. None if the device does not take that."""
        inside = predicate(lambda node: not is_edge_quantiser(node)).named(self._device.name)
        fused = fuse(view.model, make_plan(view, Target([inside])))
        outside = {node.outputs[0].name for node in view.model.graph if is_edge_quantiser(node)}
        with contextlib.suppress(Failure):
            estimates = self._estimates(view, outside)  # first, so that the two are never in memory together
            with Judge(self.original, self.budget, view.model, self.load, fused) as judge:
                if (judge.refusals or {}).keys() == outside:
                    measured = self._measure_on_emulator(view, judge, estimates)
                    return measured._replace(ran_as=fingerprint(fused).structure)
        return None

    def _estimates(self, view: OnnxView, refused: Collection[str]) -> _Estimates:
        """The stand-in is spared where the emulator can run everything."""
        steps = sum(len(run.steps) for run in self.cases.runs)
        emulates_runs = self._device.runtime.emulator_rounds and steps <= _within_reach(view)
        if emulates_runs and len(self.cases) <= _affordable(view):
            return _Estimates([0.0] * len(self.cases), None)
        rounded = _rounded(self._device, view.model, refused)
        with Judge(self.original, self.budget, rounded, self._load_on_reference) as stand_in:
            along = None if emulates_runs else worst_by_slack(stand_in.errors_along(self.cases), self.budget.metric)
            return _Estimates([stand_in.error(case).error for case in self.cases], along)

    def _measure_on_emulator(self, view: OnnxView, judge: Judge, estimated: _Estimates) -> Measurement:
        """Run as many of the stand-in's worst cases as are affordable, and any that it finds over the budget.

        Where a whole run is too much, the emulator makes its worst step, from the state that the stand-in reached.
        """
        (estimates, along), affordable, rounds = estimated, _affordable(view), self._device.runtime.emulator_rounds
        if along is None:
            along = worst_by_slack(judge.errors_along(self.cases), self.budget.metric)
        elif not self.budget.metric.is_pooled:
            along = [*along, *(judge.error(case) for _, case in along)]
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
            report_progress(f"measuring the error on the emulator, for {self.cases[number].description}")
            results[number] = judge.error(self.cases[number])
        others = (CaseError(estimates[at], self.cases[at]) for at in order if at not in results or not rounds)
        errors = worst_by_slack(itertools.chain(results.values(), others, along), self.budget.metric)
        return Measurement(errors, judge.refusals, confirmed=results[first].case, estimate=max(estimates))


class _StandIn(Testbed):
    """The reference, rounding as the device does."""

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
