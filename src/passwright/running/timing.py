"""Timing plans against each other, and keeping partitions only where they win."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passwright.backends import cache
from passwright.backends.targets import runtime_of
from passwright.base.stopwatch import SECONDS, race
from passwright.planning.assign import Target
from passwright.running.checking import Checker, Exclusions
from passwright.running.compiled_plan import CompiledPlan, Step
from passwright.verification.harness import Values

_SLOWER = "the plan was measured to be faster without it"


class StepTime(NamedTuple):
    step: Step
    seconds: float
    on_fallback: float | None
    """What a partition would take there. None for the fallback's own steps."""


def step_times(compiled: CompiledPlan, feed: Values, rounds: int | None = None) -> list[StepTime]:
    times = []

    def measure(step: Step, inputs: Values) -> None:
        ways = [functools.partial(step, inputs), functools.partial(step.on_fallback, inputs)]
        own, *other = race(ways if step.stage.backend else ways[:1], rounds, SECONDS / len(compiled.steps))
        times.append(StepTime(step, own, next(iter(other), None)))

    compiled(feed, measure)
    return times


def tuned(checker: Checker, target: Target, whole: CompiledPlan, feeds: Sequence[Values]) -> CompiledPlan:
    """The fastest of the plan, the plan less its losing partitions, each backend alone, and the fallback alone.

    They are timed whole, as a cut also costs the fusions across it, which no partition's own time shows.
    """
    handover = checker.handover
    runtimes = [runtime_of(backend) for backend in target.backends]
    shapes = {name: np.shape(value) for name, value in handover.arrays(feeds[0]).items()}
    identities = [runtime.cache_identity() for runtime in runtimes]
    key = cache.key(
        "tuning", handover.harness.digest(), identities, whole.plan.placement.stages, shapes, checker.settings.threads
    )
    cached = all(runtime.version is not None for runtime in runtimes)

    def without(nodes: dict[str, list[int]]) -> CompiledPlan:
        exclusions: Exclusions = {backend: dict.fromkeys(barred, _SLOWER) for backend, barred in nodes.items()}
        return checker.compile(feeds, target, exclusions) if nodes else whole

    if cached and not checker.settings.recheck and (choice := cache.load(key)) is not None:
        return without(choice)
    names, everything = [backend.name for backend in target.backends], list(range(len(handover.view.ops)))
    losing: dict[str, list[int]] = {}
    for step, seconds, on_fallback in step_times(whole, feeds[0]) if len(whole.steps) > 1 else ():
        if step.stage.backend and on_fallback is not None and on_fallback <= seconds:
            losing.setdefault(step.stage.backend, []).extend(step.stage.members)
    sole = [{other: everything for other in names if other != kept} for kept in (None, *names)]
    candidates: dict[str, tuple[dict[str, list[int]], CompiledPlan]] = {}
    for choice in ({}, losing, *sole):
        compiled = without(choice)
        candidates.setdefault(repr(compiled.plan.placement.stages), (choice, compiled))
    entries = list(candidates.values())
    times = race([functools.partial(compiled, feeds[0]) for _, compiled in entries])
    choice, compiled = entries[times.index(min(times))]
    if cached:
        cache.store(key, choice)
    return compiled
