"""The other end of `child`: the loop that serves it, and the jobs that it is given."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from passwright.backends.base import Backend, Piece
from passwright.text import first_line
from passwright.verification.compare import Difference, Tolerance, differences
from passwright.verification.feeds import write_npz
from passwright.verification.harness import Values


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # runtimes print
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here

    def reply(**content: object) -> None:
        print(json.dumps(content), file=replies, flush=True)

    requests = os.fdopen(0, "rb")  # from the process that started this one
    while requests.peek():
        try:
            sys.path[:], request = pickle.load(requests)
            job, backend, arguments = pickle.loads(request)
            reply(result=None)
            reply(result=job(backend, *arguments))
        except Exception as error:
            reply(error=first_line(error))


def ask(backend: Backend, piece: Piece) -> dict[str, str]:
    return dict(backend.refusals(piece))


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
