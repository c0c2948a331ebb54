"""Timing plans against each other, and keeping partitions only where they win."""

import functools
from collections.abc import Sequence

from passwright.backends.device import Device
from passwright.base.stopwatch import SECONDS, race
from passwright.planning.assign import Target
from passwright.running.checking import Checker
from passwright.running.compiled_plan import CompiledPlan, CompiledSegment
from passwright.verification.executable import Chain, Executable, Values

_Barred = dict[str, list[int]]
"""By the name of a backend, the nodes to keep from it."""
_SLOWER = "the plan was measured to be faster without it"


class Timed(Executable):
    """A segment that is timed on its one call. It then lets go of its compiled code."""

    def __init__(self, compiled: CompiledSegment, rounds: int | None, seconds: float, *, compares: bool) -> None:
        self.segment, self.inputs = compiled.segment, compiled.inputs
        self._compiled, self._race = compiled, functools.partial(race, rounds=rounds, seconds=seconds)
        self._compares = compares and self.segment.backend is not None
        self.seconds = 0.0
        self.on_fallback: float | None = None
        """What a partition would take there, if it `compares`."""

    def __call__(self, feed: Values) -> Values:
        compiled = self._compiled
        del self._compiled
        if self._compares:
            self.seconds, self.on_fallback = self._race([lambda: compiled(feed), lambda: compiled.on_fallback(feed)])
        else:
            (self.seconds,) = self._race([lambda: compiled(feed)])
        return compiled(feed)


def segment_times(compiled: CompiledPlan, feed: Values, rounds: int | None = None) -> list[Timed]:
    """Time each segment, and each partition on the fallback too."""
    timed = [Timed(each, rounds, SECONDS / len(compiled.segments), compares=True) for each in compiled.segments]
    Chain(timed, ())(feed)
    return timed


def tuned(checker: Checker, target: Target[Device], whole: CompiledPlan, feeds: Sequence[Values]) -> CompiledPlan:
    """The fastest of the plan, the plan less its losing partitions, each backend alone, and the fallback alone.

    They are timed whole, as a cut also costs the fusions across it, which no partition's own time shows.
    """

    def without(nodes: _Barred) -> CompiledPlan:
        exclusions = {backend: dict.fromkeys(barred, _SLOWER) for backend, barred in nodes.items()}
        return checker.compile(feeds, target, exclusions) if nodes else whole

    def fastest() -> _Barred:
        names, everything = [each.name for each in target.backends], list(range(len(checker.handover.view.ops)))
        sole = [{other: everything for other in names if other != kept} for kept in (None, *names)]
        distinct: dict[str, tuple[_Barred, CompiledPlan]] = {}
        for choice in ({}, _losing(whole, feeds[0]), *sole):
            compiled = without(choice)
            distinct.setdefault(repr(compiled.plan.placement.segments), (choice, compiled))
        choices, plans = zip(*distinct.values())
        times = race([functools.partial(compiled, feeds[0]) for compiled in plans])
        return dict(choices[times.index(min(times))])

    return without(checker.remembered(fastest, target.backends, feeds[0], "tuning", whole.plan.placement.segments))


def _losing(compiled: CompiledPlan, feed: Values) -> _Barred:
    """The nodes of the partitions that are no faster than the fallback."""
    losing: _Barred = {}
    if len(compiled.segments) > 1:
        for each in segment_times(compiled, feed):
            if each.segment.backend and each.on_fallback is not None and each.on_fallback <= each.seconds:
                losing.setdefault(each.segment.backend, []).extend(each.segment.members)
    return losing
