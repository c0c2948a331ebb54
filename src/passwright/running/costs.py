"""Measuring what each node of a model costs on each backend."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.base.progress import report_progress
from passwright.base.stopwatch import race
from passwright.planning.assign import Target
from passwright.planning.costs import Costs
from passwright.planning.placement import Segment
from passwright.planning.scheduling.groups import Units
from passwright.planning.support import ops
from passwright.planning.view import OUTSIDE, GraphView
from passwright.running.checking import Checker
from passwright.running.compiled_plan import CompiledPlan, CompiledSegment
from passwright.running.timing import Timed
from passwright.verification.executable import Chain, Values

_RUNS = 16
"""The model is timed in about this many runs of nodes. Within a run, the time is shared out by estimated work."""
_ROUNDS = 5


def measured_costs(checker: Checker, feeds: Sequence[Values]) -> Costs:
    """A backend whose table gives a throughput is taken at its word. Any other table costs what the fallback does."""
    handover, backends = checker.handover, checker.settings.target.backends
    running = [each for each in backends if each.has_runtime and each.speed.gflops is None]
    alone = [_alone(checker, each, feeds) for each in (Device(ops()), *running)]
    calibrate = functools.partial(_calibrated, checker, running, alone, feeds[0])
    times = checker.remembered(calibrate, running, feeds[0], "costs", [each.plan.placement.segments for each in alone])

    def seconds(backend: Device) -> Sequence[float]:
        if (gflops := backend.speed.gflops) is not None:
            return [handover.view.work(node) / (gflops * 1e9) for node in range(len(handover.view.ops))]
        return list(times[running.index(backend) + 1 if backend in running else 0])

    return Costs([*map(seconds, backends), times[0]], [each.speed for each in backends])


def fallback_seconds(checker: Checker, feed: Values) -> list[float]:
    """The time of each node on the fallback. Only a part of the model is in memory at once."""
    return _shared_out(checker, _alone(checker, Device(ops()), [feed]), None, feed)


def _alone(checker: Checker, backend: Device, feeds: Sequence[Values]) -> CompiledPlan:
    return checker.compile(feeds, Target([backend], together=checker.settings.target.together), require_all=False)


def _calibrated(
    checker: Checker, backends: Sequence[Device], alone: Sequence[CompiledPlan], feed: Values
) -> list[list[float]]:
    """For the fallback and then each backend. Runs lose the fusions between them, so they are scaled to the whole."""
    report_progress("timing each backend")
    view, wholes = checker.handover.view, race([functools.partial(each, feed) for each in alone])
    shares = _shared_out(checker, alone[0], None, feed)
    times = [[each * wholes[0] / (sum(shares) or 1) for each in shares]]
    for backend, compiled, whole in zip(backends, alone[1:], wholes[1:]):
        placement, runtime, fallback = compiled.plan.placement, backend.runtime, checker.handover.fallback
        is_fallback = fallback is not None and runtime.cache_identity() == fallback.cache_identity()
        shares = times[0] if is_fallback else _shared_out(checker, compiled, runtime, feed)
        own = [0.0 if node in placement.objections else share for node, share in enumerate(shares)]
        rest = Costs([[0.0] * len(own), times[0]], [backend.speed]).predicted(
            placement.slots, [0] * len(placement.backends), view.flows(), view.nbytes
        )
        scale = max(whole - rest, 0) / (sum(own) or 1)
        times.append([math.inf if node in placement.objections else each * scale for node, each in enumerate(own)])
    return times


def _shared_out(checker: Checker, compiled: CompiledPlan, runtime: Backend | None, feed: Values) -> list[float]:
    """The time of each node: that of its run of nodes, shared out by estimated work."""
    handover, threads = checker.handover, checker.settings.threads
    work = [handover.view.work(node) for node in range(len(handover.view.ops))]
    runs = (CompiledSegment(handover, run, runtime if run.backend else None, threads) for run in _runs(compiled, work))
    timed = [Timed(run, _ROUNDS, math.inf, compares=False) for run in runs if run.outputs]
    Chain(timed, ())(feed)
    seconds = [0.0] * len(work)
    for each in timed:
        total = sum(work[node] for node in each.segment.members) or 1
        for node in each.segment.members:
            seconds[node] = each.seconds * work[node] / total
    return seconds


def _runs(compiled: CompiledPlan, work: Sequence[int]) -> Iterator[Segment]:
    """Cut each segment into runs of nodes, balanced both by count and by estimated work, as that may be off."""
    units, total = compiled.plan.placement.assignment.units, sum(work) or 1
    fixed = _on_weights_alone(compiled.handover.view, units)
    for backend, members in compiled.plan.placement.segments:
        inside = _inseparable(units, {units.of[node] for node in members}, fixed)
        done = itertools.accumulate(sum(work[node] / total + 1 / len(work) for node in each) for each in inside)
        for _, run in itertools.groupby(zip(done, inside), lambda pair: int(pair[0] * _RUNS / 2)):
            yield Segment(backend, sorted(node for _, each in run for node in each))


def _on_weights_alone(view: GraphView, units: Units) -> set[int]:
    readers = (node for flow in view.flows() if flow.producer == OUTSIDE for node in flow.consumers)
    fixed = set(range(len(units.members))) - {units.of[node] for node in readers if node != OUTSIDE}
    for unit, before in enumerate(units.predecessors):
        if not fixed.issuperset(before):
            fixed.discard(unit)
    return fixed


def _inseparable(units: Units, segment: set[int], fixed: set[int]) -> list[list[int]]:
    """The nodes of each unit, in order, with the fixed units that it is the first to read.

    A runtime folds those and packs the result. Across a cut it would be an input, which takes several times as long.
    """
    first_reader: dict[int, int] = {}
    nodes: dict[int, list[int]] = {}
    for unit in sorted(segment, reverse=True):
        place = first_reader.get(unit, unit)
        nodes.setdefault(place, []).extend(units.members[unit])
        for other in fixed.intersection(units.predecessors[unit]):
            first_reader[other] = min(place, first_reader.get(other, place))
    return [nodes[place] for place in sorted(nodes)]
