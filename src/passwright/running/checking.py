"""Planning, checking each stage, and planning again without the nodes that fail."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from passwright.backends.base import Backend
from passwright.backends.child import CHILD
from passwright.planning.assign import Target
from passwright.planning.plan import Plan, Stage
from passwright.planning.planner import make_plan
from passwright.planning.support import Support, Verdict
from passwright.planning.view import Op
from passwright.running.faults import Fault, Record
from passwright.running.host import Host, Members
from passwright.running.narrowing import Examiner
from passwright.running.schedule import LOG, Schedule, Step
from passwright.targets import runtime_of
from passwright.text import printable
from passwright.verification.compare import Tolerance
from passwright.verification.harness import Values

_PATIENCE = 8
"""After this many plans, a partition that still fails goes to the fallback whole."""

Bars = Mapping[str, Mapping[int, str]]
"""By the name of a backend, the nodes that it must not have, with the reasons."""


@dataclass(frozen=True)
class Settings:
    """What the user asked of a runner."""

    target: Target
    require_all: bool = False
    threads: int | None = None
    check: bool = True
    recheck: bool = False
    tune: bool = False
    tolerance: Tolerance | None = None


class Checker:
    """Makes schedules for one model, and remembers what it found on the way."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self.host, self.settings = host, settings
        self._records: dict[str, Record] = {}
        self._ties, self._bars = host.ties(), host.bars()
        self._told: set[str] = set()

    @property
    def faults(self) -> list[Fault]:
        return [fault for record in self._records.values() for _, fault in sorted(record.faults.items())]

    def schedule(self, feeds: Sequence[Values], target: Target, bars: Bars | None = None) -> Schedule:
        runtimes: dict[str | None, Backend | None] = {each.name: runtime_of(each) for each in target.backends}
        try:
            plan, rounds = self._plan(target, bars or {}), 1
            while self.settings.check and not self._passes(plan, runtimes, feeds, patient=rounds < _PATIENCE):
                plan, rounds = self._plan(target, bars or {}), rounds + 1
        finally:
            CHILD.stop()
        for fault in self.faults:
            self._tell(str(fault))
        threads = self.settings.threads
        steps = [
            Step(self.host, stage, runtimes.get(stage.backend), threads, optimize=not self._fallback_fails(stage))
            for stage in plan._stages
        ]
        return Schedule(self.host, plan, steps)

    def _plan(self, target: Target, bars: Bars) -> Plan:
        def barred(backend: Support) -> Support:
            faults = self._record(runtime_of(backend)).faults if self.settings.check else {}
            reasons = {**bars.get(backend.name, {}), **self._bars, **{n: each.reason for n, each in faults.items()}}
            return backend & _Barred({self.host.view.ops[node].node: why for node, why in reasons.items()})

        backends, together = list(map(barred, target.backends)), [*target.together, *self._ties]
        limited = dataclasses.replace(target, backends=backends, together=together)
        return make_plan(self.host.view, limited, require_all=self.settings.require_all)

    def _passes(
        self, plan: Plan, runtimes: Mapping[str | None, Backend | None], feeds: Sequence[Values], *, patient: bool
    ) -> bool:
        """Try the stages that have not passed before, and record the outcomes."""
        pending: dict[int, Record] = {}
        for number, stage in enumerate(plan._stages):
            runtime = runtimes.get(stage.backend, self.host.fallback)
            if runtime is not None and (stage.backend or not self._fallback_fails(stage)):
                if not (record := self._record(runtime)).has_passed(stage.members, feeds):
                    pending[number] = record
        examiner, clean = Examiner(self.host, feeds, self.settings.threads), True
        for number, stage in enumerate(plan._stages[: max(pending, default=-1) + 1]):
            if number not in pending and examiner.advance(stage.members) is not None:
                continue
            record = pending.get(number) or self._record(runtimes.get(stage.backend) or self._fallback)
            convictions = examiner.examine(_units(plan, stage.members), record.runtime, record.tolerance)
            for conviction in convictions:
                culprits = conviction.culprits if patient else stage.members
                record.convict(conviction._replace(culprits=culprits), examiner.feeds(conviction.window))
            if not convictions and set(stage.members).isdisjoint(examiner.unchecked):
                record.acquit(stage.members, feeds)
            clean &= not convictions
        for record in set(pending.values()):
            record.save()
        for op in (self.host.view.ops[node] for node in examiner.unchecked):
            self._tell(f"the {op.type} node '{op.name}' is not checked, as the reference runtime lacks it")
        return clean

    @property
    def _fallback(self) -> Backend:
        assert self.host.fallback is not None  # eager PyTorch is its own reference, and lacks nothing
        return self.host.fallback

    def _fallback_fails(self, stage: Stage) -> bool:
        """If so it runs with its own optimisations off, which is the reference itself."""
        if self.host.fallback is None or not self.settings.check:
            return False
        return not self._record(self.host.fallback).faults.keys().isdisjoint(stage.members)

    def _record(self, runtime: Backend) -> Record:
        if (identity := runtime._identity()) not in self._records:
            tolerance = self.settings.tolerance or runtime.tolerance or Tolerance()
            self._records[identity] = Record(self.host, runtime, tolerance, fresh=self.settings.recheck)
        return self._records[identity]

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            LOG.warning(printable(message))


class _Barred(Support):
    def __init__(self, reasons: Mapping[Any, str]) -> None:
        self._reasons = reasons

    def check(self, op: Op) -> Verdict:
        return Verdict(op.node not in self._reasons, self._reasons.get(op.node, "nothing speaks against it"))


def _units(plan: Plan, members: Members) -> list[Members]:
    units = plan._assignment.units
    return [units.members[unit] for unit in sorted({units.of[member] for member in members})]
