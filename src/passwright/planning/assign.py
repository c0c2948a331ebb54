"""Ask the backends: which one takes each node, and if none does, why not."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.planning.costs import Costs
from passwright.planning.scheduling import aims, schedule
from passwright.planning.scheduling.groups import Units, contract, find_groups
from passwright.planning.scheduling.schedule import FALLBACK, Schedule
from passwright.planning.support import Support, modules, names
from passwright.planning.view import GraphView, Op

AIMS = ("partitions", "latency")

_S = TypeVar("_S", bound=Support, covariant=True)
_Other = TypeVar("_Other", bound=Support)


class Objection(NamedTuple):
    """Why a node stays on the fallback."""

    reason: str
    missing: frozenset[str] = frozenset()
    """The op types that the first backend would have to take for it to move. Empty where none would do."""


@dataclass(frozen=True)
class Target(Generic[_S]):
    """The backends to plan for, by priority, and the user's demands on the plan."""

    backends: Sequence[_S]
    pin: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    together: Sequence[Sequence[str]] = ()
    min_size: int = 1
    minimize: str | None = None
    """One of `AIMS`. With None, each node goes to the first backend that takes it."""
    costs: Costs | None = None
    """What "latency" is minimised by."""

    def __post_init__(self) -> None:
        if self.min_size < 1:
            raise InputError(f"the least size of a partition must be 1 or more, not {self.min_size}")
        if self.minimize not in (None, *AIMS):
            raise InputError(f"a plan can minimize {' or '.join(map(repr, AIMS))}, not {self.minimize!r}")

    def with_backends(self, backends: Sequence[_Other]) -> Target[_Other]:
        """The same demands, on other backends."""
        return Target(backends, self.pin, self.exclude, self.together, self.min_size, self.minimize, self.costs)

    def bind(self, view: GraphView) -> Target[Support]:
        """The target with backends that can answer for the nodes of this model."""
        return self.with_backends([backend.for_model(view) for backend in self.backends])

    def lane_for(self, ops: Sequence[Op]) -> int:
        """The first backend that takes all of these, or FALLBACK. The target must be bound."""
        for lane, backend in enumerate(self.backends):
            if not any(objection(backend, op) for op in ops):
                return lane
        return FALLBACK


def objection(backend: Support, op: Op) -> Objection | None:
    """Why the backend can't have the node, counting what is inside it; None if it can."""
    if barred := op.barred():
        return Objection(barred)
    verdict = backend.check(op)
    inner = list(op.nested_ops())
    if not backend.lists_op(op):
        inner += op.called_ops()
    if not inner:
        return None if verdict else Objection(verdict.reason, frozenset((op.type,)))
    refused = [] if verdict else [(op.type, verdict.reason)]
    refused += [(each.type, f"inside it, {said.reason}") for each in inner if not (said := backend.check(each))]
    return Objection(refused[0][1], frozenset(op_type for op_type, _ in refused)) if refused else None


class Scheduled(NamedTuple):
    lanes: list[int]
    """For each unit."""
    schedule: Schedule


@dataclass
class Assignment:
    """The first lane that takes each unit, and an objection for each node that none takes."""

    units: Units
    lanes: list[int]
    objections: dict[int, Objection]
    min_size: int = 1
    minimize: str | None = None
    find_options: Callable[[], list[list[int]]] | None = None
    """None for a plan from a file, whose backends are not at hand."""
    require_all: bool = False
    pinned: set[int] = field(default_factory=set)
    """Their partitions stay, however small."""
    passed_over: dict[int, Objection] = field(default_factory=dict)
    """Why the first backend does not have each node that only later ones take."""

    @functools.cached_property
    def options(self) -> list[list[int]]:
        """For each unit, all the lanes that take it. Only this asks the backends behind the first that does."""
        assert self.find_options is not None
        return self.find_options()

    def is_held(self, unit: int) -> bool:
        """Whether no aim may send it to the fallback."""
        return self.require_all or unit in self.pinned

    def candidates(self, options: aims.LaneOptions) -> Iterator[Scheduled]:
        """The plan by priority, one with few partitions, and each backend alone with the fallback."""
        preferred = [next(iter(lanes), FALLBACK) for lanes in options]
        yield self.scheduled(preferred)
        if len(used := sorted({lane for lanes in options for lane in lanes})) > 1:
            few = aims.few_partitions(self.units.predecessors, options)
            placed = [few.partitions[slot // 2] if slot % 2 else FALLBACK for slot in few.slots]
            yield self.scheduled(placed) if self.undersized(few.slots) else Scheduled(placed, few)
            others = [lane if self.is_held(unit) else FALLBACK for unit, lane in enumerate(preferred)]
            for only in used:
                yield self.scheduled([only if only in lanes else other for lanes, other in zip(options, others)])

    def chosen(self, minimize: str | None, freed: Collection[int] = ()) -> Scheduled:
        """The plan by priority, or that with the fewest partitions and then the fewest units on the fallback.

        The first backend is supposed to take the `freed` units too.
        """
        if minimize != "partitions":
            return self.scheduled([0 if unit in freed else lane for unit, lane in enumerate(self.lanes)])
        options = [[0, *lanes] if unit in freed else lanes for unit, lanes in enumerate(self.options)]
        plans = self.candidates(options)
        return min(plans, key=lambda each: (len(each.schedule.partitions) or math.inf, each.lanes.count(FALLBACK)))

    def scheduled(self, lanes: Sequence[int]) -> Scheduled:
        """The earliest schedule, once partitions below the minimum size have gone to the fallback."""
        kept = list(lanes)
        while small := self.undersized((found := schedule.earliest(self.units.predecessors, kept)).slots):
            for unit in small:
                kept[unit] = FALLBACK
        return Scheduled(kept, found)

    def undersized(self, slots: Sequence[int]) -> list[int]:
        if self.min_size <= 1:
            return []
        sizes = Counter(slots[unit] for unit in self.units.of)
        small = {slot for slot, size in sizes.items() if slot % 2 and size < self.min_size}
        small -= {slots[unit] for unit in self.pinned}
        return [unit for unit, slot in enumerate(slots) if slot in small]

    def worth_lowering(self, offers: Mapping[int, int]) -> set[int]:
        """Of the refused nodes that a rewrite could put in the offered lane, those that a smaller plan needs."""
        by_unit = {}
        for unit in {self.units.of[node] for node in offers}:
            refused = [node for node in self.units.members[unit] if self.objections[node].missing]
            if offered := [offers[node] for node in refused if node in offers]:
                by_unit[unit] = offered[0]
        chosen = schedule.worth_moving(self.units.predecessors, self.lanes, by_unit)
        return {node for node in offers if self.units.of[node] in chosen}


def assign(view: GraphView, target: Target[Support]) -> Assignment:
    """Give each unit to the first backend that takes all of it. The target must be bound to the view."""
    chains = [chain for backend in target.backends for chain in backend.op_chains()]
    units = contract(view.predecessors, find_groups(view, [*chains, *target.together]))
    excluded = {node: pattern for pattern in target.exclude for node in _selected(view, pattern)}
    pinned = {node: _lane(target, name) for pattern, name in target.pin.items() for node in _selected(view, pattern)}

    def objection_to(node: int, lane: int) -> Objection | None:
        if node in excluded:
            return Objection(f"excluded by '{excluded[node]}'")
        if pinned.get(node, lane) != lane:
            return Objection("its group is pinned to another backend")
        return objection(target.backends[lane], view.ops[node])

    def refusals(members: Sequence[int], lane: int) -> list[tuple[int, Objection]]:
        return [(node, found) for node in members if (found := objection_to(node, lane))]

    def find_options() -> list[list[int]]:
        options: list[list[int]] = []
        for unit, (members, first) in enumerate(zip(units.members, assignment.lanes)):
            if first == FALLBACK:
                options.append([])
            elif unit in assignment.pinned:
                options.append([first])
            else:
                later = range(first + 1, len(target.backends))
                options.append([first, *(lane for lane in later if not refusals(members, lane))])
        return options

    assignment = Assignment(units, [], {}, target.min_size, target.minimize, find_options)
    for unit, members in enumerate(units.members):
        pins = [pinned[node] for node in members if node in pinned] if pinned else []
        taker, refused = FALLBACK, {}
        for lane in pins[:1] or range(len(target.backends)):
            if not (found := refusals(members, lane)):
                taker = lane
                break
            refused[lane] = found
        assignment.lanes.append(taker)
        if pins and refused:
            node, why = refused[pins[0]][0]
            backend = target.backends[pins[0]].name
            raise InputError(f"'{view.ops[node].name}' can't be pinned to {backend}: {why.reason}")
        if pins:
            assignment.pinned.add(unit)
        elif taker == FALLBACK:
            assignment.objections.update(_explained(view, target, members, refused))
        elif refused:
            assignment.passed_over.update(_explained(view, target, members, refused))
    return assignment


def _explained(
    view: GraphView, target: Target[Support], members: Sequence[int], refusals: dict[int, list[tuple[int, Objection]]]
) -> Iterable[tuple[int, Objection]]:
    if len(members) == len(target.backends) == 1:
        return refusals[0]
    needed = [found.missing for _, found in refusals[0]]
    missing = frozenset().union(*needed) if all(needed) else frozenset()
    own = {lane: dict(refused) for lane, refused in refusals.items()}

    def reason(node: int, lane: int) -> str:
        culprit, found = (node, own[lane][node]) if node in own[lane] else refusals[lane][0]
        said = found.reason if culprit == node else f"it stays with '{view.ops[culprit].name}': {found.reason}"
        return f"{target.backends[lane].name}: {said}" if len(target.backends) > 1 else said

    return [(node, Objection("; ".join(reason(node, lane) for lane in refusals), missing)) for node in members]


def _selected(view: GraphView, pattern: str) -> list[int]:
    rule = names(pattern) | modules(pattern)
    nodes = [node for node, op in enumerate(view.ops) if rule.check(op)]
    if not nodes:
        hint = suggestion(pattern, (op.name for op in view.ops[:5000]))
        raise InputError(f"no node's name or source module matches '{pattern}'{hint}")
    return nodes


def _lane(target: Target[Support], name: str) -> int:
    known = [backend.name for backend in target.backends]
    if name not in known:
        raise InputError(f"cannot pin to '{name}': the backends are {', '.join(known)}")
    return known.index(name)
