"""Running the stages of a split model in this process."""

import copy
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from passwright.base.errors import InputError
from passwright.running.checking import Settings
from passwright.running.faults import Fault
from passwright.running.streaming import Pending
from passwright.stages.split_model import Checked, SplitModel, Stage
from passwright.verification.executable import Chain, Values


class LocalStages(SplitModel):
    def __init__(self, path: Path, settings: Settings, *, resident: bool) -> None:
        """Unless they are `resident`, stages are loaded for each call, and only one is ever in memory."""
        super().__init__(path)
        self._resident = resident
        files = zip(self.manifest.stages, self.harnesses)
        self._stages = [Stage(file, harness, settings, resident=resident) for file, harness in files]
        self._whole = Chain(self._stages, self.manifest.outputs)
        self._alone = [Chain([stage], link.handed_on) for stage, link in zip(self._stages, self.links)]
        self._threads = [ThreadPoolExecutor(1) for _ in self.links]

    @property
    def faults(self) -> list[Fault]:
        return [fault for stage in self._stages for fault in stage.faults]

    def __call__(self, given: object) -> Values:
        return self._whole(self.feed(given))

    def check(self, given: Sequence[object]) -> None:
        checked = Chain(list(map(Checked, self._stages)), ())
        for feed in map(self.feed, given):
            checked(feed)

    def submit(self, given: object) -> Pending:
        """Start a feed through the stages. Each has a thread, as runtimes release the interpreter's lock."""
        if not self._threads:
            raise InputError("the runner is closed")
        feed = copy.deepcopy(self.feed(given))  # the caller may fill the same arrays again
        if not self._resident:
            return lambda: self(feed)
        last = Future[Values]()
        last.set_result(feed)
        for alone, thread in zip(self._alone, self._threads):
            last = thread.submit(lambda stage, before: stage(before.result()), alone, last)
        return lambda: self.results(last.result())

    def close(self) -> None:
        while self._threads:
            self._threads.pop().shutdown()
