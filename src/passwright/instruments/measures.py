"""Instruments that record something about each pass."""

import difflib
import time
from typing import Any

from passwright.passes.dialect import Dialect
from passwright.passes.instrument import Instrument, Step


class Timing(Instrument):
    """How long each pass took: `records` holds (step, seconds)."""

    def __init__(self) -> None:
        self.records: list[tuple[Step, float]] = []

    def before(self, step: Step, model: Any) -> None:
        if step.node is None:
            self._started = time.perf_counter()

    def after(self, step: Step, model: Any) -> None:
        if step.node is None:
            self.records.append((step, time.perf_counter() - self._started))


class NodeCounts(Instrument):
    """How many nodes each pass found and left: `records` holds (step, before, after)."""

    def __init__(self) -> None:
        self.records: list[tuple[Step, int, int]] = []

    def start(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def before(self, step: Step, model: Any) -> None:
        if step.node is None:
            self._found = self._dialect.count(model).total()

    def after(self, step: Step, model: Any) -> None:
        if step.node is None:
            self.records.append((step, self._found, self._dialect.count(model).total()))


class Diffs(Instrument):
    """What each pass did to the graph: `records` holds (step, unified diff) for those that did anything."""

    def __init__(self) -> None:
        self.records: list[tuple[Step, str]] = []

    def start(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def before(self, step: Step, model: Any) -> None:
        if step.node is None:
            self._lines = self._dialect.lines(model)

    def after(self, step: Step, model: Any) -> None:
        if step.node is None:
            sides = f"before {step.name}", f"after {step.name}"
            diff = difflib.unified_diff(self._lines, self._dialect.lines(model), *sides, n=1, lineterm="")
            if text := "\n".join(diff):
                self.records.append((step, text))
