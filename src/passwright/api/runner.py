"""`Runner`: run a model with each partition on its backend."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from passwright.api.options import PREFILL, path_beside
from passwright.backends.device import Device
from passwright.backends.placed import is_precompiled
from passwright.backends.targets import devices_from
from passwright.base.errors import LOG, InputError
from passwright.base.files import StrPath
from passwright.base.wording import as_names, printable
from passwright.fitting.description import Description, description_of, runnable
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.running import sequence as sequences
from passwright.running.checking import Settings
from passwright.running.engine import Engine, harness_for
from passwright.running.faults import Fault
from passwright.running.sizes import BySize
from passwright.running.streaming import Stream
from passwright.running.whole import WholeEngine
from passwright.sources.hub import model_file
from passwright.stages.local import LocalStages
from passwright.stages.manifest import manifest_path
from passwright.stages.on_ray import RayStages
from passwright.verification.harness import Harness
from passwright.verification.inputs.padding import Padding
from passwright.verification.sequences.state import State
from passwright.verification.tolerance import Tolerance


class Runner:
    """A model that runs each partition on its backend, and the rest on the fallback. Threads may share it.

    `model` is ONNX, an `ExportedProgram`, a file of either, or the manifest of a split model. `backend` and the
    planning options are as for `partition`; by default it runs on what it was built for, or else on onnxruntime.
    A built model keeps its placement there, pads its inputs if it was built for that, and uses the smallest of its
    graphs that fits. For any other, the first call checks each partition against the reference, in a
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
        backend: object = None,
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
        manifest = manifest_path(model)
        harness = None if manifest else harness_for(runnable(model_file(model)), trust=trust)
        description = description_of(harness.model) if harness else None
        devices = devices_from(backend) if backend is not None else _default_devices(harness, description)
        target = Target(devices, pin or {}, as_names(exclude), together, min_size, minimize)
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
        self._by_size: BySize | None = None
        if manifest is None:
            assert harness is not None
            if ray:
                raise InputError("Ray runs the stages of a split model; make some with split, and give their manifest")
            self._engine = _engine_for(harness, settings, self._path)
            if description and (description.padding or description.sizes):
                self._by_size = BySize([*self._smaller(description), (self._engine, description.padding)])
        elif pin or exclude or together:
            raise InputError("nodes can be pinned, excluded or kept together only in a model that is not split")
        elif ray:
            self._engine = RayStages(manifest, settings, ray if isinstance(ray, str) else None)
        else:
            self._engine = LocalStages(manifest, settings, resident=resident)

    def __call__(self, inputs: object) -> dict[str, Any]:
        """From an `.npz` file, a mapping by name or a tuple by position, to arrays by output name."""
        return (self._by_size or self._engine)(inputs)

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
            return Stream(feeds, lambda feed: functools.partial(self, feed), 1)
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
        path = self._path and path_beside(self._path, PREFILL)
        if not isinstance(self._engine, Engine) or path is None or not path.is_file():
            return None
        harness, own = harness_for(path), self._engine.state({})
        if (state := harness.state({})) is None or own is None or own.pair is None or state.pair != own.pair:
            return None  # it is left from another build
        return _stepper(state, _engine_for(harness, self._settings, path))

    def _smaller(self, main: Description) -> Iterator[tuple[Engine, Padding | None]]:
        """The graphs for other sizes that lie beside the main one, the smallest first."""
        if self._path is None or main.graph:
            return
        for name in sorted(filter(None, main.sizes), key=lambda name: math.prod(main.sizes[name].values())):
            if not (path := path_beside(self._path, name)).is_file():
                raise InputError(f"{self._path.name} was built together with {path.name}, which is not beside it")
            own = description_of((harness := harness_for(path)).model)
            if own is None or (own.original, own.sizes, own.devices) != (main.original, main.sizes, main.devices):
                raise InputError(f"{path} is from another build than {self._path.name}")
            yield _engine_for(harness, self._settings, path), own.padding

    def close(self) -> None:
        """End its threads, its actors and any private cluster."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, *inputs: object) -> None:
        """Check the partitions on these feeds too, and plan again if one fails."""
        if self._by_size is None:
            self._engine.check(inputs)
            return
        for engine, feed, *_ in map(self._by_size.chosen, inputs):
            engine.check([feed])

    @property
    def plan(self) -> Plan:
        """The plan as it stands after checking and tuning."""
        return (self._by_size.latest if self._by_size else self._engine).plan

    @property
    def faults(self) -> list[Fault]:
        """The nodes that a runtime accepted and then got wrong."""
        return self._engine.faults


def _default_devices(harness: Harness | None, description: Description | None) -> list[Device]:
    """What a model was built for, if that runs here. Else onnxruntime, which runs any model but a precompiled one."""
    is_compiled = harness is not None and harness.view.ir == "onnx" and is_precompiled(harness.model)
    problem = "name the backend to run it on"
    try:
        devices = devices_from(description.backends) if description and description.backends else []
        if devices and all(each.can_run for each in devices):
            return devices
    except InputError as error:
        problem = str(error)
        if not is_compiled:
            LOG.warning(printable(f"the model runs on the CPU, and not on what it was built for: {problem}"))
    if is_compiled:
        raise InputError(f"the model holds compiled code, which only its own backend runs; {problem}")
    return devices_from("onnxruntime")


def _engine_for(harness: Harness, settings: Settings, file: Path | None) -> Engine:
    """A model that is run as it was built is not planned or checked again, unless the user asks for that."""
    target, description = settings.target, description_of(harness.model)
    is_planned = settings.tune or settings.recheck or target != Target(target.backends)
    if harness.view.ir != "onnx" or len(target.backends) > 1:
        return Engine(harness, settings)
    device, is_built = target.backends[0], description is not None and description.promise is not None
    if device.toolchain is not None and (is_precompiled(harness.model) or (is_built and not is_planned)):
        return WholeEngine(harness, settings, file)
    was_judged_here = is_built and description and description.backends in ([], ["onnxruntime"])
    if was_judged_here and device.name == "onnxruntime" and not is_planned:
        return Engine(harness, dataclasses.replace(settings, check=False))
    return Engine(harness, settings)


def _stepper(state: State, engine: Engine) -> sequences.Stepper:
    return sequences.stepper_for(state, engine, [spec.name for spec in engine.harness.inputs])


def engine_of(runner: Runner, given: object) -> tuple[Engine | LocalStages | RayStages, object]:
    """What does the runner's work for a feed, and the feed as that takes it, for `bench` to time its parts."""
    by_size = runner._by_size  # noqa: SLF001
    return (runner._engine, given) if by_size is None else by_size.chosen(given)[:2]  # noqa: SLF001
