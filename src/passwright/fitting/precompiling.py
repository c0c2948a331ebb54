"""A model that holds the code which its backend compiled it to, and so loads without compiling."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

import onnx
from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.isolated import in_child
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.onnx.io import reader
from passwright.onnx.io.writer import SHARED_FILES


def precompiled(models: Sequence[ir.Model], runtime: Backend, name: str, *, must_load: bool) -> list[ir.Model] | None:
    """Compile models to ONNX files. Code that several share goes in a file beside them, which is named after `name`.

    None if they `must_load` on this machine, and don't.
    """
    with compiled_files(models, runtime, name) as paths:
        # The folder goes, so nothing may stay on disk.
        compiled = [reader.from_proto(onnx.load(path)) for path in paths]
        shared = {path.name: path.read_bytes() for path in paths[0].parent.iterdir() if path not in paths}
        if must_load:
            try:
                with in_child(runtime, compiled[0], paths[0], is_whole=True):
                    pass
            except Failure:
                return None
    for new, old in zip(compiled, models):
        new.metadata_props.update(old.metadata_props)
        if shared:
            new.meta[SHARED_FILES] = shared
    return compiled


@contextlib.contextmanager
def compiled_files(models: Sequence[ir.Model], runtime: Backend, name: str) -> Iterator[list[Path]]:
    """Have the toolchain write a file for each model. They last for the block, and the first has the `name`."""
    report_progress(f"compiling for {runtime.name}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passwright-")))
        paths = [folder / (f"{number}.{name}" if number else name) for number in range(len(models))]
        pieces = [dataclasses.replace(stack.enter_context(on_disk(m)), output=path) for m, path in zip(models, paths)]
        try:
            runtime.call_in_child(trials.precompile, pieces)
        except Failure as failure:
            raise InputError(f"{runtime.name} can't precompile the model: {failure.detail}") from failure
        if not all(path.exists() for path in paths):
            raise InputError(f"{runtime.name} can't precompile the model: it compiles no part of it")
        yield paths
