"""A plan as steps that can be called, one after another."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passwright.backends.base import Backend, Compiled
from passwright.backends.pieces import on_disk
from passwright.planning.plan import Plan, Stage
from passwright.running.host import Host
from passwright.text import first_line, printable
from passwright.verification.harness import Values

LOG = logging.getLogger("passwright")


class Step:
    """One stage. It is compiled on its first call, when the ranks of all its inputs are known."""

    def __init__(
        self, host: Host, stage: Stage, runtime: Backend | None, threads: int | None, *, optimize: bool = True
    ) -> None:
        """With no `runtime` it runs on the fallback, whose own optimisations `optimize` allows."""
        self.stage = stage
        self.inputs, self.outputs = host.edges(stage.members)
        self._host, self._runtime, self._threads, self._optimize = host, runtime, threads, optimize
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
            raise self._host.refusal(error) from error.__cause__

    def _compile(self, runtime: Backend, feed: Values) -> Compiled:
        with self._lock:
            if self._compiled is None:
                try:
                    with on_disk(self._host.piece(self.stage.members, feed), self._threads) as piece:
                        compiled = runtime.compile(piece)
                except Exception:
                    self._compiled = self.on_fallback  # rather than compile in vain on every call
                    raise
                safe = compiled if runtime.reentrant else _taking_turns(compiled)
                self._compiled = self._host.adapted(self.stage.members, safe)
            return self._compiled

    def _compile_fallback(self) -> Compiled:
        with self._lock:
            if self._on_fallback is None:
                self._on_fallback = self._host.on_fallback(self.stage.members, self._threads, optimize=self._optimize)
            return self._on_fallback


class Schedule:
    """It holds nothing of any one call, so threads can share it."""

    def __init__(self, host: Host, plan: Plan, steps: Sequence[Step]) -> None:
        self.host, self.plan = host, plan
        self.steps = [step for step in steps if step.outputs or host.has_effects(step.stage.members)]
        last_use = {name: step for step in self.steps for name in step.inputs if name not in host.results}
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


def _taking_turns(compiled: Compiled) -> Compiled:
    lock = threading.Lock()

    def call(feed: Values) -> Sequence[Any]:
        with lock:
            return [np.array(each) if hasattr(each, "shape") else each for each in compiled(feed)]

    return call
