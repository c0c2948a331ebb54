"""An ONNX model that is compiled and called in the child process, so that a crash does not reach the user's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.piece import Piece, on_disk
from passwright.backends.toolchains.interface import Artifact
from passwright.verification.executable import Executable, Values


class Loaded(NamedTuple):
    executable: Executable
    artifact: Artifact | None = None
    """Where the nodes went, and at what cost, if a toolchain placed them."""


class _InChild(Executable):
    def __init__(self, runtime: Backend, piece: Piece) -> None:
        self._runtime, self._piece, self.inputs = runtime, piece, piece.inputs

    def __call__(self, feed: Values) -> Values:
        taken = {name: feed[name] for name in self.inputs if name in feed}
        outputs: Values = self._runtime.call_in_child(trials.run, self._piece, taken)
        return outputs


@contextlib.contextmanager
def in_child(runtime: Backend, model: Any, file: Path | None = None, *, is_whole: bool = False) -> Iterator[Loaded]:
    """Load a model for a block, from its `file` if it has one. With `is_whole`, the toolchain places the nodes."""
    with on_disk(model, file=file) as piece:
        artifact = runtime.call_in_child(trials.load_whole if is_whole else trials.load, piece)
    try:
        yield Loaded(_InChild(runtime, piece), artifact)
    finally:
        runtime.call_in_child(trials.unload, piece)
