"""Planning, checking each segment, and planning again without the nodes that fail."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from passwright.backends import cache
from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.handover import Handover
from passwright.base.child_process import CHILD
from passwright.base.errors import LOG
from passwright.base.files import StrPath
from passwright.base.wording import printable
from passwright.planning.assign import Target
from passwright.planning.placement import Segment
from passwright.planning.plan import Plan
from passwright.planning.planner import make_plan
from passwright.planning.support import Support, Verdict
from passwright.planning.view import Op
from passwright.running.bisect_faults import FaultFinder
from passwright.running.compiled_plan import CompiledPlan, CompiledSegment
from passwright.running.faults import Fault, Record
from passwright.verification.executable import Values
from passwright.verification.harness import Members
from passwright.verification.tolerance import Tolerance

_T = TypeVar("_T")
_PATIENCE = 8
"""After this many plans, a partition that still fails goes to the fallback whole."""

Exclusions = Mapping[str, Mapping[int, str]]
"""By the name of a backend, the nodes that it must not have, with the reasons."""


@dataclass(frozen=True)
class Settings:
    """What the user asked of a runner."""

    target: Target[Device]
    require_all: bool = False
    threads: int | None = None
    check: bool = True
    recheck: bool = False
    tune: bool = False
    tolerance: Tolerance | None = None
    reproducer: StrPath | None = None


class Checker:
    """Makes plans for one model, and remembers what it found on the way."""

    def __init__(self, handover: Handover, settings: Settings) -> None:
        self.handover, self.settings = handover, settings
        self._records: dict[str, Record] = {}
        self._ties, self._exclusions = handover.harness.ties(), handover.harness.fallback_only()
        self._told: set[str] = set()
        handover.view.will_be_tried = settings.check

    @property
    def faults(self) -> list[Fault]:
        return [fault for record in self._records.values() for _, fault in sorted(record.faults.items())]

    def compile(
        self,
        feeds: Sequence[Values],
        target: Target[Device],
        exclusions: Exclusions | None = None,
        *,
        require_all: bool | None = None,
    ) -> CompiledPlan:
        """Plan, check, and plan again until nothing fails. By default, `require_all` is as the user asked."""
        required = self.settings.require_all if require_all is None else require_all
        runtimes: dict[str | None, Backend | None] = {each.name: each.runtime for each in target.backends}
        try:
            plan, rounds = self._plan(target, exclusions or {}, required), 1
            while self.settings.check and not self._passes(plan, runtimes, feeds, patient=rounds < _PATIENCE):
                plan, rounds = self._plan(target, exclusions or {}, required), rounds + 1
        finally:
            CHILD.stop()
        for fault in self.faults:
            self._tell(str(fault))
        segments = []
        for segment in plan.placement.segments:
            runtime, optimize = runtimes.get(segment.backend), not self._fallback_fails(segment)
            segments.append(CompiledSegment(self.handover, segment, runtime, self.settings.threads, optimize=optimize))
        return CompiledPlan(self.handover, plan, segments)

    def remembered(self, measure: Callable[[], _T], devices: Sequence[Device], feed: Values, *about: object) -> _T:
        """What `measure` finds for this model on these devices, at the feed's shapes. It is taken from the cache."""
        if any(each.runtime.version is None for each in devices):
            return measure()
        shapes = {name: np.shape(value) for name, value in self.handover.arrays(feed).items()}
        identities = [each.runtime.cache_identity() for each in devices]
        key = cache.key(self.handover.harness.digest(), identities, shapes, self.settings.threads, *about)
        if self.settings.recheck or (found := cache.load(key)) is None:
            cache.store(key, found := measure())
        return cast(_T, found)

    def _plan(self, target: Target[Device], exclusions: Exclusions, require_all: bool) -> Plan:
        def barred(backend: Device) -> Support:
            faults = self._record(backend.runtime).faults if self.settings.check else {}
            reasons = {**exclusions.get(backend.name, {}), **self._exclusions}
            reasons |= {node: fault.reason for node, fault in faults.items()}
            return backend & _Excluded({self.handover.view.ops[node].node: why for node, why in reasons.items()})

        tied = dataclasses.replace(target, together=[*target.together, *self._ties])
        limited = tied.with_backends(list(map(barred, target.backends)))
        return make_plan(self.handover.view, limited, require_all=require_all)

    def _passes(
        self, plan: Plan, runtimes: Mapping[str | None, Backend | None], feeds: Sequence[Values], *, patient: bool
    ) -> bool:
        """Try the segments that have not passed before, and record the outcomes."""
        pending: dict[int, Record] = {}
        for number, segment in enumerate(plan.placement.segments):
            runtime = runtimes.get(segment.backend, self.handover.fallback)
            if runtime is not None and (segment.backend or not self._fallback_fails(segment)):
                if not (record := self._record(runtime)).has_passed(segment.members, feeds):
                    pending[number] = record
        finder, clean = FaultFinder(self.handover, feeds, self.settings.threads), True
        for number, segment in enumerate(plan.placement.segments[: max(pending, default=-1) + 1]):
            if number not in pending and finder.advance(segment.members) is not None:
                continue
            record = pending.get(number) or self._record(runtimes.get(segment.backend) or self._fallback)
            failing = finder.find(_units(plan, segment.members), record.runtime, record.tolerance)
            for each in failing:
                culprits = each.culprits if patient else segment.members
                record.add_fault(each._replace(culprits=culprits), finder.feeds(each.window))
            if not failing and set(segment.members).isdisjoint(finder.unchecked):
                record.add_pass(segment.members, feeds)
            clean &= not failing
        for record in set(pending.values()):
            record.save()
        for op in (self.handover.view.ops[node] for node in finder.unchecked):
            self._tell(f"the {op.type} node '{op.name}' is not checked, as the reference runtime lacks it")
        return clean

    @property
    def _fallback(self) -> Backend:
        assert self.handover.fallback is not None  # eager PyTorch is its own reference, and lacks nothing
        return self.handover.fallback

    def _fallback_fails(self, segment: Segment) -> bool:
        """Whether the fallback gets a node of the segment wrong. It then runs unoptimised, as the reference."""
        if self.handover.fallback is None or not self.settings.check:
            return False
        return not self._record(self.handover.fallback).faults.keys().isdisjoint(segment.members)

    def _record(self, runtime: Backend) -> Record:
        if (identity := runtime.cache_identity()) not in self._records:
            tolerance = self.settings.tolerance or runtime.tolerance or Tolerance()
            folder = self.settings.reproducer
            fresh = self.settings.recheck or folder is not None
            self._records[identity] = Record(self.handover, runtime, tolerance, folder, fresh=fresh)
        return self._records[identity]

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            LOG.warning(printable(message))


class _Excluded(Support):
    def __init__(self, reasons: Mapping[Any, str]) -> None:
        self._reasons = reasons

    def check(self, op: Op) -> Verdict:
        return Verdict(op.node not in self._reasons, self._reasons.get(op.node, "nothing speaks against it"))


def _units(plan: Plan, members: Members) -> list[Members]:
    units = plan.placement.assignment.units
    return [units.members[unit] for unit in sorted({units.of[member] for member in members})]
