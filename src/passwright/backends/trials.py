"""The jobs that try a piece on a backend. The child process imports this module to run them, so it imports little."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.backends.toolchains.interface import Artifact, Cost
from passwright.base.child_process import release_memory
from passwright.base.stopwatch import race, timed_rounds
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled
from passwright.verification.inputs.sample_files import write_npz
from passwright.verification.tolerance import Difference, Tolerance, differences

_loaded: dict[Piece, Compiled] = {}


def compare(
    backend: Backend, piece: Piece, feeds: Sequence[Values], expected: Sequence[Values], tolerance: Tolerance
) -> list[list[Difference]]:
    """For each feed, how the outputs differ from those expected."""
    compiled = backend.compile(piece)
    return [list(differences(want, _named(compiled(feed), piece), tolerance)) for feed, want in zip(feeds, expected)]


def record(backend: Backend, piece: Piece, feeds: Sequence[Values], paths: Sequence[Path]) -> None:
    """Write the outputs for each feed."""
    compiled = backend.compile(piece)
    for feed, path in zip(feeds, paths):
        write_npz(path, _named(compiled(feed), piece))


def load(backend: Backend, piece: Piece) -> None:
    """Compile a piece, and keep it for `run`."""
    _loaded[piece] = backend.compile(piece)


def load_whole(backend: Backend, piece: Piece) -> Artifact:
    """Compile a whole model with the backend's toolchain, and keep it for `run` if it can run here."""
    assert backend.toolchain is not None
    artifact = backend.toolchain.compile(piece, backend.chip)
    if backend.toolchain.runs_on is not None:
        _loaded[piece] = backend.toolchain.load(artifact)
    return Artifact(dict(artifact.refusals), artifact.cost)


def estimate(backend: Backend, piece: Piece, feed: Values, seconds: float) -> Artifact:
    """What a call of a whole model costs: as measured for so many seconds on a device, or else as estimated."""
    assert backend.toolchain is not None
    if backend.toolchain.runs_on != "device":
        artifact = backend.toolchain.estimate(piece, backend.chip)
        return Artifact(dict(artifact.refusals), artifact.cost)
    artifact = backend.toolchain.compile(piece, backend.chip)
    (taken,) = race([functools.partial(backend.toolchain.load(artifact), feed)], seconds=seconds)
    return Artifact(dict(artifact.refusals), Cost("a measurement on the device", taken))


def run(backend: Backend, piece: Piece, feed: Values) -> Values:
    return _named(_loaded[piece](feed), piece)


def unload(backend: Backend, piece: Piece) -> None:
    _loaded.pop(piece, None)
    release_memory()


def run_once(backend: Backend, piece: Piece, feed: Values) -> None:
    """Compile a piece and call it, to see that neither fails."""
    backend.compile(piece)(feed)


def time_ratio(backend: Backend, pieces: Sequence[Piece], feed: Values, seconds: float) -> float:
    """The second piece's time over the first's: the median, as they take turns in a user's own program."""
    calls = [functools.partial(backend.compile(dataclasses.replace(piece, untuned=True)), feed) for piece in pieces]
    rounds = timed_rounds(calls, seconds, _clock_for(backend))
    return statistics.median(second / first if first else 1 for first, second in rounds)


def least_times(
    backend: Backend, pieces: Sequence[Piece], feed: Values, seconds: float, bytes_between: int
) -> list[float]:
    """The least seconds of each piece, as they take turns. Other programs only ever add to a time.

    So many `bytes_between` are read before each call, to push the piece's weights out of the CPU's caches as the rest
    of its model would.
    """
    others = np.ones(bytes_between + 1, np.uint8)
    calls = [functools.partial(backend.compile(piece), feed) for piece in pieces]
    rounds = timed_rounds(calls, seconds, _clock_for(backend), before_each=others.max)
    return [min(each) for each in zip(*rounds)]


def _clock_for(backend: Backend) -> Callable[[], float]:
    """CPU time, which stands still while other programs have the core, if it is fine enough and covers the work."""
    by_cpu = backend.on_host and time.get_clock_info("process_time").resolution < 1e-6
    return time.process_time if by_cpu else time.perf_counter


def precompile(backend: Backend, pieces: Sequence[Piece]) -> None:
    """Write each piece's compiled file."""
    assert backend.toolchain is not None
    if len(pieces) == 1:
        backend.toolchain.compile(pieces[0], backend.chip)
    else:
        backend.toolchain.compile_together(pieces, backend.chip)


def _named(results: Sequence[Any], piece: Piece) -> Values:
    if not isinstance(results, list | tuple) or len(results) != len(piece.outputs):
        raise TypeError(f"a compiled piece must return a list of its {len(piece.outputs)} outputs")
    return {name: each.__array__() if hasattr(each, "shape") else each for name, each in zip(piece.outputs, results)}
