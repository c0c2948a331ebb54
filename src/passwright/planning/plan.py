"""A plan: which nodes run where, in what order, and why."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passwright.errors import InputError
from passwright.files import StrPath
from passwright.planning import cuts, explain, schedule
from passwright.planning.assign import Assignment, Objection
from passwright.planning.explain import Gain
from passwright.planning.view import GraphView
from passwright.text import counted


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


class Stage(NamedTuple):
    """One step of the running order: a partition, or the fallback nodes between two."""

    backend: str | None
    members: list[int]
    """Numbers in the view."""


@dataclass(eq=False, repr=False)
class Plan:
    """What `partition` decided. It changes no model: `fuse` applies it."""

    _view: GraphView
    _slots: Sequence[int]
    _backends: Sequence[str]
    _objections: dict[int, Objection]
    _assignment: Assignment
    _stages: list[Stage] = field(init=False)

    def __post_init__(self) -> None:
        members: dict[int, list[int]] = {}
        for node, slot in enumerate(self._slots):
            members.setdefault(slot, []).append(node)
        self._stages = [Stage(self._backends[s // 2] if s % 2 else None, members[s]) for s in sorted(members)]

    @functools.cached_property
    def partitions(self) -> list[Partition]:
        """In running order."""
        return [
            Partition(stage.backend, tuple(node for member in stage.members for node in self._view.nodes(member)))
            for stage in self._stages
            if stage.backend
        ]

    @functools.cached_property
    def fallback(self) -> list[Refusal]:
        """Each node that no backend got, with the reason."""
        refused = ((self._view.ops[node], found) for node, found in self._objections.items())
        return [Refusal(op.node, op.name, op.type, found.reason) for op, found in refused]

    @property
    def coverage(self) -> float:
        """The share of the nodes that are in a partition."""
        return 1 - len(self._objections) / len(self._slots) if self._slots else 1.0

    @functools.cached_property
    def lower_bound(self) -> int:
        """No plan that puts each node on the same backend has fewer partitions."""
        lanes = [self._backends.index(self._backends[s // 2]) if s % 2 else schedule.FALLBACK for s in self._slots]
        return schedule.lower_bound(self._view.predecessors, lanes)

    @functools.cached_property
    def boundary_bytes(self) -> int:
        """An estimate of the bytes that enter and leave partitions in one run."""
        hops = ((flow, len(set(cuts.places(flow, self._slots))) - 1) for flow in self._view.flows())
        return sum(count * self._view.nbytes(flow.value) for flow, count in hops if count)

    def ranking(self) -> list[Gain]:
        """The ops to support next, best first, each found by planning again."""
        return list(self._ranking)

    def path_between(self, first: int, second: int) -> list[str]:
        """Names along a path that leaves one partition and enters the other, and so keeps them apart."""
        count = len(self.partitions)
        if not (0 <= first < count and 0 <= second < count):
            raise InputError(f"the plan has {counted(count, 'partition')}, numbered from 0")
        return [self._view.ops[node].name for node in self._path(*sorted((first, second)))]

    def explain(self, limit: int | None = None) -> str:
        """The plan in words. `limit` caps each list in it."""
        return explain.describe(self, limit)

    def save(self, path: StrPath) -> None:
        """Write the plan as JSON, for `load_plan`."""
        from passwright.planning.plan_files import save_plan

        save_plan(self, path)

    def __repr__(self) -> str:
        return f"<Plan: {explain.headline(self)}>"

    def _repr_html_(self) -> str:
        notebook = importlib.import_module("passwright.report.notebook")
        return str(notebook.plan_html(self))

    @functools.cached_property
    def _ranking(self) -> list[Gain]:
        return explain.rank(self._assignment, len(self.partitions))

    @functools.cached_property
    def _partition_stages(self) -> list[int]:
        return [number for number, stage in enumerate(self._stages) if stage.backend]

    def _path(self, first: int, second: int) -> list[int]:
        stages = self._stages[self._partition_stages[first] : self._partition_stages[second] + 1]
        return explain.separating_path(self._view.predecessors, [stage.members for stage in stages])

    def _check_fits(self, view: GraphView) -> None:
        if view.signature != self._view.signature:
            raise InputError("the plan was made for another graph; partition this model to get one that fits")
