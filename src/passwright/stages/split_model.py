"""A split model as its runners see it: its inputs, and what each stage reads and hands on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.planning.plan import Plan
from passwright.running.engine import Engine, harness_for
from passwright.stages.manifest import StageFile, read_manifest
from passwright.verification.feeds import conformed
from passwright.verification.harness import InputSpec, Values


class Link(NamedTuple):
    """One stage in the chain."""

    stage: StageFile
    handed_on: frozenset[str]
    """The values that a later stage or the caller needs."""

    def run(self, engine: Engine, runs: Sequence[Values], *, check: bool = False) -> list[Values]:
        """For each run, from the values that earlier stages handed on to those that this one does."""
        feeds = [{name: values[name] for name in self.stage.inputs if name in values} for values in runs]
        if check:
            engine.check(feeds)
        merged = (values | engine(feed) for values, feed in zip(runs, feeds))
        return [{name: value for name, value in values.items() if name in self.handed_on} for values in merged]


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
