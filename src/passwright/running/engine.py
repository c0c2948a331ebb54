"""One model, made ready to run by its first call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from passwright.errors import InputError
from passwright.frontend import frontend_of
from passwright.planning.plan import Plan
from passwright.running.checking import Checker, Settings
from passwright.running.faults import Fault
from passwright.running.host import Host
from passwright.running.schedule import Schedule
from passwright.running.timing import tuned
from passwright.verification.harness import Values


def host_for(source: Any) -> Host:
    frontend = frontend_of(source)
    model = frontend.open(source, private=True)
    if frontend.name == "onnx":
        from passwright.running.onnx_host import OnnxHost

        return OnnxHost(model)
    from passwright.running.torch_host import ExportedHost

    return ExportedHost(model)


class Engine:
    """An input with a default is a constant until a feed overrides it, so there is a schedule for each such set."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self.host, self._settings = host, settings
        self._lock = threading.RLock()
        self._checkers: dict[frozenset[str], Checker] = {}
        self._schedules: dict[frozenset[str], Schedule] = {}
        self._latest: Schedule | None = None

    @property
    def plan(self) -> Plan:
        if self._latest is None:
            raise InputError("the plan is settled by the first inputs; call the runner, or its check(), first")
        return self._latest.plan

    @property
    def faults(self) -> list[Fault]:
        return list(dict.fromkeys(fault for checker in self._checkers.values() for fault in checker.faults))

    def __call__(self, given: object) -> Values:
        feed = self.host.feed(given)
        schedule = self.schedule(feed)
        return schedule.host.outputs(schedule(feed))

    def schedule(self, feed: Values) -> Schedule:
        overridden = self.host.overridden(feed)
        if overridden not in self._schedules:
            with self._lock:
                if overridden not in self._schedules:
                    self._settle([feed])
        return self._schedules[overridden]

    def check(self, given: Sequence[object]) -> None:
        groups: dict[frozenset[str], list[Values]] = {}
        for feed in map(self.host.feed, given):
            groups.setdefault(self.host.overridden(feed), []).append(feed)
        with self._lock:
            for feeds in groups.values():
                self._settle(feeds)

    def checker(self, feed: Values) -> Checker:
        if (overridden := self.host.overridden(feed)) not in self._checkers:
            self._checkers[overridden] = Checker(self.host.taking(overridden), self._settings)
        return self._checkers[overridden]

    def _settle(self, feeds: Sequence[Values]) -> None:
        checker = self.checker(feeds[0])
        schedule = checker.schedule(feeds, self._settings.target)
        if self._settings.tune:
            schedule = tuned(checker, schedule, feeds)
        self._latest = self._schedules[self.host.overridden(feeds[0])] = schedule
