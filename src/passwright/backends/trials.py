"""The jobs that try a piece on a backend, in the child process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.verification.feeds import write_npz
from passwright.verification.harness import Values
from passwright.verification.tolerance import Difference, Tolerance, differences


def compare(
    backend: Backend, piece: Piece, feeds: Sequence[Values], expected: Sequence[Values], tolerance: Tolerance
) -> list[list[Difference]]:
    """For each feed, how the outputs differ from those expected."""
    run = backend.compile(piece)
    return [list(differences(want, _named(run(feed), piece), tolerance)) for feed, want in zip(feeds, expected)]


def record(backend: Backend, piece: Piece, feeds: Sequence[Values], paths: Sequence[Path]) -> None:
    """Write the outputs for each feed."""
    run = backend.compile(piece)
    for feed, path in zip(feeds, paths):
        write_npz(path, _named(run(feed), piece))


def _named(results: Sequence[Any], piece: Piece) -> Values:
    if not isinstance(results, list | tuple) or len(results) != len(piece.outputs):
        raise TypeError(f"a compiled piece must return a list of its {len(piece.outputs)} outputs")
    return {name: each.__array__() if hasattr(each, "shape") else each for name, each in zip(piece.outputs, results)}
