"""Which ops a backend should support next."""

import itertools
from collections import Counter
from typing import NamedTuple

from passwright.planning.assign import Assignment

_PAIRED = 12
"""Pairs are tried among this many of the most often refused ops, as each try plans the graph again."""


class Gain(NamedTuple):
    """What the plan would be if the first backend took these ops too."""

    ops: tuple[str, ...]
    partitions: int
    nodes: int
    """How many nodes would move to it."""


def rank(assignment: Assignment, current: int) -> list[Gain]:
    """Rank unsupported ops by the partitions that supporting them would save.

    A pair of ops is listed if it saves more than the two do by themselves.
    """
    blocked: dict[frozenset[str], list[int]] = {}
    for node, found in (assignment.objections | assignment.passed_over).items():
        if found.missing:
            blocked.setdefault(found.missing, []).append(node)
    frequency = Counter(op for missing, nodes in blocked.items() for op in sorted(missing) * len(nodes))

    def gain(*ops: str) -> Gain:
        freed = [node for missing, nodes in blocked.items() if missing.issubset(ops) for node in nodes]
        plan = assignment.chosen(assignment.minimize, {assignment.units.of[node] for node in freed})
        return Gain(ops, len(plan.schedule.partitions), len(freed))

    if current <= 1 or assignment.minimize == "latency":  # that does not go by the count
        return []
    singles = {op: gain(op) for op in frequency}
    saved = {op: max(0, current - single.partitions) for op, single in singles.items()}
    pairs = [gain(*pair) for pair in itertools.combinations(sorted(op for op, _ in frequency.most_common(_PAIRED)), 2)]
    gains = [single for op, single in singles.items() if saved[op]]
    gains += [pair for pair in pairs if current - pair.partitions > sum(saved[op] for op in pair.ops)]
    return sorted(gains, key=lambda each: ((each.partitions - current) / len(each.ops), len(each.ops), each.ops))
