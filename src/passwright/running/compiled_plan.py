"""A plan as steps that can be called, one after another."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from passwright.backends.base import Backend
from passwright.backends.handover import Handover
from passwright.backends.onnxruntime import OnnxRuntime
from passwright.backends.piece import on_disk
from passwright.base.errors import LOG, first_line
from passwright.base.wording import printable
from passwright.planning.placement import Stage
from passwright.planning.plan import Plan
from passwright.verification.harness import Compiled, Values


class Step:
    """One stage. It is compiled on its first call, when the ranks of all its inputs are known."""

    def __init__(
        self, handover: Handover, stage: Stage, runtime: Backend | None, threads: int | None, *, optimize: bool = True
    ) -> None:
        """With no `runtime` it runs on the fallback, whose own optimisations `optimize` allows."""
        self.stage = stage
        self.inputs, self.outputs = handover.harness.edges(stage.members)
        self._handover, self._runtime, self._threads, self._optimize = handover, runtime, threads, optimize
        self._lock = threading.Lock()
        self._compiled: Compiled | None = None
        self._on_fallback: Compiled | None = None
        self._warned = False

    def __call__(self, feed: Values) -> Sequence[Any]:
        if self._runtime is None:
            return self.on_fallback(feed)
        try:
            return (self._compiled or self._compile(self._runtime, feed))(feed)
        except Exception as error:
            cause = first_line(error)
        results = self.on_fallback(feed)  # if this fails too, the inputs are to blame
        if not self._warned:
            self._warned = True
            LOG.warning(printable(f"a partition on {self.stage.backend} failed, and the fallback stood in: {cause}"))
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
                    self._compiled = self._handover.compile(self.stage.members, runtime, feed, self._threads)
                except Exception:
                    self._compiled = self.on_fallback  # rather than compile in vain on every call
                    raise
            return self._compiled

    def _compile_fallback(self) -> Compiled:
        with self._lock:
            if self._on_fallback is None:
                if self._handover.fallback is None:
                    self._on_fallback = self._handover.harness.load_group(self.stage.members)
                else:
                    with on_disk(self._handover.piece(self.stage.members, {}), self._threads) as piece:
                        self._on_fallback = OnnxRuntime(optimize=self._optimize).compile(piece)
            assert self._on_fallback is not None
            return self._on_fallback


class CompiledPlan:
    """It holds nothing of any one call, so threads can share it."""

    def __init__(self, handover: Handover, plan: Plan, steps: Sequence[Step]) -> None:
        self.handover, self.plan = handover, plan
        self.steps = [step for step in steps if step.outputs or handover.harness.has_effects(step.stage.members)]
        kept = set(handover.harness.result_names())
        last_use = {name: step for step in self.steps for name in step.inputs if name not in kept}
        self._spent = [(step, [name for name in step.inputs if last_use.get(name) is step]) for step in self.steps]

    def __call__(self, feed: Values, watch: Callable[[Step, Values], None] | None = None) -> Values:
        """The model's results, among other values. `watch` sees each step with its inputs, before it runs."""
        values = dict(feed)
        for step, spent in self._spent:
            inputs = {name: values[name] for name in step.inputs}
            if watch:
                watch(step, inputs)
            values.update(zip(step.outputs, step(inputs)))
            for name in spent:
                del values[name]
        return values
