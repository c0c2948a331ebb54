"""What is known about one model on one runtime: the nodes that it gets wrong, and the partitions that passed."""

import contextlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from passwright.backends import cache
from passwright.backends.base import Backend
from passwright.backends.handover import Handover
from passwright.base.child_process import Failure, Kind
from passwright.base.errors import InputError
from passwright.base.file_formats import FileFormat
from passwright.base.files import StrPath
from passwright.running.bisect_faults import FailingNodes
from passwright.verification.executable import Values
from passwright.verification.harness import Members
from passwright.verification.observers import Ranges
from passwright.verification.reproducer import reproducer_folder
from passwright.verification.tolerance import Tolerance, is_float

FORMAT = FileFormat("passwright-fault", 1, "record of a fault")


@dataclass(frozen=True)
class Fault:
    """A node that a runtime accepted, but that was taken from it."""

    backend: str
    node: str
    op: str
    kind: Kind
    """One of "refused", "crashed" and "miscomputed"."""
    detail: str
    reproducer: str | None
    """A folder with a small model that shows it, or None. It holds the inputs only if the user chose the folder."""

    @property
    def reason(self) -> str:
        return f"{self.backend} {'crashed on' if self.kind == 'crashed' else self.kind} it: {self.detail}"

    def __str__(self) -> str:
        shown = f"; a reproducer is in {self.reproducer}" if self.reproducer else ""
        return f"the {self.op} node '{self.node}' runs on the fallback, as {self.reason}{shown}"


class Record:
    def __init__(
        self, handover: Handover, runtime: Backend, tolerance: Tolerance, reproducers: StrPath | None, *, fresh: bool
    ) -> None:
        """`reproducers` is the user's folder for them. With `fresh`, the cache is not read."""
        self.runtime, self.tolerance, self._handover, self._reproducers = runtime, tolerance, handover, reproducers
        self._key = cache.key("checks", handover.harness.digest(), runtime.cache_identity(), tolerance)
        stored = (not fresh and runtime.version is not None and cache.load(self._key)) or {"faults": {}, "passed": []}
        self.faults = {int(node): Fault(**fault) for node, fault in stored["faults"].items()}
        self._passed: list[str] = stored["passed"]

    def has_passed(self, members: Members, feeds: Sequence[Values]) -> bool:
        return all(_trial(members, kind) in self._passed for kind in self._kinds(feeds))

    def add_pass(self, members: Members, feeds: Sequence[Values]) -> None:
        self._passed += [_trial(members, kind) for kind in self._kinds(feeds)]

    def add_fault(self, failing: FailingNodes, feeds: Sequence[Values]) -> None:
        """Record failing nodes, given the `feeds` of their window. Faults that are alike share a reproducer."""
        ops, failure = self._handover.view.ops, failing.failure
        kind = ops[failing.culprits[-1]].type, failure.kind
        alike = (fault.reproducer for fault in self.faults.values() if (fault.op, fault.kind) == kind)
        folder = next(alike, None) or self._reproducer(failing, feeds)
        for node in failing.culprits:
            op = ops[node]
            self.faults[node] = Fault(self.runtime.name, op.name, op.type, failure.kind, failure.detail, folder)

    def save(self) -> None:
        if self.runtime.version is not None:
            faults = {str(node): vars(fault) for node, fault in self.faults.items()}
            cache.store(self._key, {"faults": faults, "passed": self._passed})

    def _kinds(self, feeds: Sequence[Values]) -> set[str]:
        arrays, rounds = map(self._handover.arrays, feeds), self.runtime.precision is not None
        return {
            cache.digest(sorted((name, _kind(value)) for name, value in feed.items()), rounds and magnitudes(feed))
            for feed in arrays
        }

    def _reproducer(self, failing: FailingNodes, feeds: Sequence[Values]) -> str | None:
        handover, failure, op = self._handover, failing.failure, self._handover.view.ops[failing.culprits[-1]]
        folder = Path(self._reproducers or cache.folder() / "reproducers", cache.digest(self._key, op.name)[:12])
        inputs = list(map(handover.arrays, feeds)) if self._reproducers else []  # the cache holds no user's data
        manifest = {"backend": self.runtime.cache_identity(), "node": op.name, "op": op.type, "kind": failure.kind}
        manifest["detail"] = failure.detail
        with contextlib.suppress(Failure, InputError, OSError):  # the run goes on without one
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            with reproducer_folder(folder, FORMAT, manifest, inputs) as scratch:
                handover.write_piece(failing.window, self.runtime, feeds[0], scratch)
            return str(folder)
        return None


def magnitudes(arrays: Values) -> tuple[object, ...]:
    """Each array's peak, to a factor of 4. A runtime that rounds may be right at one magnitude, and not at another."""
    numbers = sorted((name, each) for name, each in arrays.items() if isinstance(each, np.ndarray))
    peaks = ((name, Ranges().measure(each).peak) for name, each in numbers)
    return tuple((name, math.frexp(peak)[1] // 2 if 0 < peak < math.inf else peak) for name, peak in peaks)


def _trial(members: Members, kind: str) -> str:
    return cache.digest(list(members), kind)


def _kind(value: Any) -> object:
    """Classify an input, as a pass vouches only for its like: runtimes go wrong on large, negative or odd values."""
    if not isinstance(value, np.ndarray) or not value.size:
        return None
    if value.dtype.kind in "iu":
        low, high = int(value.min()), int(value.max())
        return low < 0, max(-low, high).bit_length() // 16
    return not is_float(value.dtype) or bool(np.isfinite(value).all())
