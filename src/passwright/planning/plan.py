"""A plan: which nodes run where, in what order, and why."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passwright.base.display import Displayable
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.wording import counted, printable
from passwright.planning import explain
from passwright.planning.placement import Placement
from passwright.planning.plan_files import Placements, save_plan
from passwright.planning.ranking import Gain


@dataclass(frozen=True, eq=False)
class Partition:
    """Nodes that run together on one backend."""

    backend: str
    nodes: tuple[Any, ...]
    """The IR's own nodes, in running order. Constants are left out: they belong to whoever uses them."""

    def __repr__(self) -> str:
        return f"<Partition of {counted(len(self.nodes), 'node')} on {self.backend}>"


class Refusal(NamedTuple):
    """A node that stays on the fallback."""

    node: Any
    name: str
    op: str
    reason: str


@dataclass(eq=False, repr=False)
class Plan(Displayable):
    """What `partition` decided. It changes no model: `fuse` applies it."""

    placement: Placement
    """The same by the numbers of the nodes, for fusing, running and reporting."""
    inner: Mapping[str, "Plan"] = field(default_factory=dict)
    """By the name of each body that has partitions, the plan for it. Its node is on the fallback."""

    @functools.cached_property
    def partitions(self) -> list[Partition]:
        """In running order, and then those inside bodies."""
        view, own = self.placement.view, []
        for backend, members in self.placement.segments:
            if backend:
                own.append(Partition(backend, tuple(node for member in members for node in view.nodes(member))))
        return own + [partition for plan in self.inner.values() for partition in plan.partitions]

    @functools.cached_property
    def fallback(self) -> list[Refusal]:
        """Each node that no backend got, with the reason."""
        refused = ((self.placement.view.ops[node], found) for node, found in self.placement.objections.items())
        return [Refusal(op.node, op.name, op.type, found.reason) for op, found in refused]

    @property
    def coverage(self) -> float:
        """The share of the nodes that are in a partition."""
        return 1 - len(self.placement.objections) / len(self.placement.slots) if self.placement.slots else 1.0

    @property
    def lower_bound(self) -> int:
        """No plan that puts each node on the same backend has fewer partitions."""
        return self.placement.lower_bound

    @property
    def boundary_bytes(self) -> int:
        """An estimate of the bytes that enter and leave partitions in one run."""
        return self.placement.boundary_bytes

    @property
    def predicted_seconds(self) -> float | None:
        """How long one run should take, for a plan that minimises latency."""
        return self.placement.predicted_seconds

    def ranking(self) -> list[Gain]:
        """The ops to support next, best first, each found by planning again."""
        return list(self.placement.ranking)

    def path_between(self, first: int, second: int) -> list[str]:
        """Names along a path that leaves one partition and enters the other, and so keeps them apart."""
        count = len(self.placement.partition_segments)
        if not (0 <= first < count and 0 <= second < count):
            raise InputError(f"the plan has {counted(count, 'partition')}, numbered from 0")
        return [self.placement.view.ops[node].name for node in self.placement.path_between(*sorted((first, second)))]

    def explain(self, limit: int | None = None) -> str:
        """The plan in words. `limit` caps each list in it."""
        inner = (f"Inside {printable(name)}: {plan.explain(limit)}" for name, plan in self.inner.items())
        return "\n\n".join([explain.describe(self.placement, limit), *inner])

    def save(self, path: StrPath) -> None:
        """Write the plan as JSON, for `load_plan`."""
        save_plan(_placements(self), path)

    def __repr__(self) -> str:
        return f"<Plan: {explain.headline(self.placement)}>"


def _placements(plan: Plan) -> Placements:
    return Placements(plan.placement, {name: _placements(each) for name, each in plan.inner.items()})


def plan_from(placements: Placements) -> Plan:
    return Plan(placements.own, {name: plan_from(each) for name, each in placements.inner.items()})
