"""`Runner`: run a model with each partition on its backend."""

from collections.abc import Mapping, Sequence
from typing import Any

from passwright.backends.targets import backends_from, runtime_of
from passwright.base.errors import InputError
from passwright.base.wording import as_names
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.running.checking import Settings
from passwright.running.engine import Engine, harness_for
from passwright.running.faults import Fault
from passwright.stages.local import LocalStages
from passwright.stages.manifest import manifest_path
from passwright.verification.tolerance import Tolerance


class Runner:
    """A model that runs each partition on its backend, and the rest on the fallback. Threads may share it.

    `model` is ONNX, an `ExportedProgram`, a file of either, or the manifest of a split model. `backend` and the
    planning options are as for `partition`. The first call checks each partition against the reference, in a
    child process, and plans again without the nodes that fail; `recheck` does so even if the cache has the outcome.
    `tune` keeps partitions only where they are measured to win. With `resident=False`, a split model has only
    one stage in memory at a time.
    """

    def __init__(
        self,
        model: Any,
        backend: object = "onnxruntime",
        *,
        threads: int | None = None,
        check: bool = True,
        recheck: bool = False,
        tolerance: Tolerance | None = None,
        tune: bool = False,
        resident: bool = True,
        pin: Mapping[str, str] | None = None,
        exclude: str | Sequence[str] = (),
        together: Sequence[Sequence[str]] = (),
        min_size: int = 1,
        require_all: bool = False,
    ) -> None:
        target = Target(backends_from(backend), pin or {}, as_names(exclude), together, min_size)
        for each in target.backends:
            runtime_of(each)  # a rule that names two is refused now, and not on the first call
        if threads is not None and threads < 1:
            raise InputError(f"threads must be 1 or more, not {threads}")
        if tune and (pin or require_all):
            raise InputError("tuning moves nodes to the fallback, so it can't go with pinning or requiring them")
        settings = Settings(target, require_all, threads, check, recheck, tune, tolerance)
        self.engine: Engine | LocalStages
        """What does the work."""
        if (manifest := manifest_path(model)) is None:
            self.engine = Engine(harness_for(model), settings)
        elif pin or exclude or together:
            raise InputError("nodes can be pinned, excluded or kept together only in a model that is not split")
        else:
            self.engine = LocalStages(manifest, settings, resident=resident)

    def __call__(self, inputs: object) -> dict[str, Any]:
        """From an `.npz` file, a mapping by name or a tuple by position, to arrays by output name."""
        return self.engine(inputs)

    def check(self, *inputs: object) -> None:
        """Check the partitions on these feeds too, and plan again if one fails. Later calls check nothing."""
        self.engine.check(inputs)

    @property
    def plan(self) -> Plan:
        """The plan as it stands after checking and tuning."""
        return self.engine.plan

    @property
    def faults(self) -> list[Fault]:
        """The nodes that a runtime accepted and then got wrong."""
        return self.engine.faults
