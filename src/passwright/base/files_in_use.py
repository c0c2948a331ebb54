"""Keeping a run from replacing a file that it reads or has written, whatever names the two are given by."""

import contextlib
import os
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.base.progress import holding

_Identity = tuple[int, int]


class _Files(NamedTuple):
    read: set[_Identity]
    replaced: set[_Identity]
    outputs: dict[Path, str]
    """What the run writes at each path, with its links resolved."""


_files: ContextVar[_Files | None] = ContextVar("files in use", default=None)


def inputs_protected(*, anew: bool = False) -> contextlib.AbstractContextManager[None]:
    """Open a block in which `note_input` and `note_output` refuse a file that the other has seen.

    Blocks may nest. An inner one knows what the outer has seen, unless it starts `anew`.
    """
    return holding(_files, (None if anew else _files.get()) or _Files(set(), set(), {}))


def note_input(path: str | os.PathLike[str]) -> None:
    if (files := _files.get()) is not None:
        _add(path, files.read, files.replaced)


def note_output(path: str | os.PathLike[str], what: str, *, may_be_read: bool = False) -> None:
    """Record a file or a folder that the run will write. Call it early, so that a clash is refused before any write.

    `what` names it, as in "the report". No other output may be at its path, or within it.
    """
    if (files := _files.get()) is None:
        return
    place = _resolved(path)
    for taken, other in files.outputs.items():
        if other != what and taken == place:
            raise InputError(f"{path} is given for two different files: {other} and {what}")
        if other != what and (taken in place.parents or place in taken.parents):
            raise InputError(f"{other} and {what} can't lie one within the other; choose another path than {path}")
    files.outputs[place] = what
    if not may_be_read:
        _add(path, files.replaced, files.read)


def is_output(path: str | os.PathLike[str]) -> bool:
    """Whether the run has noted an output at this path."""
    return (files := _files.get()) is not None and _resolved(path) in files.outputs


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links


def _add(path: str | os.PathLike[str], alike: set[_Identity], others: set[_Identity]) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return  # what does not exist can't be lost
    if (identity := (status.st_dev, status.st_ino)) in others:
        raise InputError(f"{path} is given for two different files: the run reads it, and would replace it")
    alike.add(identity)
