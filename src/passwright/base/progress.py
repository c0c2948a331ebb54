"""Telling whoever watches what a long job is doing."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_watcher: ContextVar[Callable[[str], None] | None] = ContextVar("watcher", default=None)


def report_progress(doing: str) -> None:
    if (show := _watcher.get()) is not None:
        show(doing)


@contextlib.contextmanager
def progress_shown(show: Callable[[str], None]) -> Iterator[None]:
    token = _watcher.set(show)
    try:
        yield
    finally:
        _watcher.reset(token)
