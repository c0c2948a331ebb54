"""Reading and writing `.pt2` files."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader
from torch.fx import GraphModule

from passwright.base.errors import InputError, first_line, logger_silenced, root_cause
from passwright.base.files import DraftFile, StrPath, open_binary
from passwright.fx.graph.torch_internals import LOADER_LOG, load_archive, register_quantised_ops, stand_in_for_tree_type
from passwright.fx.io.vetting import hazards

_ORIGIN = "passwright_origin"
"""The attribute of a loaded program that holds its `_Origin`."""
_UNKNOWN_TYPE = re.compile(r"Deserializing (\w[\w.]*) in pytree .*not registered")


class _Origin(NamedTuple):
    files: list[Path]
    extra_files: dict[str, str]


def load(path: StrPath, *, trust: bool = False, is_draft: bool = False) -> ExportedProgram:
    """Unless there is `trust`, refuse a file that would run code, and import nothing that it names.

    A draft holds what was in memory anyway, so it needs no vetting.
    """
    is_vetted = not (trust or is_draft)
    with open_binary(path) as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is truncated, or is not a .pt2 file; write one with torch.export.save")
        try:
            file.seek(0)
            if is_vetted and (hazard := next(hazards(PT2ArchiveReader(file)), None)):
                raise pickle.UnpicklingError(hazard)
            contents = _read(file, restricts_pickles=is_vetted, imports=trust)
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and is_vetted:
                raise InputError(
                    f"{path} could run code, as it holds {_held(error)}; if you know where it is from, pass --trust"
                ) from None
            raise InputError(f"cannot read {path} as an exported program: {first_line(root_cause(error))}") from error
    if len(contents.exported_programs) != 1:
        raise InputError(f"{path} holds {len(contents.exported_programs)} exported programs, not one")
    (program,) = contents.exported_programs.values()
    setattr(program, _ORIGIN, _Origin([Path(path).absolute()], contents.extra_files))
    return program  # type: ignore[no-any-return]


def inherit_origin(program: Any, old: Any) -> None:
    """Have a program that was made from a loaded one keep that file's extra files and permissions."""
    if isinstance(program, ExportedProgram) and hasattr(old, _ORIGIN):
        setattr(program, _ORIGIN, getattr(old, _ORIGIN))


def _held(error: pickle.UnpicklingError) -> str:
    """Say briefly what a refused pickle holds. torch's own message is a page of advice."""
    if not str(error).startswith("Weights only"):
        return str(error)
    named = re.search(r"GLOBAL (\S+)", str(error))
    return f"a pickle of {named[1]}" if named else "a pickle of more than tensors"


def _read(file: BinaryIO, *, restricts_pickles: bool, imports: bool) -> Any:
    """Load an archive, importing or standing in for each library class that it returns, as transformers' do."""
    register_quantised_ops()
    tried = set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(logger_silenced(LOADER_LOG))
        if restricts_pickles:
            stack.enter_context(mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"))
        while True:
            file.seek(0)
            try:
                return load_archive(file)
            except Exception as error:
                unknown = _UNKNOWN_TYPE.match(str(root_cause(error)))
                if not unknown:
                    raise
            module = unknown[1].rpartition(".")[0]
            if imports and module not in tried and not module.endswith("__main__"):
                tried.add(module)
                with contextlib.suppress(ImportError):
                    importlib.import_module(module)
            else:
                stack.enter_context(stand_in_for_tree_type(unknown[1]))


@contextlib.contextmanager
def drafted(model: Any, path: StrPath) -> Iterator[DraftFile]:
    """Write the program under a scratch name, from which it can be published as `path`."""
    if isinstance(model, GraphModule):
        raise InputError(
            f"cannot write {path}: a .pt2 file holds an ExportedProgram; make one with torch.export.export"
        )
    origin = getattr(model, _ORIGIN, _Origin([], {}))
    with DraftFile(path, origin.files) as draft:
        with draft.opened() as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No complete tensor found")  # said of any transposed weight
            try:
                torch.export.save(model, file, extra_files=origin.extra_files)
            except OSError:
                raise
            except Exception as error:
                raise InputError(f"cannot write {path}: {first_line(root_cause(error))}") from error
        yield draft
