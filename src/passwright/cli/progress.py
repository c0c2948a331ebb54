"""Showing how far a long job is, on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click

from passwright.base.progress import Progress, progress_shown
from passwright.base.wording import printable

_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 20, 60


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Meanwhile, whatever a plugin prints goes to stderr, so that stdout holds the result alone."""
    display = _live_line() if sys.stderr.isatty() else contextlib.nullcontext(_occasional_lines())
    with contextlib.redirect_stdout(sys.stderr), display as show, progress_shown(show):
        yield


@contextlib.contextmanager
def _live_line() -> Iterator[Callable[[Progress], None]]:
    """For a terminal. Work of a known size has a bar, and the time that is left of it."""
    from rich import progress as bars
    from rich.console import Console
    from rich.table import Column

    class Display(bars.Progress):
        def get_renderables(self) -> Iterator[bars.Table]:  # type: ignore[name-defined]
            has_bar = any(task.total for task in self.tasks)
            self.columns = (*always, *counting) if has_bar else always
            yield self.make_tasks_table(self.tasks)

    text = bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis"))
    always = bars.SpinnerColumn(), text
    counting = bars.BarColumn(16), bars.TaskProgressColumn(), bars.TimeRemainingColumn(compact=True)
    with Display(console=Console(stderr=True), transient=True) as display:
        shown: object = None

        def show(progress: Progress) -> None:
            nonlocal shown
            if (progress.doing, progress.total) != shown or not progress.done:  # the rate is to be measured anew
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task(printable(progress), total=progress.total, completed=progress.done)
            shown = progress.doing, progress.total
            display.update(display.task_ids[0], description=printable(progress), completed=progress.done)

        yield show


def _occasional_lines() -> Callable[[Progress], None]:
    """For a log: nothing during a short job, and then a line a minute."""
    due = time.monotonic() + _QUIET_SECONDS

    def show(progress: Progress) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            share = f", {progress.done / progress.total:.0%} done" if progress.total and progress.done else ""
            click.echo(f"passwright: {printable(progress)}{share} ...", err=True)

    return show
