"""Converting a partition to what a backend takes: an ONNX model, and arrays."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.guards import Guards
from passwright.backends.piece import on_disk
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.onnx.frontend.seeding import seeded
from passwright.onnx.io import writer
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled, Harness, Members
from passwright.verification.tolerance import Difference, Tolerance


class Handover:
    """For an ONNX model, which needs no conversion. Its fallback is onnxruntime."""

    most_trials = 1000
    """How many trials may go into finding the faults of one partition. If it still fails, it is given up whole."""
    is_exported = False
    """Whether a piece stands for nodes of another IR, which keep NaNs and large integers that its own may lose."""

    def __init__(self, harness: Harness) -> None:
        self.harness, self.view = harness, harness.view
        self.fallback: Backend | None = OnnxRuntime() if self.view.ir == "onnx" else None
        """None where the fallback is the reference itself."""

    def piece(self, members: Members, values: Values) -> Any:
        """The group as an ONNX model, with the same names at its edges. Raise a `Failure` if ONNX can't say it."""
        return cast(Any, self.harness).piece(members, values)

    def write_piece(self, members: Members, runtime: Backend, feed: Values, folder: Path) -> None:
        """Write the group into a reproducer's folder, as `model.onnx`."""
        writer.write(self.piece(members, feed), folder / "model.onnx")

    def arrays(self, values: Values) -> Values:
        """The values as a piece takes and gives them."""
        return values

    def compile(self, members: Members, runtime: Backend, feed: Values, threads: int | None) -> Compiled:
        """Make a group callable on a runtime, with the IR's own types, and from any thread.

        The call raises on values that the runtime is known to get wrong.
        """
        model = self.piece(members, feed)
        guards = Guards(
            model, is_exported=self.is_exported, loses_nans=runtime.loses_nans, exact_integers=runtime.exact_integers
        )
        with on_disk(model, threads) as piece:
            compiled = guards.around(runtime.compile(piece))
        return compiled if runtime.reentrant else taking_turns(compiled, np.array)

    def compare(
        self,
        members: Members,
        runtime: Backend,
        feeds: Sequence[Values],
        expected: Sequence[Values],
        tolerance: Tolerance,
        threads: int | None,
    ) -> list[list[Difference]]:
        """For each feed, how the group's outputs on a runtime differ from those expected. Raises a `Failure`."""
        with on_disk(seeded(self.piece(members, feeds[0])), threads) as piece:
            arrays = [list(map(self.arrays, each)) for each in (feeds, expected)]
            return list(runtime.call_in_child(trials.compare, piece, *arrays, tolerance))


def taking_turns(compiled: Compiled, copy: Callable[[Any], Any]) -> Compiled:
    """Wrap a piece in a lock and copy its results, for a runtime that may reuse their memory."""
    lock = threading.Lock()

    def call(feed: Values) -> Sequence[Any]:
        with lock:
            return [copy(each) if hasattr(each, "shape") else each for each in compiled(feed)]

    return call
