"""A split model as its runners see it: its inputs, and what each stage reads and hands on."""

import gc
from pathlib import Path
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.planning.plan import Plan
from passwright.running.checking import Settings
from passwright.running.engine import Engine, harness_for
from passwright.running.faults import Fault
from passwright.stages.manifest import StageFile, read_manifest
from passwright.verification.executable import Executable, Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.feeds import conformed

_WORTH_COLLECTING = 2**20


class Link(NamedTuple):
    """One stage in the chain."""

    stage: StageFile
    handed_on: frozenset[str]
    """The values that a later stage or the caller needs."""


class Stage(Executable):
    """One stage, which checks its partitions on its first call."""

    def __init__(self, file: StageFile, harness: Harness, settings: Settings, *, resident: bool = True) -> None:
        """Unless it is `resident`, it is loaded for each call."""
        self.inputs, self._harness, self._settings = file.inputs, harness, settings
        self._engine = Engine(harness, settings) if resident else None
        self._bytes = file.bytes
        self.faults: dict[Fault, None] = {}

    def __call__(self, feed: Values, *, check: bool = False) -> Values:
        engine = self._engine or Engine(self._harness, self._settings)
        if check:
            engine.check([feed])
        outputs = engine(feed)
        self.faults.update(dict.fromkeys(engine.faults))
        if self._engine is None:
            del engine
            if self._bytes > _WORTH_COLLECTING:
                gc.collect()  # its sessions hang in cycles
        return outputs


class Checked(Executable):
    """A stage that checks its partitions on every feed."""

    def __init__(self, stage: Stage) -> None:
        self.inputs, self._stage = stage.inputs, stage

    def __call__(self, feed: Values) -> Values:
        return self._stage(feed, check=True)


class SplitModel:
    def __init__(self, path: Path) -> None:
        self.manifest, self.folder = read_manifest(path), path.parent
        stages, outputs = self.manifest.stages, self.manifest.outputs
        self.harnesses = [harness_for(self.folder / stage.file) for stage in stages]
        self.links = [
            Link(stage, frozenset(outputs).union(*(later.inputs for later in stages[number + 1 :])))
            for number, stage in enumerate(stages)
        ]
        specs = {spec.name: spec for harness in self.harnesses for spec in harness.inputs}
        self._specs = [specs.get(name) or InputSpec(name, None, None) for name in self.manifest.inputs]
        for stage, harness in zip(stages, self.harnesses):
            if not set(stage.outputs).issubset(harness.result_names()):
                raise InputError(f"{self.folder / stage.file} does not give the outputs that {path} lists for it")

    @property
    def plan(self) -> Plan:
        raise InputError("a split model has no one plan, but one for each stage")

    def feed(self, given: object) -> Values:
        return conformed(given, self._specs)

    def results(self, values: Values) -> Values:
        return {name: values[name] for name in self.manifest.outputs}
