"""The page that `--report` writes: one file, which loads nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from passwright.api.jobs import Diagnosis
from passwright.api.project import BuiltTarget
from passwright.base.files import StrPath, write_text
from passwright.base.wording import printable
from passwright.planning.plan import Plan
from passwright.planning.view import NOMINAL_SIZE
from passwright.report.layout import Layout, refusal_counts
from passwright.report.rendering import packaged, render
from passwright.report.summary import Summary

_PLAN_SCRIPTS = ("elements.js", "query.js", "plan.js", "picture.js", "details.js", "search.js", "main.js")
_DIAGNOSIS_SCRIPTS = ("elements.js", "query.js", "filter.js")


def write_page(summary: Summary, path: StrPath) -> None:
    plan = summary.outcome.plan
    values: dict[str, Any] = {"plan": plan}
    if plan is not None:
        layout = Layout(plan)
        values |= {"layout": layout, "data": _script_data(plan, layout), "refusals": refusal_counts(plan)}
    _write(
        path,
        "run.html",
        _PLAN_SCRIPTS,
        outcome=summary.outcome,
        summary=summary,
        notes=[*summary.plan_notes, *summary.notes],
        title=PurePath(summary.input or "").name,
        op_rows=_op_rows(summary),
        timed=[row for row in summary.passes if row.seconds is not None],
        rules=[row for row in summary.passes if row.seconds is None],
        nominal_size=NOMINAL_SIZE,
        **values,
    )


def write_diagnosis(model: str, diagnosis: Diagnosis, path: StrPath) -> None:
    values = {"outcome": diagnosis.outcome, "notes": diagnosis.notes, "diagnosis": diagnosis}
    values["data"] = [list(map(printable, node)) for node in diagnosis.all_nodes]
    _write(path, "diagnosis.html", _DIAGNOSIS_SCRIPTS, title=PurePath(model).name, **values)


def write_project(file: str, targets: Sequence[BuiltTarget], path: StrPath) -> None:
    _write(path, "project.html", (), title=PurePath(file).name, targets=targets)


def _write(path: StrPath, template: str, scripts: Sequence[str], **values: object) -> None:
    style = packaged("assets", "page.css")
    script = "\n".join(packaged("assets", name) for name in scripts)
    policy = f"default-src 'none'; style-src {_allowance(style)}; script-src {_allowance(script)}"
    policy += "; base-uri 'none'; form-action 'none'"
    write_text(path, render(template, policy=policy, style=style, script=script, **values))


def _allowance(source: str) -> str:
    """How a Content-Security-Policy lets in this text, and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _op_rows(summary: Summary) -> list[tuple[str, int, int]]:
    """Each op with its count before and after, those that changed most first."""
    before = summary.ops_before
    after = before if summary.ops_after is None else summary.ops_after
    rows = [(op, before[op], after[op]) for op in before | after]
    return sorted(rows, key=lambda row: (-abs(row[1] - row[2]), -row[2], row[0]))


def _script_data(plan: Plan, layout: Layout) -> dict[str, Any]:
    """Gather what the page's script draws. Nodes go by column and each text once, to keep the page small."""
    texts: dict[str, int] = {}

    def number(text: str | None) -> int:
        return texts.setdefault(text or "", len(texts))

    ops, assignment = plan.placement.view.ops, plan.placement.assignment
    objections = assignment.passed_over | plan.placement.objections
    nodes = {
        "name": [printable(op.name) for op in ops],
        "op": [number(op.type) for op in ops],
        "source": [number(op.source) for op in ops],
        "reason": [number(objections[node].reason if node in objections else None) for node in range(len(ops))],
        "work": layout.work,
    }
    return {
        "lanes": [{"name": printable(lane.name), "colour": lane.colour} for lane in layout.lanes],
        "blocks": [vars(block) for block in layout.blocks],
        "nodes": nodes,
        "aim": assignment.minimize,
        "texts": [printable(text) for text in texts],
    }
