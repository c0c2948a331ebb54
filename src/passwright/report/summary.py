"""All that a command found out, for the terminal, `--json` and `--report` to show."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passwright.api.outcome import Outcome
from passwright.passes.instrument import Step
from passwright.planning import explain
from passwright.planning.plan import Plan


class PassRow(NamedTuple):
    """One pass or rule, over all its runs."""

    name: str
    changes: int
    """The runs that changed the model or, for a rule, its rewrites."""
    seconds: float | None
    """None for a rule: rules run together, and are timed together."""


@dataclass
class Summary:
    """An outcome, with the details that follow it."""

    outcome: Outcome
    input: str | None
    output: str | None = None
    """None if no model was written."""
    ops_before: Counter[str] = field(default_factory=Counter)
    ops_after: Counter[str] | None = None
    """None if no pass ran to the end."""
    passes: list[PassRow] = field(default_factory=list)
    reproducer: str | None = None
    others: dict[str, Summary] = field(default_factory=dict)
    """Those of the job's further graphs, by name."""
    why: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each rule that was asked about, the reason that it left each node alone."""

    @property
    def notes(self) -> list[str]:
        """Those of all graphs, each once."""
        own = self.outcome.notes
        others = (f"{name}: {note}" for name, each in self.others.items() for note in each.notes if note not in own)
        return list(dict.fromkeys([*own, *others]))

    @property
    def plan_notes(self) -> list[str]:
        """Less what the outcome says already."""
        if (plan := self.outcome.plan) is None:
            return []
        return [note for note in explain.notes(plan.placement) if note != self.outcome.next_step]

    def as_json(self) -> dict[str, Any]:
        outcome = self.outcome
        document: dict[str, Any] = {"verdict": outcome.as_json(), "input": self.input, "output": self.output}
        if self.ops_after is not None:
            document["nodes"] = {"before": self.ops_before.total(), "after": self.ops_after.total()}
            document["ops"] = {"before": dict(self.ops_before), "after": dict(self.ops_after)}
            document["passes"] = [row._asdict() for row in self.passes]
        if outcome.verification is not None:
            document["verification"] = outcome.verification.as_json()
        if outcome.culprits:
            document["culprit"] = {"step": outcome.culprits[0].step, "node": outcome.culprits[0].node}
            document["culprits"] = [dataclasses.asdict(culprit) for culprit in outcome.culprits]
            document["reproducer"] = self.reproducer
        if outcome.accuracy is not None:
            document["accuracy"] = outcome.accuracy.as_json()
        if outcome.plan is not None:
            document |= plan_json(outcome.plan)
        if outcome.kind == "not_placed":
            document["error"] = "; ".join([outcome.verdict, str(outcome.next_step)])
        for name, each in self.others.items():
            graphs = document if name == "prefill" else document.setdefault("others", {})
            graphs[name] = each.as_json()
        return document | ({"why": self.why} if self.why else {}) | {"notes": self.notes}


def pass_rows(timings: Sequence[tuple[Step, float]], trace: Sequence[Step]) -> list[PassRow]:
    seconds: dict[str, float] = {}
    for step, took in timings:
        seconds[step.name] = seconds.get(step.name, 0) + took
    changes: Counter[str] = Counter()
    rewrites: Counter[str] = Counter()
    running = ""
    for step in trace:
        if step.node is None:
            running = step.name
        changes[running] += step.changed and step.atomic
        rewrites[step.name] += step.node is not None and step.name not in seconds
    timed = [PassRow(name, changes[name], took) for name, took in seconds.items()]
    return timed + [PassRow(name, count, None) for name, count in rewrites.most_common() if count]


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "partitions": _partitions_json(plan),
        "lower_bound": plan.lower_bound,
        "coverage": plan.coverage,
        "predicted_seconds": plan.predicted_seconds,
        "plan_notes": explain.notes(plan.placement),
        "boundary_bytes": plan.boundary_bytes,
        "fallback": [{"node": each.name, "op": each.op, "reason": each.reason} for each in plan.fallback],
        "ranking": [gain._asdict() for gain in plan.ranking()],
    }


def _partitions_json(plan: Plan) -> list[dict[str, Any]]:
    ops, segments = plan.placement.view.ops, plan.placement.segments
    own = [{"backend": backend, "nodes": [ops[at].name for at in members]} for backend, members in segments if backend]
    return own + [each for inner in plan.inner.values() for each in _partitions_json(inner)]
