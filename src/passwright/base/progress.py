"""How far a long job is: what it is doing, and how long it may still take."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NoReturn


class OutOfTime(BaseException):
    """The time limit is reached. Like Ctrl-C, it passes by every handler of errors."""


class Deadline:
    """It strikes only once, so that the work which it ends can still clean up."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if self.seconds_left <= 0:
            self.strike()

    def strike(self) -> NoReturn:
        self._end = math.inf
        raise OutOfTime

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """During the block, progress shows the time left, and a call to a child process ends when none is."""
        token = _deadline.set(self)
        try:
            yield
        finally:
            _deadline.reset(token)


_watcher: ContextVar[Callable[[str], None] | None] = ContextVar("watcher", default=None)
_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
_standing: ContextVar[str] = ContextVar("standing", default="")


def current_deadline() -> Deadline:
    return _deadline.get() or Deadline(math.inf)


def report_progress(doing: str) -> None:
    if (show := _watcher.get()) is not None:
        left = current_deadline().seconds_left
        asides = ", ".join(filter(None, [_standing.get(), f"{max(left, 0):.0f} s left" if left < math.inf else ""]))
        show(f"{doing} ({asides})" if asides else doing)


@contextlib.contextmanager
def standing_at(result_so_far: str) -> Iterator[None]:
    """During the block, each report of progress also says this."""
    token = _standing.set(result_so_far)
    try:
        yield
    finally:
        _standing.reset(token)


@contextlib.contextmanager
def progress_shown(show: Callable[[str], None]) -> Iterator[None]:
    token = _watcher.set(show)
    try:
        yield
    finally:
        _watcher.reset(token)
