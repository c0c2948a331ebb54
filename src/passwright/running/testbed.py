"""Where an inexact ONNX model is measured: on its devices' runtimes, or on the reference where they are only tables."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import onnx_ir as ir

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.isolated import Loaded, in_child
from passwright.base.child_process import Failure
from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.base.progress import report_progress
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.verification.budget import Accuracy, Budget
from passwright.verification.executable import Chain, Executable, Values
from passwright.verification.harness import Members
from passwright.verification.inputs.samples import Sample
from passwright.verification.verifier import Verifier


class Measurement(NamedTuple):
    error: float = math.inf
    """On the sample for which it is worst."""
    worst: Sample | None = None
    refusals: Mapping[str, str] | None = None
    """The nodes that the runtime left to the CPU, if it placed them itself."""
    failure: str | None = None
    """Why the model could not be run."""


class Testbed:
    """Measures models against one original. Runtimes run in a child process."""

    def __init__(self, devices: Sequence[Device], verifier: Verifier, budget: Budget) -> None:
        self.devices, self.samples, self.budget = devices, verifier.samples, budget
        self.original = cast(OnnxHarness, verifier.harness)
        self._runtimes = {
            each.name: each.runtime for each in devices if each.has_runtime and not each.runtime.skips_roundings
        }
        self.is_real = bool(self._runtimes)
        """Whether some device has a runtime. If not, the reference stands in."""
        self.name = " and ".join(self._runtimes) or "the reference"
        self.places_nodes = self.is_real and len(devices) == 1 and devices[0].runtime.places_nodes
        """Whether its one runtime is given whole models."""

    def measure(self, model: Any, file: Path | None = None, *, on: Sample | None = None) -> Measurement:
        """Run a model, or the file that it was written to, `on` one sample or on all."""
        report_progress(f"measuring the error on {self.name}")
        try:
            with self.load(model, file) as (executable, refusals):
                samples = self.samples.ordinary if on is None else [on]
                return Measurement(*self.budget.worst(executable, samples), refusals)
        except Failure as failure:
            return Measurement(failure=failure.detail)

    def accepted(self, measured: Measurement, kept: Sequence[str] = (), causes: Sequence[str] = ()) -> Accuracy:
        """The accuracy of a model within the budget. For any other, raise an error that names the `causes`."""
        if measured.failure is not None:
            raise InputError(f"{self.name} can't run the model: {measured.failure}")
        accuracy = Accuracy(measured.error, self.budget.max_error, self.name, not self.samples.are_given, tuple(kept))
        self.budget.enforce(accuracy, causes)
        return accuracy

    @contextlib.contextmanager
    def load(self, model: ir.Model, file: Path | None = None) -> Iterator[Loaded]:
        """Load a model, or its `file`, for a block. A runtime that refuses, crashes or hangs raises a `Failure`."""
        with contextlib.ExitStack() as stack, _as_failure():
            if self.places_nodes:
                yield stack.enter_context(in_child(self.devices[0].runtime, model, file, is_whole=True))
            elif self.is_real:
                yield Loaded(self._partitioned(model, stack))
            else:
                yield Loaded(stack.enter_context(self.original.rewritten(model, [file] if file else []).load()))

    def _partitioned(self, model: ir.Model, stack: contextlib.ExitStack) -> Executable:
        overridden = [spec.name for spec in self.original.inputs if spec.default and spec.name in self.samples.ranges]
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
