"""Running the stages of a split model in this process."""

import copy
import gc
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from passwright.base.errors import InputError
from passwright.running.checking import Settings
from passwright.running.engine import Engine
from passwright.running.faults import Fault
from passwright.running.streaming import Pending
from passwright.stages.split_model import SplitModel
from passwright.verification.harness import Values


class LocalStages(SplitModel):
    def __init__(self, path: Path, settings: Settings, *, resident: bool) -> None:
        """Unless they are `resident`, stages are loaded for each call, and only one is ever in memory."""
        super().__init__(path)
        self._settings, self._resident = settings, resident
        self._engines: dict[int, Engine] = {}
        self._faults: dict[Fault, None] = {}
        self._threads = [ThreadPoolExecutor(1) for _ in self.links]

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults)

    def __call__(self, given: object) -> Values:
        return self._run([given], check=False)[0]

    def check(self, given: Sequence[object]) -> None:
        self._run(given, check=True)

    def submit(self, given: object) -> Pending:
        """Each stage has a thread, as runtimes release the interpreter's lock."""
        if not self._threads:
            raise InputError("the runner is closed")
        feed = copy.deepcopy(self.feed(given))  # the caller may fill the same arrays again
        if not self._resident:
            return lambda: self(feed)
        last = Future[list[Values]]()
        last.set_result([feed])
        for number, thread in enumerate(self._threads):
            last = thread.submit(lambda at, before: self._run_stage(at, before.result(), check=False), number, last)
        return lambda: self.results(last.result()[0])

    def close(self) -> None:
        while self._threads:
            self._threads.pop().shutdown()

    def _run(self, given: Sequence[object], *, check: bool) -> list[Values]:
        runs = list(map(self.feed, given))
        for number in range(len(self.links)):
            runs = self._run_stage(number, runs, check=check)
            if not self._resident:
                gc.collect()  # the stage's sessions hang in cycles
        return list(map(self.results, runs))

    def _run_stage(self, number: int, runs: Sequence[Values], *, check: bool) -> list[Values]:
        engine = self._engines.get(number) or Engine(self.harnesses[number], self._settings)
        if self._resident:
            engine = self._engines.setdefault(number, engine)
        results = self.links[number].run(engine, runs, check=check)
        self._faults.update(dict.fromkeys(engine.faults))
        return results
