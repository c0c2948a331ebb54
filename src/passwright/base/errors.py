"""The errors that every part of passwright shares, and how other libraries' errors are reported."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

LOG = logging.getLogger("passwright")
_LONGEST_QUOTE = 300


class PasswrightError(Exception):
    """Base of every error that passwright raises on purpose."""

    outcome: Any = None
    """The `Outcome`, if a job ran and missed the results, the error budget or the coverage."""


class InputError(PasswrightError, ValueError):
    """A model, table, pipeline, file or option can't be used. The message names the cause."""


class Terminated(KeyboardInterrupt):
    """The process was told to end. Unlike Ctrl-C, that does not ask for the best result so far."""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} needs the '{extra}' extra: pip install 'passwright[{extra}]'")


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def first_line(error: BaseException) -> str:
    """Shorten another library's exception to one line, for quoting in a sentence of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if len(line) <= _LONGEST_QUOTE else line[:_LONGEST_QUOTE] + "..."


@contextlib.contextmanager
def logger_filtered(name: str, keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """During the block, drop those records of a library's logger that `keep` refuses."""
    logger = logging.getLogger(name)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def logger_silenced(name: str) -> contextlib.AbstractContextManager[None]:
    """Turn off the logger of a library that logs an error before it raises it, when we report that error."""
    return logger_filtered(name, lambda _: False)
