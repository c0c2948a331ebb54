"""Showing how far a long job is, on stderr."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

import click

from passwright.base.progress import Progress, progress_shown
from passwright.base.wording import printable

_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 20, 60


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Show progress during the block. What plugins and runtimes print goes to stderr, so stdout has only the result."""
    display = _live_line() if sys.stderr.isatty() else _occasional_lines()
    with _native_output_on_stderr(), contextlib.redirect_stdout(sys.stderr), display as show, progress_shown(show):
        yield


@contextlib.contextmanager
def _native_output_on_stderr() -> Iterator[None]:
    sys.stdout.flush()
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(own, 1)
        os.close(own)


@contextlib.contextmanager
def _live_line() -> Iterator[Callable[[Progress], None]]:
    """Show progress on a terminal's last line, with a bar and the time left for work of a known size."""
    from rich import progress as bars
    from rich.console import Console
    from rich.table import Column

    class Display(bars.Progress):
        def get_renderables(self) -> Iterator[bars.Table]:  # type: ignore[name-defined]
            for task in self.tasks:  # the time left runs down between reports too
                task.description = printable(task.fields["progress"])
            has_bar = any(task.total for task in self.tasks)
            self.columns = (*always, *counting) if has_bar else always
            yield self.make_tasks_table(self.tasks)

    text = bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis"))
    always = bars.SpinnerColumn(), bars.TimeElapsedColumn(), text
    counting = bars.BarColumn(16), bars.TaskProgressColumn(), bars.TimeRemainingColumn(compact=True)
    with Display(console=Console(stderr=True), transient=True) as display:
        shown: object = None

        def show(progress: Progress) -> None:
            nonlocal shown
            if (progress.doing, progress.total) != shown or not progress.done:  # the rate is to be measured anew
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task("", total=progress.total, completed=progress.done, progress=progress)
            shown = progress.doing, progress.total
            display.update(display.task_ids[0], completed=progress.done, progress=progress)

        yield show


@contextlib.contextmanager
def _occasional_lines() -> Iterator[Callable[[Progress], None]]:
    """Log progress a line a minute, also while one step takes many. A short job logs nothing."""
    latest, ended = deque[Progress](maxlen=1), threading.Event()

    def write_lines() -> None:
        pause = _QUIET_SECONDS
        while not ended.wait(pause):
            pause = _SECONDS_BETWEEN_LINES
            for progress in list(latest):
                share = f", {progress.done / progress.total:.0%} done" if progress.total and progress.done else ""
                click.echo(f"passwright: {printable(progress)}{share} ...", err=True)

    (writer := threading.Thread(target=write_lines, daemon=True)).start()
    try:
        yield latest.append
    finally:
        ended.set()
        writer.join()
