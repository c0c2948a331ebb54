"""`Runner`: run a model with each partition on its backend."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from passwright.api.options import prefill_path
from passwright.backends.targets import devices_from
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.wording import as_names
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.running import sequence as sequences
from passwright.running.checking import Settings
from passwright.running.engine import Engine, harness_for
from passwright.running.faults import Fault
from passwright.running.streaming import Stream
from passwright.stages.local import LocalStages
from passwright.stages.manifest import manifest_path
from passwright.stages.on_ray import RayStages
from passwright.verification.sequences.state import State
from passwright.verification.tolerance import Tolerance


class Runner:
    """A model that runs each partition on its backend, and the rest on the fallback. Threads may share it.

    `model` is ONNX, an `ExportedProgram`, a file of either, or the manifest of a split model. `backend` and the
    planning options are as for `partition`. The first call checks each partition against the reference, in a
    child process, and plans again without the nodes that fail; `recheck` does so even if the cache has the outcome.
    `tune` keeps partitions only where they are measured to win. With `resident=False`, a split model has only
    one stage in memory at a time. With `ray`, each of its stages is a Ray actor: on the cluster at that address, on
    the one that the program is on, or else on a private one, which ends with `close` or the `with` block.
    Reproducers of faults are written with their inputs into the folder `reproducer`, or else without them into the
    cache. `trust` lets a `.pt2` file run code of its own.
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
        minimize: Literal["partitions", "latency"] | None = None,
        ray: bool | str = False,
        reproducer: StrPath | None = None,
        trust: bool = False,
    ) -> None:
        target = Target(devices_from(backend), pin or {}, as_names(exclude), together, min_size, minimize)
        if idle := [each.name for each in target.backends if each.has_runtime and not each.can_run]:
            raise InputError(f"{idle[0]} only compiles, and can't run a model on this machine")
        if threads is not None and threads < 1:
            raise InputError(f"threads must be 1 or more, not {threads}")
        if tune and (pin or require_all):
            raise InputError("tuning moves nodes to the fallback, so it can't go with pinning or requiring them")
        settings = Settings(target, require_all, threads, check, recheck, tune, tolerance, reproducer)
        self._settings, self._path = settings, Path(model).absolute() if isinstance(model, str | os.PathLike) else None
        self._states: dict[frozenset[tuple[str, str]], State | None] = {}
        self._engine: Engine | LocalStages | RayStages
        if (manifest := manifest_path(model)) is None:
            if ray:
                raise InputError("Ray runs the stages of a split model; make some with split, and give their manifest")
            self._engine = Engine(harness_for(model, trust=trust), settings)
        elif pin or exclude or together:
            raise InputError("nodes can be pinned, excluded or kept together only in a model that is not split")
        elif ray:
            self._engine = RayStages(manifest, settings, ray if isinstance(ray, str) else None)
        else:
            self._engine = LocalStages(manifest, settings, resident=resident)

    def __call__(self, inputs: object) -> dict[str, Any]:
        """From an `.npz` file, a mapping by name or a tuple by position, to arrays by output name."""
        return self._engine(inputs)

    def map(self, feeds: Iterable[object], *, in_flight: int | None = None) -> Iterator[dict[str, Any]]:
        """The results for many feeds, in order. The stages of a split model work on several at once.

        At most `in_flight` are under way: by default, two for each stage. For a feed that fails, `next` raises an
        `InputError`, and the iterator goes on with the others.
        """
        if isinstance(feeds, Mapping | str):
            raise InputError("map takes many feeds; call the runner itself with one")
        if in_flight is not None and in_flight < 1:
            raise InputError(f"in_flight must be 1 or more, not {in_flight}")
        if isinstance(self._engine, Engine):
            return Stream(feeds, self._engine.submit, 1)
        return Stream(feeds, self._engine.submit, in_flight or 2 * len(self._engine.links))

    def sequence(self, state: Mapping[str, str] | None = None) -> sequences.Sequence:
        """A new sequence of calls, which feeds the model's cache or other state back.

        `state` names pairs that the graph does not show, as `{output: input}`. The prefill graph of a model with a
        static cache is used if it lies beside the model's file.
        """
        key = frozenset((state or {}).items())
        if key not in self._states:
            self._states[key] = self._engine.state(state or {})
        if (found := self._states[key]) is None:
            raise InputError("no output of the model is seen to continue an input; name them, as state={'OUT': 'IN'}")
        if isinstance(self._engine, RayStages):
            return sequences.Sequence(self._engine.stepper(found))
        if isinstance(self._engine, LocalStages):
            return sequences.Sequence(sequences.stepper_for(found, self._engine, self._engine.manifest.inputs))
        return sequences.Sequence(_stepper(found, self._engine), self._prefill)

    @functools.cached_property
    def _prefill(self) -> sequences.Stepper | None:
        if not isinstance(self._engine, Engine) or self._path is None or not prefill_path(self._path).is_file():
            return None
        harness, own = harness_for(prefill_path(self._path)), self._engine.state({})
        if (state := harness.state({})) is None or own is None or own.pair is None or state.pair != own.pair:
            return None  # it is left from another build
        return _stepper(state, Engine(harness, self._settings))

    def close(self) -> None:
        """End its threads, its actors and any private cluster."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, *inputs: object) -> None:
        """Check the partitions on these feeds too, and plan again if one fails."""
        self._engine.check(inputs)

    @property
    def plan(self) -> Plan:
        """The plan as it stands after checking and tuning."""
        return self._engine.plan

    @property
    def faults(self) -> list[Fault]:
        """The nodes that a runtime accepted and then got wrong."""
        return self._engine.faults


def _stepper(state: State, engine: Engine) -> sequences.Stepper:
    return sequences.stepper_for(state, engine, [spec.name for spec in engine.harness.inputs])


def engine_of(runner: Runner) -> Engine | LocalStages | RayStages:
    """What does the runner's work, for `bench` to time its parts."""
    return runner._engine  # noqa: SLF001
