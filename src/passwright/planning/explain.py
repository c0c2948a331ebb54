"""Why a plan is as it is, and what would make it smaller."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from passwright.planning.assign import Assignment
from passwright.planning.schedule import Edges
from passwright.text import byte_size, counted, printable

if TYPE_CHECKING:
    from passwright.planning.plan import Plan

_PAIRED = 12
"""Pairs are tried among this many of the most often refused ops, as each try plans the graph again."""


class Gain(NamedTuple):
    """What the plan would be if the first backend took these ops too."""

    ops: tuple[str, ...]
    partitions: int
    nodes: int
    """How many nodes would leave the fallback."""


def rank(assignment: Assignment, current: int) -> list[Gain]:
    """Single ops that lower the count, and pairs that do better together than the sum of their parts."""
    blocked: dict[frozenset[str], list[int]] = {}
    for node, found in assignment.objections.items():
        if found.missing:
            blocked.setdefault(found.missing, []).append(node)
    frequency = Counter(op for missing, nodes in blocked.items() for op in sorted(missing) * len(nodes))

    def gain(*ops: str) -> Gain:
        freed = [node for missing, nodes in blocked.items() if missing.issubset(ops) for node in nodes]
        lanes = list(assignment.lanes)
        for node in freed:
            lanes[assignment.units.of[node]] = 0
        return Gain(ops, len(assignment.scheduled(lanes)[1].partitions), len(freed))

    if current <= 1:
        return []
    singles = {op: gain(op) for op in frequency}
    saved = {op: max(0, current - single.partitions) for op, single in singles.items()}
    pairs = [gain(*pair) for pair in itertools.combinations(sorted(op for op, _ in frequency.most_common(_PAIRED)), 2)]
    gains = [single for op, single in singles.items() if saved[op]]
    gains += [pair for pair in pairs if current - pair.partitions > sum(saved[op] for op in pair.ops)]
    return sorted(gains, key=lambda each: ((each.partitions - current) / len(each.ops), len(each.ops), each.ops))


def separating_path(predecessors: Edges, stages: Sequence[Sequence[int]]) -> list[int]:
    """A shortest path from the first stage to the last through one in between; empty if there is none."""
    start = set(stages[0])
    routes: dict[int, tuple[int, int]] = dict.fromkeys(start, (0, -1))
    for node in itertools.chain.from_iterable(stages[1:-1]):
        if reached := [(routes[other][0] + 1, other) for other in predecessors[node] if other in routes]:
            routes[node] = min(reached)
    ends = [(routes[b][0], a, b) for a in stages[-1] for b in predecessors[a] if b in routes and b not in start]
    if not ends:
        return []
    path = list(min(ends)[1:])
    while path[-1] not in start:
        path.append(routes[path[-1]][1])
    return path[::-1]


def headline(plan: Plan) -> str:
    count, backends = len(plan.partitions), dict.fromkeys(part.backend for part in plan.partitions)
    where = f" on {', '.join(backends)}" if backends else ""
    bound = f" (lower bound {plan.lower_bound})" if len(backends) > 1 else ""
    covered = len(plan._slots) - len(plan.fallback)
    return f"{counted(count, 'partition')}{where}{bound}, with {covered:,} of {counted(len(plan._slots), 'node')}"


def describe(plan: Plan, limit: int | None) -> str:
    lines = [f"{headline(plan)}; about {byte_size(plan.boundary_bytes)} cross boundaries"]
    reasons: dict[str, list[str]] = {}
    for refusal in plan.fallback:
        said = refusal.reason if refusal.op in refusal.reason else f"{refusal.op}: {refusal.reason}"
        reasons.setdefault(said, []).append(refusal.name)
    refused = sorted(reasons.items(), key=lambda item: -len(item[1]))
    gains = plan.ranking()
    for title, rows, count in (
        ("Partitions", _partition_rows(plan), len(plan.partitions)),
        ("On the fallback", (f"{why}: {_listed(nodes, limit and 2)}" for why, nodes in refused), len(refused)),
        ("Support next", (advice(gain, len(plan.partitions)) for gain in gains), len(gains)),
    ):
        if count:
            lines += ["", f"{title}:", *(f"  {row}" for row in itertools.islice(rows, limit))]
        if limit is not None and count > limit:
            lines.append(f"  ... and {count - limit:,} more")
    return "\n".join(map(printable, lines))


def advice(gain: Gain, current: int) -> str:
    return f"support {' and '.join(gain.ops)} and {current:,} partitions become {gain.partitions:,}"


def _partition_rows(plan: Plan) -> Iterator[str]:
    ops = plan._view.ops
    for number, partition in enumerate(plan.partitions):
        row = f"{number}: {counted(len(partition.nodes), 'node')} on {partition.backend}"
        if number + 1 < len(plan.partitions) and (path := plan._path(number, number + 1)):
            between = [f"{ops[node].type} '{ops[node].name}'" for node in path[1:-1]]
            row += f", kept from the next by {_listed(between, 3)}"
        yield row


def _listed(items: Sequence[str], limit: int | None) -> str:
    if limit is None or len(items) <= limit:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit:,} more"
