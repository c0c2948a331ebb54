"""What the commands print. Results go to stdout, and warnings to stderr."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import click

from passwright.api.outcome import Outcome
from passwright.base.wording import byte_size, counted, error_figure, listed, printable
from passwright.measuring.accuracy import Accuracy
from passwright.planning import explain
from passwright.report.summary import Summary
from passwright.verification.diagnosis import ErrorSource

_LISTED = 8


def say(text: str = "") -> None:
    click.echo(printable(text))


def warn(text: str) -> None:
    click.echo(f"passwright: {printable(text)}", err=True)


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(document))


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column is text, and whose others are figures."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, justify="right" if at else "left", overflow="fold") for at, title in enumerate(heading)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def conclude(outcome: Outcome, document: dict[str, Any] | None = None) -> int:
    """Print the verdict, or the JSON `document` that holds it, and return the exit status."""
    if document is None:
        click.echo(outcome)
    else:
        print_json(document)
    if document is not None and outcome.level != "pass":
        warn(outcome.verdict)
    return outcome.exit_status


def finish(summary: Summary, *, as_json: bool, report: str | None, list_all: bool = False) -> int:
    """Write the page, and print the verdict and then the details. Return the exit status."""
    if report is not None:
        from passwright.report.page import write_page

        write_page(summary, report)
    status = conclude(summary.outcome, summary.as_json() if as_json else None)
    if not as_json:
        _print_details(summary, None if list_all else _LISTED)
        written = summary.output, *(each.output for each in summary.others.values()), report, summary.reproducer
        lines = [f"wrote {path}" for path in written if path]
        _paragraph([*lines, "no model was written"] if status else lines)
    for note in summary.notes:
        warn(note)
    return status


def _print_details(summary: Summary, limit: int | None) -> None:
    outcome = summary.outcome
    for name, other in summary.others.items():
        click.echo(f"\nThe {printable(name)} graph:\n{other.outcome}")
    if len(outcome.causes) > 1:
        say()
        print_causes(outcome.causes[:limit])
    if outcome.accuracy is not None:
        _print_quantised(outcome.accuracy, limit)
    if outcome.plan is not None and (len(outcome.plan.partitions) != 1 or outcome.level != "pass" or limit is None):
        for text in explain.lists(outcome.plan.placement, limit):
            if text.splitlines()[1:] != [f"  {outcome.next_step}"]:  # the verdict has said that
                click.echo(f"\n{text}")
    if outcome.plan is not None:
        for name, inner in outcome.plan.inner.items():
            click.echo(f"\nInside {printable(name)}: {inner.explain(limit)}")
    _paragraph([f"Note: {note}" for note in summary.plan_notes])
    is_for_chip = outcome.accuracy is not None and any(each.chip for each in outcome.conditions.devices)
    if summary.ops_after is not None and not is_for_chip:
        say()
        _print_op_counts(summary.ops_before, summary.ops_after)
    for rule, reasons in summary.why.items():
        title = f"'{rule}' left {counted(len(reasons), 'node')} alone:"
        if not reasons:
            title = f"'{rule}' left no node alone: it fired on each, met none of its ops, or is no rule of the pipeline"
        _paragraph([title, *(f"  {node}: {reason}" for node, reason in reasons.items())])


def _print_quantised(accuracy: Accuracy, limit: int | None) -> None:
    """Print the scores, and the layers' formats unless the time limit or a recipe left those unmeasured."""
    lines = [f"{name}: {each}, for {accuracy.scored_on}" for name, each in accuracy.scores.items()][:limit]
    if layers := accuracy.layers:
        counts = ", ".join(f"{count} in {name}" for name, count in Counter(e.format for e in layers).most_common())
        lines.insert(0, f"layers: {counts}; {byte_size(sum(each.bytes for each in layers))} of weights")
    _paragraph(lines)


def print_causes(causes: Sequence[ErrorSource]) -> None:
    rows = [(listed(each.nodes, 1), each.op, error_figure(each.error)) for each in causes]
    print_table(("node", "op", "error"), rows)


def _print_op_counts(before: Counter[str], after: Counter[str]) -> None:
    changed = [op for op in before | after if before[op] != after[op]]
    changed.sort(key=lambda op: -abs(before[op] - after[op]))
    rows = [(f"  {op}", before[op], after[op]) for op in changed[:_LISTED]]
    print_table(("", "before", "after"), [("nodes", before.total(), after.total()), *rows])


def _paragraph(lines: Sequence[str]) -> None:
    if lines:
        click.echo("\n".join(["", *map(printable, lines)]))
