"""A plan whose segments can be called, one after another."""

import threading
from collections.abc import Sequence
from typing import Any

from passwright.backends.base import Backend
from passwright.backends.handover import Handover
from passwright.backends.piece import on_disk
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.base.errors import LOG, first_line
from passwright.base.wording import printable
from passwright.planning.placement import Segment
from passwright.planning.plan import Plan
from passwright.verification.executable import Chain, Executable, Values
from passwright.verification.harness import Compiled


class CompiledSegment(Executable):
    """One segment. It is compiled on its first call, when the ranks of all its inputs are known."""

    def __init__(
        self,
        handover: Handover,
        segment: Segment,
        runtime: Backend | None,
        threads: int | None,
        *,
        optimize: bool = True,
    ) -> None:
        """With no `runtime` it runs on the fallback, whose own optimisations `optimize` allows."""
        self.segment = segment
        self.inputs, self.outputs = handover.harness.edges(segment.members)
        self._handover, self._runtime, self._threads, self._optimize = handover, runtime, threads, optimize
        self._lock = threading.Lock()
        self._compiled: Compiled | None = None
        self._on_fallback: Compiled | None = None
        self._warned = False

    def __call__(self, feed: Values) -> Values:
        return dict(zip(self.outputs, self._results(feed)))

    def _results(self, feed: Values) -> Sequence[Any]:
        if self._runtime is None:
            return self.on_fallback(feed)
        try:
            return (self._compiled or self._compile(self._runtime, feed))(feed)
        except Exception as error:
            cause = first_line(error)
        results = self.on_fallback(feed)  # if this fails too, the inputs are to blame
        if not self._warned:
            self._warned = True
            LOG.warning(printable(f"a partition on {self.segment.backend} failed, and the fallback stood in: {cause}"))
        return results

    def on_fallback(self, feed: Values) -> Sequence[Any]:
        try:
            return (self._on_fallback or self._compile_fallback())(feed)
        except Exception as error:
            raise self._handover.harness.refusal(error) from error.__cause__

    def _compile(self, runtime: Backend, feed: Values) -> Compiled:
        with self._lock:
            if self._compiled is None:
                try:
                    self._compiled = self._handover.compile(self.segment.members, runtime, feed, self._threads)
                except Exception:
                    self._compiled = self.on_fallback  # rather than compile in vain on every call
                    raise
            return self._compiled

    def _compile_fallback(self) -> Compiled:
        with self._lock:
            if self._on_fallback is None:
                if self._handover.fallback is None:
                    self._on_fallback = self._handover.harness.load_group(self.segment.members)
                else:
                    with on_disk(self._handover.piece(self.segment.members, {}), self._threads) as piece:
                        self._on_fallback = OnnxRuntime(optimize=self._optimize).compile(piece)
            assert self._on_fallback is not None
            return self._on_fallback


class CompiledPlan(Chain):
    def __init__(self, handover: Handover, plan: Plan, segments: Sequence[CompiledSegment]) -> None:
        self.handover, self.plan = handover, plan
        has_effects = handover.harness.has_effects
        self.segments = [each for each in segments if each.outputs or has_effects(each.segment.members)]
        super().__init__(self.segments, handover.harness.result_names())
