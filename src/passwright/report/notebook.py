"""How plans, results and verdicts display in a notebook: small, with no script and no stylesheet."""

import itertools
from collections import Counter

from passwright.api.outcome import Outcome
from passwright.passes.pipeline import Result
from passwright.planning import explain
from passwright.planning.plan import Plan
from passwright.report.layout import Layout, refusal_counts
from passwright.report.rendering import render
from passwright.verification.verdict import Verification

_WIDTH = 600
"""Of the picture, in pixels. Blocks that share a pixel are drawn as one, so any plan gives a small picture."""


def as_html(shown: Plan | Result | Verification | Outcome) -> str:
    if isinstance(shown, Verification):
        shown = getattr(shown, "verdict", None) or Outcome(is_accepted=bool(shown), verification=shown)
    if isinstance(shown, Outcome):
        return render("notebook_outcome.html", outcome=shown)
    return _plan_html(shown) if isinstance(shown, Plan) else _result_html(shown)


def _plan_html(plan: Plan) -> str:
    layout = Layout(plan)
    return render(
        "notebook_plan.html",
        plan=plan,
        headline=explain.headline(plan.placement),
        advice=[explain.advice(gain, len(plan.partitions)) for gain in plan.ranking()],
        reasons=refusal_counts(plan),
        lanes=zip(layout.lanes, _spans(layout)),
        width=_WIDTH,
    )


def _result_html(result: Result) -> str:
    changes = Counter(step.name for step in result.trace if step.changed and step.atomic)
    return render("notebook_result.html", result=result, changes=changes, outcome=getattr(result, "outcome", None))


def _spans(layout: Layout) -> list[list[tuple[int, int]]]:
    """For each lane, where its blocks start and end. Half the width goes by work, and half is shared evenly."""
    even = max(1, layout.total_work / max(1, len(layout.blocks)))
    edges = list(itertools.accumulate((block.work + even for block in layout.blocks), initial=0.0))
    spans: list[list[tuple[int, int]]] = [[] for _ in layout.lanes]
    for block, (left, right) in zip(layout.blocks, itertools.pairwise(edges)):
        start = min(round(_WIDTH * left / edges[-1]), _WIDTH - 1)
        end = max(round(_WIDTH * right / edges[-1]), start + 1)
        lane = spans[block.lane]
        if lane and lane[-1][1] >= start:
            start = lane.pop()[0]
        lane.append((start, end))
    return spans
