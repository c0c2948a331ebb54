"""Preparing a model for running, on its first call."""

import dataclasses
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from passwright.backends.handover import Handover
from passwright.base.errors import InputError
from passwright.frontend.interface import frontend_of
from passwright.planning.plan import Plan
from passwright.running.checking import Checker, Settings
from passwright.running.compiled_plan import CompiledPlan
from passwright.running.costs import measured_costs
from passwright.running.faults import Fault, magnitudes
from passwright.running.timing import tuned
from passwright.verification.executable import Values
from passwright.verification.harness import Harness
from passwright.verification.inputs.stated_ranges import check_in_range
from passwright.verification.sequences.state import State


def harness_for(source: Any, *, trust: bool = False) -> Harness:
    frontend = frontend_of(source)
    return frontend.harness(frontend.open(source, private=True, trust=trust))


def handover_for(harness: Harness) -> Handover:
    if harness.view.ir == "onnx":
        return Handover(harness)
    from passwright.backends.torch_handover import TorchHandover

    return TorchHandover(harness)


class Engine:
    """Plans and runs one model. Defaults are constants, so each set of overridden ones has its own plan."""

    def __init__(self, harness: Harness, settings: Settings) -> None:
        self.harness, self._settings = harness, settings
        self._defaults = frozenset(spec.name for spec in harness.inputs if spec.default)
        self._ranges = harness.stated_ranges()
        self._lock = threading.RLock()
        self._checkers: dict[frozenset[str], Checker] = {}
        self._plans: dict[frozenset[str], CompiledPlan] = {}
        self._latest: CompiledPlan | None = None
        self._checked: set[Hashable] = set()
        self._rounds = settings.check and any(each.runtime.precision for each in settings.target.backends)
        self.checker({})  # a model that can't run is refused now

    @property
    def plan(self) -> Plan:
        if self._latest is None:
            raise InputError("the plan is settled by the first inputs; call the runner, or its check(), first")
        return self._latest.plan

    @property
    def faults(self) -> list[Fault]:
        return list(dict.fromkeys(fault for checker in self._checkers.values() for fault in checker.faults))

    @property
    def emulated(self) -> list[str]:
        """The names of its backends that run on an emulator."""
        devices = self._settings.target.backends
        return [each.name for each in devices if each.toolchain and each.toolchain.runs_on == "emulator"]

    def __call__(self, given: object) -> Values:
        compiled, arguments = self.prepared(given)
        return compiled.handover.harness.results(compiled(arguments))

    def state(self, pairs: Mapping[str, str]) -> State | None:
        return self.harness.state(pairs)

    def close(self) -> None:
        """Do nothing: an engine holds only memory."""

    def prepared(self, given: object) -> tuple[CompiledPlan, Values]:
        """The plan for a feed, checked on it if it is the first of its kind, and the values to call it with."""
        feed = self.harness.feed(given)
        check_in_range(feed, self._ranges)
        if (kind := self._kind(feed)) not in self._checked:
            with self._lock:
                if kind not in self._checked:
                    self._settle([feed])
        compiled = self._plans[self._defaults.intersection(feed)]
        return compiled, compiled.handover.harness.arguments(feed)

    def check(self, given: Sequence[object]) -> None:
        groups: dict[frozenset[str], list[Values]] = {}
        for feed in map(self.harness.feed, given):
            groups.setdefault(self._defaults.intersection(feed), []).append(feed)
        with self._lock:
            for feeds in groups.values():
                self._settle(feeds)

    def checker(self, feed: Values) -> Checker:
        if (overridden := self._defaults.intersection(feed)) not in self._checkers:
            self._checkers[overridden] = Checker(handover_for(self.harness.in_groups(overridden)), self._settings)
        return self._checkers[overridden]

    def _kind(self, feed: Values) -> Hashable:
        """Equal for feeds that one check vouches for."""
        overridden = self._defaults.intersection(feed)
        if not self._rounds:
            return overridden
        return overridden, magnitudes(self.checker(feed).handover.arrays(feed))

    def _settle(self, feeds: Sequence[Values]) -> None:
        checker = self.checker(feeds[0])
        arguments = list(map(checker.handover.harness.arguments, feeds))
        target = self._settings.target
        if target.minimize == "latency":
            target = dataclasses.replace(target, costs=measured_costs(checker, arguments))
        compiled = checker.compile(arguments, target)
        # A mixed plan was only predicted to win, where the plain ones were measured whole.
        were_timed = (each.has_runtime and not each.speed.gflops for each in target.backends)
        is_measured = target.costs is not None and all(were_timed)
        is_free = not (target.pin or self._settings.require_all)
        if self._settings.tune or (is_measured and is_free and len(compiled.segments) > 1):
            compiled = tuned(checker, target, compiled, arguments)
        self._latest = self._plans[self._defaults.intersection(feeds[0])] = compiled
        self._checked.update(map(self._kind, feeds))
