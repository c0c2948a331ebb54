"""A model that holds the code which its backend compiled it to, and so loads without compiling."""

import contextlib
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


def precompiled(model: ir.Model, runtime: Backend) -> ir.Model:
    with _compiled([model], runtime, "compiled.onnx") as (compiled, _):
        return compiled[0]


def precompiled_together(
    models: Sequence[ir.Model], runtime: Backend, name: str, *, must_load: bool
) -> list[ir.Model] | None:
    """If the runtime lets them share weights, their code is in a file beside them, which it names after `name`.

    None if they `must_load` on this machine, and don't.
    """
    with _compiled(models, runtime, name) as (compiled, folder):
        try:
            with (
                in_child(runtime, compiled[0], folder / name, is_whole=True) if must_load else contextlib.nullcontext()
            ):
                shared = {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith(name)}
        except Failure:
            return None
    for model in compiled:
        model.meta[SHARED_FILES] = shared
    return compiled


@contextlib.contextmanager
def _compiled(models: Sequence[ir.Model], runtime: Backend, name: str) -> Iterator[tuple[list[ir.Model], Path]]:
    """The compiled models, and the folder that the runtime wrote into."""
    report_progress(f"compiling for {runtime.name}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passwright-")))
        pieces = [stack.enter_context(on_disk(model)) for model in models]
        paths = [folder / (f"{number}.{name}" if number else name) for number in range(len(models))]
        try:
            runtime.call_in_child(trials.precompile, pieces, paths)
        except Failure as failure:
            raise InputError(f"{runtime.name} can't precompile the model: {failure.detail}") from failure
        if not all(path.exists() for path in paths):
            raise InputError(f"{runtime.name} can't precompile the model: it compiles no part of it")
        # The folder goes, so nothing may stay on disk.
        compiled = [reader.from_proto(onnx.load(path)) for path in paths]
        for new, old in zip(compiled, models):
            new.metadata_props.update(old.metadata_props)
        yield compiled, folder
