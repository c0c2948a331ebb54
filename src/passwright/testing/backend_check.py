"""Trying a backend on generated ops and small graphs, with the check that the runner makes of each partition."""

import importlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.handover import Handover
from passwright.backends.targets import devices_from, runtime_of
from passwright.backends.torch_backend import TorchBackend
from passwright.base.child_process import CHILD
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.wording import as_names, suggestion
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.scheduling.groups import reachable
from passwright.planning.view import Op
from passwright.running.bisect_faults import FaultFinder
from passwright.running.engine import handover_for, harness_for
from passwright.running.faults import Record
from passwright.testing.backend_report import BackendReport, FailedProbe, NodeKind
from passwright.testing.probes.probe import Probe, ValueKind, chains_of, settings_of, variants_of
from passwright.verification.harness import Harness, Members
from passwright.verification.tolerance import Tolerance

_PROBES = {"onnx": "passwright.testing.probes.for_onnx", "fx": "passwright.testing.probes.for_torch"}
_DRAWS_FOR_EACH_GRAPH = 20
_LARGE_INTEGER = 2**40
_CALLS = 2
"""Only a second call, on other inputs, shows a backend that keeps something from the first."""


def check_backend(
    backend: object,
    *,
    ir: Literal["onnx", "fx"] | None = None,
    ops: str | Sequence[str] = (),
    graphs: int = 20,
    non_finite: bool = True,
    reproducer: StrPath | None = None,
    seed: int = 0,
) -> BackendReport:
    """Find the ops that a backend or an ExecuTorch partitioner claims, but refuses, crashes on or miscomputes.

    Each of some 70 common ops, or each of `ops`, is tried at ranks 0 to 5 and in eight dtypes, and with each of its
    attributes changed. Then come `graphs` short chains of the ops that passed. The inputs are ordinary values, edge
    values and, with `non_finite`, NaNs and infinities. Each compiled probe is called twice, on different inputs.
    Values that the backend rules out, by `loses_nans` or `exact_integers`, are not tried.
    Reproducers go into the folder `reproducer`, or else without their inputs into the cache.
    By default, `ir` is "fx" for a backend that takes PyTorch's nodes, and "onnx" for any other.
    """
    device, *others = devices_from(backend)
    if others or (runtime := runtime_of(device)) is None:
        raise InputError("give one backend that can run what it takes: a runtime, or an ExecuTorch partitioner")
    ir = ir or ("fx" if isinstance(runtime, TorchBackend) else "onnx")
    if ir not in _PROBES:
        raise InputError(f"the IR must be 'onnx' or 'fx', not {ir!r}")
    probes = importlib.import_module(_PROBES[ir])
    for op in as_names(ops):
        if op not in probes.OPS:
            raise InputError(f"there is no probe of '{op}'{suggestion(op, probes.OPS)}")
    tries_nans = non_finite and not runtime.loses_nans
    kinds = [kind for kind in get_args(ValueKind) if tries_nans or kind != "non-finite"]
    trial = _Trial(device, runtime, kinds, reproducer, np.random.default_rng(seed))
    try:
        for op in as_names(ops) or sorted(probes.OPS):
            valid = list(filter(probes.is_valid, variants_of(op)))
            valid += settings_of(op, probes.SETTINGS.get(op, ()), probes.is_valid)
            trial.run(valid, probes.side_by_side(valid))
        sound = [probe.ops[0] for probe in trial.passed if probe == Probe(probe.ops)]
        drawn = itertools.islice(chains_of(sound, random.Random(seed)), _DRAWS_FOR_EACH_GRAPH * graphs)
        for chain in itertools.islice(filter(probes.is_valid, dict.fromkeys(drawn)), graphs):
            trial.run([chain], probes.side_by_side([chain]))
    finally:
        CHILD.stop()
    return BackendReport(device.name, trial.tried, trial.findings, trial.passed)


@dataclass
class _Trial:
    device: Device
    runtime: Backend
    kinds: Sequence[ValueKind]
    reproducer: StrPath | None
    rng: np.random.Generator
    tried: int = 0
    findings: list[FailedProbe] = field(default_factory=list)
    passed: dict[Probe, list[NodeKind]] = field(default_factory=dict)

    def run(self, probes: Sequence[Probe], model: Any) -> None:
        """Ask the backend about all the probes of a model at once, and then run each that it claims alone."""
        whole = harness_for(model)
        handover = handover_for(whole.in_groups(()))
        handover.view.will_be_tried = True
        plan = make_plan(handover.view, Target([self.device]))
        claimed = {node for segment in plan.placement.segments if segment.backend for node in segment.members}
        feeds = {
            kind: [handover.harness.arguments(whole.feed(self._feed(probes, kind))) for _ in range(_CALLS)]
            for kind in self.kinds
        }
        for probe, members in zip(probes, _nodes_behind_outputs(handover.harness)):
            if not members or not _reference_runs(members, handover, list(itertools.chain(*feeds.values()))):
                continue
            self.tried += 1
            if not claimed.issuperset(members):
                continue
            if finding := next(self._findings(probe, members, handover, feeds), None):
                self.findings.append(finding)
            else:
                self.passed[probe] = [_kind_of(handover.view.ops[node]) for node in members]

    def _feed(self, probes: Sequence[Probe], kind: ValueKind) -> dict[str, np.ndarray]:
        operands = (probe.operands(kind, self.rng, self.runtime.exact_integers or _LARGE_INTEGER) for probe in probes)
        return {f"{name}{at}": array for at, each in enumerate(operands) for name, array in each.items()}

    def _findings(
        self, probe: Probe, members: Members, handover: Handover, feeds: dict[ValueKind, list[dict[str, Any]]]
    ) -> Iterator[FailedProbe]:
        tolerance = self.runtime.tolerance or Tolerance()
        for kind, calls in feeds.items():
            finder = FaultFinder(handover, calls, threads=1)
            for failing in finder.find([[node] for node in members], self.runtime, tolerance):
                record = Record(handover, self.runtime, tolerance, self.reproducer, fresh=True)
                record.add_fault(failing, finder.feeds(failing.window))
                yield FailedProbe(probe, kind, record.faults[failing.culprits[-1]])


def _reference_runs(members: Members, handover: Handover, feeds: Sequence[dict[str, Any]]) -> bool:
    """Whether the reference runs a probe. It lacks some dtypes, and refuses shapes that inference allows."""
    try:
        return FaultFinder(handover, feeds, threads=1).advance(members) is not None
    except InputError:
        return False


def _nodes_behind_outputs(harness: Harness) -> Iterator[list[int]]:
    def makers(names: Iterable[str]) -> list[int]:
        return [node for node in map(harness.maker, names) if node is not None]

    for name in harness.result_names():
        yield sorted(reachable(makers([name]), lambda node: makers(harness.edges([node])[0])))


def _kind_of(op: Op) -> NodeKind:
    operands = [each for each in (*op.inputs, *op.outputs) if each and not each.constant]
    dtypes = sorted({each.dtype for each in operands if each.dtype})
    return NodeKind(op.type, tuple(dtypes), frozenset(len(each.shape) for each in operands if each.shape is not None))
