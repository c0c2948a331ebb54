"""Measuring on a slow emulator, with a stand-in on the reference for most of the runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.backends.isolated import Loaded
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.measuring import policy
from passwright.measuring.accuracy import Source
from passwright.measuring.evidence import CaseError
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.judge import Judge
from passwright.measuring.measurement import Loader, Measurement, Trial
from passwright.measuring.testbed import Testbed, rounded
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.quantisation import CONVERSIONS
from passwright.verification.harness import Harness

_WORK_OF_A_START, _KERNELS_IN_A_STEP = 5000, 20


def testbed_for(devices: Sequence[Device], original: Harness, cases: Cases, judge: Judge) -> Testbed:
    plain = Testbed(devices, original, cases, judge)
    return _OnEmulator(devices, original, cases, judge) if plain.toolchain and plain.source == "emulator" else plain


class _OnEmulator(Testbed):
    @functools.cached_property
    def quick(self) -> Testbed:
        return _StandIn(self.devices[0], self.original, self.cases, self.judge)

    def measure(self, model: Any, file: Path | None = None) -> Measurement:
        report_progress(f"compiling for {self.name}")
        assert self.toolchain is not None
        within_reach = int(self.toolchain.emulated_work / _emulated_work(OnnxView(model)))
        try:
            with Trial(self.original, self.judge, model, self.load, self.source, file) as trial:
                return self._measure(model, trial, within_reach)
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def _measure(self, model: ir.Model, trial: Trial, within_reach: int) -> Measurement:
        """The emulator runs what it can in about `within_reach` calls, and the stand-in all the rest."""
        assert trial.artifact is not None
        evidence, affordable = self.evidence(), _affordable(within_reach)
        emulates_runs = sum(len(run.steps) for run in self.cases.runs) <= within_reach
        estimates, along = [0.0] * len(self.cases), list[CaseError]()
        cases_run: dict[Source, int] = {}
        if not emulates_runs or len(self.cases) > affordable:
            model = rounded(self.devices[0], model, trial.artifact.refusals)
            with Trial(self.original, self.judge, model, self._load_on_reference, "stand-in") as stand_in:
                estimates = [stand_in.error(case).error for case in self.cases]
                if not emulates_runs:
                    along = _with_worst_case_only(stand_in.errors_along(self.cases))
            cases_run["stand-in"] = stand_in.count
        results = self._emulated(trial, estimates, affordable)
        # The stand-in knows nothing of the kernels, so the emulator's other errors are expected to be as much larger.
        compared = [at for at, each in results.items() if estimates[at] and each.case.group]
        excess = max(sum(results[at].error for at in compared) / (sum(estimates[at] for at in compared) or math.inf), 1)
        for number, case in enumerate(self.cases):
            if number in results:
                evidence.add(results[number])
            else:
                evidence.add(CaseError(estimates[number], case, "stand-in"), estimates[number] * excess)
        for each in along:
            evidence.add(each, each.error * excess)
        if emulates_runs:
            evidence.extend(trial.errors_along(self.cases))
        elif along and not self.budget.is_pooled:  # its worst step, from the state that the stand-in reached
            evidence.add(trial.error(max(along, key=lambda each: each.error).case))
        cases_run = {"emulator": trial.count, **cases_run}
        confirmed = next(iter(results.values())).case
        return Measurement(
            evidence.errors, trial.artifact, cases_run, evidence.bound(), None, confirmed, max(estimates)
        )

    def _emulated(self, trial: Trial, estimates: Sequence[float], affordable: int) -> dict[int, CaseError]:
        """Run the worst sample, as many other cases as are affordable, and any that seem to be over the budget."""
        order = sorted(range(len(self.cases)), key=lambda number: -estimates[number])
        first = next(number for number in order if number < self.cases.sample_count)
        # Kernels have their quirks at zero, of which the stand-in knows nothing.
        faint = [number for number in order if self.cases[number].is_faint]
        limit, results = math.inf if self.budget.is_pooled else self.budget.limit, dict[int, CaseError]()
        suspect = [number for number in order if estimates[number] > limit and self.cases[number].kind != "made up"]
        for number in dict.fromkeys([first, *suspect, *faint, *order]):
            is_settled = any(each.error > limit for each in results.values())
            if len(results) >= affordable and (is_settled or number not in suspect):
                break
            report_progress(f"measuring the error on the emulator, for {self.cases[number].description}")
            results[number] = trial.error(self.cases[number])
        return results


def _emulated_work(view: OnnxView) -> int:
    """The work of a call, in which the start of each kernel counts too. A recurrent layer starts some each step."""
    kernels = 0
    for op in view.ops:
        if op.type in ("GRU", "LSTM", "RNN") and isinstance(
            steps := (view.facts[op.node.inputs[0]].dims or [1])[0], int
        ):
            kernels += _KERNELS_IN_A_STEP * steps
        elif op.type not in CONVERSIONS:
            kernels += 1
    return sum(map(view.work, range(len(view.ops)))) + _WORK_OF_A_START * max(kernels, 1)


def _with_worst_case_only(errors: Iterable[CaseError]) -> list[CaseError]:
    """List the errors along runs. Each step's feed holds a whole cache, so only the worst ones so far keep theirs."""
    kept, worst = [], -1.0
    for each in errors:
        kept.append(each if each.error > worst else each._replace(case=each.case._replace(feed={})))
        worst = max(worst, each.error)
    return kept


def _affordable(within_reach: int) -> int:
    return min(max(within_reach, policy.FEWEST_EMULATED), policy.MOST_EMULATED)


class _StandIn(Testbed):
    """The reference, rounding as the device does."""

    def __init__(self, device: Device, original: Harness, cases: Cases, judge: Judge) -> None:
        super().__init__([], original, cases, judge)
        self._device = device

    @property
    def _loaders(self) -> list[Loader]:
        return [self.load]

    def load(self, model: ir.Model, file: Path | None = None) -> AbstractContextManager[Loaded]:  # type: ignore[override]
        refused = {op.node.outputs[0].name for op in OnnxView(model).ops if not self._device.runtime.check(op)}
        return self._load_on_reference(rounded(self._device, model, refused))
