"""How far a long job is: what it is doing, and how long it may still take."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeVar

_T = TypeVar("_T")


class OutOfTime(BaseException):
    """The time limit is reached. Like Ctrl-C, it passes by every handler of errors. It says what was under way."""


class Deadline:
    """A time limit. It strikes only once, so that the work which it ends can still clean up."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.doing = "starting"

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def postpone(self, seconds: float) -> None:
        self._end += seconds

    def check(self) -> None:
        if self.seconds_left <= 0:
            self.strike()

    def strike(self) -> NoReturn:
        self._end = math.inf
        raise OutOfTime(self.doing)

    def enforced(self) -> contextlib.AbstractContextManager[None]:
        """During the block, progress shows the time left. When none is, the next step or call to a child ends it."""
        return holding(_deadline, self)


class Progress(NamedTuple):
    phase: str
    doing: str
    done: int
    total: int | None
    """How many parts there are to what is being done, if that is known."""
    result_so_far: str
    deadline: Deadline
    """It is infinitely far if there is no limit."""

    def __str__(self) -> str:
        seconds = self.deadline.seconds_left
        limit = f"at most {_duration(seconds)} left" if seconds < math.inf else ""
        asides = ", ".join(filter(None, [self.result_so_far, limit]))
        return ": ".join(filter(None, [self.phase, self.doing])) + (f" ({asides})" if asides else "")


_watcher: ContextVar[Callable[[Progress], None] | None] = ContextVar("watcher", default=None)
_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
_phase: ContextVar[str] = ContextVar("phase", default="")
_standing: ContextVar[str] = ContextVar("standing", default="")


def current_deadline() -> Deadline:
    return _deadline.get() or Deadline(math.inf)


def check_deadline() -> None:
    if (deadline := _deadline.get()) is not None:
        deadline.check()


def report_progress(doing: str, done: int = 0, total: int | None = None) -> None:
    if (deadline := _deadline.get()) is not None:
        deadline.check()
        deadline.doing = ": ".join(filter(None, [_phase.get(), doing]))
    if (show := _watcher.get()) is not None:
        show(Progress(_phase.get(), doing, done, total, _standing.get(), current_deadline()))


def with_progress(doing: str, items: Iterable[_T], total: int) -> Iterator[_T]:
    """Yield the items, reporting before each how many are done."""
    for done, item in enumerate(items):
        report_progress(doing, done, total)
        yield item


@contextlib.contextmanager
def in_phase(name: str) -> Iterator[None]:
    """During the block or the decorated function, each report of progress begins with this."""
    with holding(_phase, name):
        yield


def standing_at(result_so_far: str) -> contextlib.AbstractContextManager[None]:
    """During the block, each report of progress also says this."""
    return holding(_standing, result_so_far)


def progress_shown(show: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
    return holding(_watcher, show)


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Give a context variable this value during the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} min" if seconds > 90 else f"{max(seconds, 1):.0f} s"
