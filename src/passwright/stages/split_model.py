"""A split model as its runners see it: its inputs, and what each stage reads and hands on."""

import gc
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.onnx.decoders.metadata import state_of
from passwright.planning.plan import Plan
from passwright.running.checking import Settings
from passwright.running.engine import Engine, harness_for
from passwright.running.faults import Fault
from passwright.stages.joining import joined
from passwright.stages.manifest import StageFile, read_manifest
from passwright.verification.executable import Executable, Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.feeds import conformed
from passwright.verification.sequences.state import Carried, State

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
        self.manifest, self.folder, self._path = read_manifest(path), path.parent, path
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

    def state(self, pairs: Mapping[str, str]) -> State | None:
        return state_of(joined(self._path)[0], pairs)

    def owned_by_stages(self, state: State) -> list[State]:
        """For each stage, the state that it continues and that no other stage reads."""

        def is_own(carried: Carried, stage: StageFile) -> bool:
            names = {carried.input.name, carried.output}
            readers = [each for each in self.manifest.stages if not names.isdisjoint(each.inputs)]
            is_continued = carried.output in stage.outputs or carried.output not in self.manifest.outputs
            return readers == [stage] and is_continued

        return [State(tuple(each for each in state.carried if is_own(each, stage))) for stage in self.manifest.stages]

    def feed(self, given: object, without: Collection[str] = ()) -> Values:
        return conformed(given, [spec for spec in self._specs if spec.name not in without])

    def results(self, values: Values) -> Values:
        return {name: values[name] for name in self.manifest.outputs}
