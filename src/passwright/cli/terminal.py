"""What the commands print. Results go to stdout; progress and warnings go to stderr."""

import contextlib
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from passwright.base.progress import progress_shown
from passwright.base.wording import byte_size, counted, listed, printable
from passwright.report.summary import Summary

_LISTED = 8
_QUIET_SECONDS = 10


def say(text: str = "") -> None:
    click.echo(printable(text))


def warn(text: str) -> None:
    click.echo(f"passwright: {printable(text)}", err=True)


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(document))


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is text, and the others are figures."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, justify="right" if at else "left", overflow="fold") for at, title in enumerate(heading)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows what is being done.

    Meanwhile, whatever a plugin prints goes to stderr, so that stdout holds the result alone.
    """
    display = _status_line() if sys.stderr.isatty() else contextlib.nullcontext(_occasional_lines())
    with contextlib.redirect_stdout(sys.stderr), display as show, progress_shown(show):
        yield show


@contextlib.contextmanager
def _status_line() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda doing: status.update(Text(printable(doing)))


def _occasional_lines() -> Callable[[str], None]:
    """For a log: nothing during a short job, and then a line now and then."""
    due = time.monotonic() + _QUIET_SECONDS

    def show(doing: str) -> None:
        nonlocal due
        if doing and time.monotonic() >= due:
            due = time.monotonic() + _QUIET_SECONDS
            warn(f"{doing} ...")

    return show


def finish(summary: Summary, *, as_json: bool, report: str | None, list_all: bool = False) -> None:
    if report is not None:
        from passwright.report.page import write_page

        write_page(summary, report)
    for note in summary.notes:
        warn(note)
    if as_json:
        print_json(summary.as_json())
        return
    if summary.ops_after is not None:
        before, after = summary.ops_before, summary.ops_after
        moved = sorted(
            (op for op in before | after if before[op] != after[op]), key=lambda op: -abs(before[op] - after[op])
        )
        rows = [(f"  {op}", before[op], after[op]) for op in moved[:_LISTED]]
        print_table(("", "before", "after"), [("nodes", before.total(), after.total()), *rows])
        say()
    for rule, reasons in summary.why.items():
        say(
            f"'{rule}' left {counted(len(reasons), 'node')} alone:"
            if reasons
            else f"'{rule}' left no node alone: it fired on each, met none of its ops, or is no rule of the pipeline"
        )
        for node, reason in reasons.items():
            say(f"  {node}: {reason}")
        say()
    if summary.plan is not None:
        click.echo(summary.plan.explain(None if list_all else _LISTED) + "\n")
    if summary.output is not None:
        for culprit in summary.culprits:
            say(f"left out {culprit}")
    if summary.verification is not None:
        say(f"verification{' of the exact changes' * bool(summary.accuracy)}: {summary.verification}")
    if summary.accuracy is not None:
        say(f"inexact changes: {summary.accuracy}")
        if counts := Counter(each.format for each in summary.accuracy.layers):
            size = byte_size(sum(each.bytes for each in summary.accuracy.layers))
            say(f"layers: {', '.join(f'{count} in {name}' for name, count in counts.most_common())}; {size} of weights")
        for name, scores in list(summary.accuracy.scores.items())[:_LISTED]:
            say(f"{name}: {scores}")
        if ranges := [f"{name} from {low:g} to {high:g}" for name, (low, high) in summary.accuracy.ranges.items()]:
            say(f"it holds for {listed(ranges, _LISTED)}")
    if (prefill := summary.prefill) is not None:
        parts = [prefill.plan and prefill.plan.explain(0).splitlines()[0], prefill.accuracy]
        say(f"the prefill graph: {'; '.join(map(str, filter(None, parts))) or 'verified in the same way'}")
    for path in filter(None, (summary.output, prefill and prefill.output, report, summary.reproducer)):
        say(f"wrote {path}")
