"""What is known about one model on one runtime: the nodes that it gets wrong, and the partitions that passed."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from passwright.backends import cache
from passwright.backends.base import Backend
from passwright.backends.child import Failure, Kind
from passwright.errors import InputError
from passwright.files import atomic_folder
from passwright.formats import Format
from passwright.onnx import writer
from passwright.running.host import Host, Members
from passwright.running.narrowing import Conviction
from passwright.verification.compare import Tolerance, is_float
from passwright.verification.feeds import write_npz
from passwright.verification.harness import Values

FORMAT = Format("passwright-fault", 1, "record of a fault")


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
    """A folder with a small model that shows it, and its inputs. None if there is no such model."""

    @property
    def reason(self) -> str:
        return f"{self.backend} {self.kind}{' on' * (self.kind == 'crashed')} it: {self.detail}"

    def __str__(self) -> str:
        shown = f"; a reproducer is in {self.reproducer}" if self.reproducer else ""
        return f"the {self.op} node '{self.node}' runs on the fallback, as {self.reason}{shown}"


class Record:
    def __init__(self, host: Host, runtime: Backend, tolerance: Tolerance, *, fresh: bool) -> None:
        self.runtime, self.tolerance, self._host = runtime, tolerance, host
        self._key = cache.key("checks", host.digest, runtime._identity(), tolerance)
        stored = (not fresh and runtime.version is not None and cache.load(self._key)) or {"faults": {}, "passed": []}
        self.faults = {int(node): Fault(**fault) for node, fault in stored["faults"].items()}
        self._passed: list[str] = stored["passed"]

    def has_passed(self, members: Members, feeds: Sequence[Values]) -> bool:
        return all(_trial(members, kind) in self._passed for kind in self._kinds(feeds))

    def acquit(self, members: Members, feeds: Sequence[Values]) -> None:
        self._passed += [_trial(members, kind) for kind in self._kinds(feeds)]

    def convict(self, conviction: Conviction, feeds: Sequence[Values]) -> None:
        """`feeds` are the inputs of its window. Faults that are alike share one reproducer."""
        ops, failure = self._host.view.ops, conviction.failure
        kind = ops[conviction.culprits[-1]].type, failure.kind
        alike = (fault.reproducer for fault in self.faults.values() if (fault.op, fault.kind) == kind)
        folder = next(alike, None) or self._reproducer(conviction, feeds)
        for node in conviction.culprits:
            op = ops[node]
            self.faults[node] = Fault(self.runtime.name, op.name, op.type, failure.kind, failure.detail, folder)

    def save(self) -> None:
        if self.runtime.version is not None:
            faults = {str(node): vars(fault) for node, fault in self.faults.items()}
            cache.store(self._key, {"faults": faults, "passed": self._passed})

    def _kinds(self, feeds: Sequence[Values]) -> set[str]:
        return {cache.digest(sorted((k, _kind(v)) for k, v in self._host.arrays(feed).items())) for feed in feeds}

    def _reproducer(self, conviction: Conviction, feeds: Sequence[Values]) -> str | None:
        host, failure, op = self._host, conviction.failure, self._host.view.ops[conviction.culprits[-1]]
        folder = cache.folder() / "reproducers" / cache.digest(self._key, op.name)[:12]
        inputs = [f"inputs{number or ''}.npz" for number in range(len(feeds))]
        manifest = {
            "backend": self.runtime._identity(),
            "node": op.name,
            "op": op.type,
            "kind": failure.kind,
            "detail": failure.detail,
            "inputs": inputs,
        }
        with contextlib.suppress(Failure, InputError, OSError):  # the run goes on without one
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            with atomic_folder(folder) as scratch:
                writer.write(host.piece(conviction.window, feeds[0]), scratch / "model.onnx")
                for name, feed in zip(inputs, feeds):
                    write_npz(scratch / name, host.arrays(feed))
                FORMAT.write(scratch / "fault.json", manifest)
            return str(folder)
        return None


def _trial(members: Members, kind: str) -> str:
    return cache.digest(list(members), kind)


def _kind(value: Any) -> object:
    """Passing on one input vouches only for those like it: runtimes go wrong on large, negative or odd values."""
    if not isinstance(value, np.ndarray) or not value.size:
        return None
    if value.dtype.kind in "iu":
        low, high = int(value.min()), int(value.max())
        return low < 0, max(-low, high).bit_length() // 16
    return not is_float(value.dtype) or bool(np.isfinite(value).all())
