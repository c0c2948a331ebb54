"""Keeping a run from replacing a file that it reads, whatever names the two are given by."""

import contextlib
import os
from contextvars import ContextVar
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.base.progress import holding

_Identity = tuple[int, int]


class _Files(NamedTuple):
    read: set[_Identity]
    replaced: set[_Identity]


_files: ContextVar[_Files | None] = ContextVar("files in use", default=None)


def inputs_protected() -> contextlib.AbstractContextManager[None]:
    """Open a block in which `note_input` and `note_output` refuse a file that the other has seen. Blocks may nest."""
    return holding(_files, _files.get() or _Files(set(), set()))


def note_input(path: str | os.PathLike[str]) -> None:
    if (files := _files.get()) is not None:
        _add(path, files.read, files.replaced)


def note_output(path: str | os.PathLike[str]) -> None:
    """Record a file that the run will replace. Call it early, so that a clash is refused before any write."""
    if (files := _files.get()) is not None:
        _add(path, files.replaced, files.read)


def _add(path: str | os.PathLike[str], alike: set[_Identity], others: set[_Identity]) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return  # what does not exist can't be lost
    if (identity := (status.st_dev, status.st_ino)) in others:
        raise InputError(f"{path} is given for two different files: the run reads it, and would replace it")
    alike.add(identity)
