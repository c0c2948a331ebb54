"""Running a built model as it was measured: its toolchain gets all of it, and places its nodes."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from passwright.backends.device import Device
from passwright.backends.handover import taking_turns
from passwright.backends.piece import on_disk
from passwright.backends.placed import AsPlaced, is_precompiled, unfused
from passwright.base.errors import InputError, first_line
from passwright.onnx.analysis.view import OnnxView
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.planning.planner import make_plan
from passwright.running.checking import Settings
from passwright.running.engine import Engine
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled, Harness
from passwright.verification.inputs.stated_ranges import check_in_range


class WholeEngine(Engine):
    """No partition is checked by itself: the build held the whole to its budget, which one node need not keep."""

    def __init__(self, harness: Harness, settings: Settings, file: Path | None) -> None:
        super().__init__(harness, settings)
        (self.device,), self._file = settings.target.backends, file

    @property
    def plan(self) -> Plan:
        return self._loaded()[0]

    def __call__(self, given: object) -> Values:
        check_in_range(feed := self.harness.feed(given), self._ranges)
        return dict(zip(self.harness.result_names(), self.compiled(feed)))

    @property
    def compiled(self) -> Compiled:
        return self._loaded()[1]

    def check(self, given: Sequence[object]) -> None:
        raise InputError("a built model is judged as a whole; check it against its original with verify")

    def _loaded(self) -> tuple[Plan, Compiled]:
        with self._lock:
            return self._load

    @functools.cached_property
    def _load(self) -> tuple[Plan, Compiled]:
        return _compiled(unfused(self.harness.model), self._file, self.device, self._settings)


def _compiled(model: ir.Model, file: Path | None, device: Device, settings: Settings) -> tuple[Plan, Compiled]:
    assert device.toolchain is not None
    # Compiled code may lie in a file beside the model's.
    with on_disk(model, settings.threads, file if is_precompiled(model) else None) as piece:
        try:
            artifact = device.toolchain.compile(piece, device.chip)
            compiled = device.toolchain.load(artifact)
        except Exception as error:
            raise InputError(f"{device.name} can't load the model: {first_line(error)}") from error
    plan = make_plan(OnnxView(model), Target([AsPlaced(device, artifact.refusals)]), require_all=settings.require_all)
    return plan, compiled if device.runtime.reentrant else taking_turns(compiled, np.array)
