"""Measuring on a slow emulator, with a stand-in on the reference for most of the runs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.backends.isolated import Loaded
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.measuring import policy
from passwright.measuring.accuracy import Source
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.judge import Judge
from passwright.measuring.measurement import CaseError, Measurement, Trial, worst_by_slack
from passwright.measuring.testbed import Testbed, rounded
from passwright.onnx.analysis.view import OnnxView
from passwright.verification.harness import Harness


def testbed_for(devices: Sequence[Device], original: Harness, cases: Cases, judge: Judge) -> Testbed:
    plain = Testbed(devices, original, cases, judge)
    return _OnEmulator(devices, original, cases, judge) if plain.toolchain and plain.source == "emulator" else plain


class _Estimates(NamedTuple):
    """The stand-in's errors."""

    by_case: list[float]
    along_runs: list[CaseError] | None = None
    """The worst step, or None if the runs are left to the emulator."""
    cases_run: int = 0


class _OnEmulator(Testbed):
    @functools.cached_property
    def quick(self) -> Testbed:
        return _StandIn(self.devices[0], self.original, self.cases, self.judge)

    def measure(self, model: Any) -> Measurement:
        report_progress(f"compiling for {self.name}")
        view = OnnxView(model)
        within_reach = int(policy.EMULATED_WORK / (sum(map(view.work, range(len(view.ops)))) + 1))
        try:
            with self.trial(model) as trial:
                assert trial.artifact is not None
                estimates = self._estimates(model, trial.artifact.refusals, within_reach)
                return self._measure_on_emulator(trial, estimates, _affordable(within_reach))
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def _estimates(self, model: ir.Model, refused: Collection[str], within_reach: int) -> _Estimates:
        """Run the stand-in, unless the emulator can run everything in `within_reach` calls."""
        device, steps = self.devices[0], sum(len(run.steps) for run in self.cases.runs)
        emulates_runs = not device.chip.skips_roundings and steps <= within_reach
        if emulates_runs and len(self.cases) <= _affordable(within_reach):
            return _Estimates([0.0] * len(self.cases))
        model = rounded(device, model, refused)
        with Trial(self.original, self.judge, model, self._load_on_reference, "stand-in") as stand_in:
            along = None if emulates_runs else worst_by_slack(stand_in.errors_along(self.cases), self.budget)
            return _Estimates([stand_in.error(case).error for case in self.cases], along, stand_in.count)

    def _measure_on_emulator(self, trial: Trial, estimated: _Estimates, affordable: int) -> Measurement:
        """Run as many of the stand-in's worst cases as are affordable, and any that it finds over the budget.

        Where a whole run is too much, the emulator makes its worst step, from the state that the stand-in reached.
        """
        estimates, along, limit = estimated.by_case, estimated.along_runs, self.budget.limit
        if along is None:
            along = worst_by_slack(trial.errors_along(self.cases), self.budget)
        elif not self.budget.is_pooled:
            along = [*along, *(trial.error(each.case) for each in along)]
        order = sorted(range(len(self.cases)), key=lambda number: -estimates[number])
        first = next(number for number in order if number < self.cases.sample_count)
        results: dict[int, CaseError] = {}
        # Kernels have their quirks at zero, of which the stand-in knows nothing.
        faint = [number for number in order if self.cases[number].is_faint]
        suspect = [number for number in order if estimates[number] > limit]
        for number in dict.fromkeys([first, *suspect, *faint, *order]):
            is_settled = any(each.error > limit for each in results.values())
            if len(results) >= affordable and (is_settled or estimates[number] <= limit):
                break
            report_progress(f"measuring the error on the emulator, for {self.cases[number].description}")
            results[number] = trial.error(self.cases[number])
        left = [number for number in order if number not in results or self.devices[0].chip.skips_roundings]
        others = (CaseError(estimates[number], self.cases[number], "stand-in") for number in left)
        errors = worst_by_slack((each for group in (results.values(), others, along) for each in group), self.budget)
        cases_run: dict[Source, int] = {"emulator": trial.count}
        if estimated.cases_run:
            cases_run["stand-in"] = estimated.cases_run
        return Measurement(errors, trial.artifact, cases_run, confirmed=results[first].case, estimate=max(estimates))


def _affordable(within_reach: int) -> int:
    return min(max(within_reach, policy.FEWEST_EMULATED), policy.MOST_EMULATED)


class _StandIn(Testbed):
    """The reference, rounding as the device does."""

    def __init__(self, device: Device, original: Harness, cases: Cases, judge: Judge) -> None:
        super().__init__([], original, cases, judge)
        self._device = device

    def load(self, model: ir.Model, file: Path | None = None) -> AbstractContextManager[Loaded]:  # type: ignore[override]
        refused = {op.node.outputs[0].name for op in OnnxView(model).ops if not self._device.runtime.check(op)}
        return self._load_on_reference(rounded(self._device, model, refused))
