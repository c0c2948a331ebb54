"""Reading and writing `.pt2` files."""

from __future__ import annotations

import contextlib
import importlib
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from passwright.base.errors import InputError, first_line, root_cause
from passwright.base.files import Draft, StrPath, open_binary
from passwright.fx.graph.torch_internals import load_programs


def load(path: StrPath) -> ExportedProgram:
    with open_binary(path) as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is truncated, or is not a .pt2 file; write one with torch.export.save")
        try:
            programs = _read(file)
        except Exception as error:
            raise InputError(f"cannot read {path} as an exported program: {first_line(root_cause(error))}") from error
    if len(programs) != 1:
        raise InputError(f"{path} holds {len(programs)} exported programs, not one")
    return next(iter(programs.values()))


def _read(file: BinaryIO) -> dict[str, ExportedProgram]:
    """A program that returns a library's own class, as those of transformers do, needs that library imported."""
    imported = set()
    while True:
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                return load_programs(file)
        except Exception as error:
            unknown = re.match(r"Deserializing (\w[\w.]*)\.\w+ in pytree .*not registered", str(root_cause(error)))
            if not unknown or unknown[1] in imported or unknown[1].endswith("__main__"):
                raise
            imported.add(unknown[1])
        importlib.import_module(unknown[1])


@contextlib.contextmanager
def drafted(model: Any, path: StrPath) -> Iterator[Draft]:
    """Write the program under a scratch name, from which it can be published as `path`."""
    if isinstance(model, GraphModule):
        raise InputError(
            f"cannot write {path}: a .pt2 file holds an ExportedProgram; make one with torch.export.export"
        )
    with Draft(path) as draft:
        with draft.opened() as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No complete tensor found")  # said of any transposed weight
            try:
                torch.export.save(model, file)
            except OSError:
                raise
            except Exception as error:
                raise InputError(f"cannot write {path}: {first_line(root_cause(error))}") from error
        yield draft
