"""Running the stages of a split model, one after another."""

import gc
from collections.abc import Sequence
from pathlib import Path

from passwright.base.errors import InputError
from passwright.planning.plan import Plan
from passwright.running.checking import Settings
from passwright.running.engine import Engine, harness_for
from passwright.running.faults import Fault
from passwright.stages.manifest import StageFile, read_manifest
from passwright.verification.feeds import conformed
from passwright.verification.harness import InputSpec, Values


class LocalStages:
    def __init__(self, path: Path, settings: Settings, *, resident: bool) -> None:
        """Unless they are `resident`, stages are loaded for each call, and only one is ever in memory."""
        self._manifest, self._folder = read_manifest(path), path.parent
        self._settings, self._resident = settings, resident
        self._engines: dict[str, Engine] = {}
        self._faults: dict[Fault, None] = {}
        self._harnesses = {stage.file: harness_for(self._folder / stage.file) for stage in self._manifest.stages}
        specs = {spec.name: spec for harness in self._harnesses.values() for spec in harness.inputs}
        self._specs = [specs.get(name) or InputSpec(name, None, None) for name in self._manifest.inputs]
        for stage in self._manifest.stages:
            if not set(stage.outputs).issubset(self._harnesses[stage.file].result_names()):
                raise InputError(f"{self._folder / stage.file} does not give the outputs that {path} lists for it")

    @property
    def plan(self) -> Plan:
        raise InputError("a split model has no one plan, but one for each stage")

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults)

    def __call__(self, given: object) -> Values:
        return self._run([given], check=False)[0]

    def check(self, given: Sequence[object]) -> None:
        self._run(given, check=True)

    def _run(self, given: Sequence[object], *, check: bool) -> list[Values]:
        manifest, runs = self._manifest, [conformed(each, self._specs) for each in given]
        for number, stage in enumerate(manifest.stages):
            needed = {*manifest.outputs, *(name for later in manifest.stages[number + 1 :] for name in later.inputs)}
            feeds = [{name: values[name] for name in stage.inputs if name in values} for values in runs]
            results = self._run_stage(stage, feeds, check=check)
            runs = [{k: v for k, v in (old | new).items() if k in needed} for old, new in zip(runs, results)]
            if not self._resident:
                gc.collect()  # the stage's sessions hang in cycles
        return [{name: values[name] for name in manifest.outputs} for values in runs]

    def _run_stage(self, stage: StageFile, feeds: Sequence[Values], *, check: bool) -> list[Values]:
        engine = self._engines.get(stage.file) or Engine(self._harnesses[stage.file], self._settings)
        if self._resident:
            engine = self._engines.setdefault(stage.file, engine)
        if check:
            engine.check(feeds)
        results = list(map(engine, feeds))
        self._faults.update(dict.fromkeys(engine.faults))
        return results
