"""Part of a model, in the form in which a backend gets it."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Piece:
    """Part of a model, as a standalone ONNX file with dtypes and ranks at its edges."""

    path: Path
    """The file is deleted once the method that got it returns."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """The order in which a compiled piece must return them."""
    threads: int | None = None
    """How many threads one call may use. None leaves that to the runtime."""
    output: Path | None = None
    """Where a toolchain writes the compiled file. With None, the piece is only tried."""
    untuned: bool = False
    """Whether the runtime keeps all its default optimisations, as it does in a program that just loads the file."""


@contextlib.contextmanager
def on_disk(model: Any, threads: int | None = None, file: Path | None = None) -> Iterator[Piece]:
    """An ONNX model as a piece. Unless it has a `file` already, it gets one that lasts for the block."""
    from passwright.onnx.graph.names import names_of
    from passwright.onnx.io.writer import write

    edges = names_of(model.graph.inputs), names_of(model.graph.outputs)
    if file is not None:
        yield Piece(file.absolute(), *edges, threads)
        return
    with tempfile.TemporaryDirectory(prefix="passwright-", ignore_cleanup_errors=True) as folder:
        write(model, path := Path(folder, "piece.onnx"))
        yield Piece(path, *edges, threads)
