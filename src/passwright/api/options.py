"""What a user can ask of `optimize`, `compile`, `diagnose` and `partition`.

Each option is declared here, once. The functions' signatures, their docstrings and the commands' flags follow.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from passwright.base.declarations import option
from passwright.base.errors import InputError
from passwright.base.files import StrPath, check_folder, check_writable, is_same_file
from passwright.base.wording import as_names
from passwright.measuring.budget import Budget, budget_from
from passwright.planning.assign import Target

if TYPE_CHECKING:
    from passwright.backends.device import Device
    from passwright.onnx.precision.formats import Format
    from passwright.passes.base import Pass
    from passwright.passes.instrument import Instrument
    from passwright.verification.tolerance import Tolerance

_BACKEND = "A runtime, a table, TABLE@RUNTIME or a support rule; or several, in order of priority."
_LARGEST_CACHE = 2**17


_SETTINGS = """ranges state outputs keep_inputs set_inputs dynamic_shapes fix_shapes dims freeze_inputs channels_last
    camera pixel_scale pixel_mean pixel_std pixel_order non_empty rename static_cache""".split()  # noqa: SIM905
"""The options that say which inputs and outputs a built model has. Recipes and built models store them."""
PREFILL = "prefill"


def path_beside(model: StrPath, graph: str) -> Path:
    """Where the graph of this name lies, if the job's main graph is at `model`."""
    return Path(model).with_suffix(f".{graph}{Path(model).suffix}") if graph else Path(model)


class Graph(NamedTuple):
    """One of the graphs that a job makes of its model."""

    name: str = ""
    """Empty for the main one. Any other has this in the name of its file."""
    output: StrPath | None = None
    own_options: Mapping[str, Any] = {}
    """Those that it has in place of the job's."""
    is_alone: bool = True
    is_apart: bool = False
    """Whether it is made of another model, such as the encoder, and so shares no choices with the others."""
    prefill_tokens: int | None = None
    """How many tokens the job's prefill graph takes, if there is one."""
    sizes: Mapping[str, Mapping[str, int]] = {}
    """If the job makes a graph for each of several sizes, the dimensions of each, by its name."""
    in_place: bool = False
    """Whether the user's own model is to become this one."""


@dataclass(frozen=True)
class _Subject:
    model: Any = option(MISSING, None, "A path, hf:OWNER/NAME, a ModelProto, an ir.Model, or a torch program.")
    backend: object = option(None, "--backend -b B", _BACKEND)
    _: KW_ONLY
    inputs: object = option(
        None, "--inputs PATH", "Real inputs: arrays, lines of text, pictures or sound, or a folder."
    )
    trust: bool = option(False, "--trust", "Let a .pt2 file run the code that it holds or names.")


@dataclass(frozen=True, kw_only=True)
class Demands:
    """The user's constraints on partitioning."""

    pin: Mapping[str, str] | None = option(None, "--pin PATTERN=B", "Put these nodes or source modules on a backend.")
    exclude: str | Sequence[str] = option((), "--exclude PATTERN", "Keep these nodes or modules on the fallback.")
    together: Sequence[Sequence[str]] = option((), "--together A,B", "Never part these runs of op types, or nodes.")
    min_size: int = option(1, "--min-size N", "Make no partition of fewer nodes.")
    require_all: bool = option(False, "--require-all", "Fail unless every node goes to a backend.")
    minimize: Literal["partitions", "latency"] | None = option(
        None, "--minimize partitions|latency", "Place nodes among the backends by this aim, and not by priority."
    )

    def target(self, devices: Sequence[Device]) -> Target[Device]:
        return Target(devices, self.pin or {}, as_names(self.exclude), self.together, self.min_size, self.plan_aim)

    @property
    def plan_aim(self) -> str | None:
        return self.minimize


@dataclass(frozen=True)
class PartitionOptions(Demands, _Subject):
    backend: object = option(MISSING, "--backend -b B", _BACKEND)


@dataclass(frozen=True, kw_only=True)
class Options(_Subject):
    """The options of all three jobs. The edits, from `custom_ops` to `static_cache`, are made in that order."""

    preprocess: str | Callable[[Any], Any] | None = option(
        None,
        "--preprocess FILE.py:FUNCTION",
        "Makes the arrays of one sample from a line of text or a file's path, in place of the model's own processor.",
    )
    passes: str | Pass | Iterable[object] = option("default", "--passes TEXT", "The pipeline of exact passes.")
    skip: str | Iterable[str] = option((), "--skip NAMES", "Leave out these passes, rules or lowerings.")
    plugins: Iterable[object] = option((), "--plugin FILE.py", "Run these files; their rules and passes become names.")
    instruments: Iterable[Instrument] = option((), None, "These see each step, and may veto it.")
    precision: Format | str | None = option(
        None,
        "--precision FORMAT",
        "'auto' narrows nodes as far as the backend needs, 'float32' nowhere, and a format such as 'float16' "
        "wherever the budget allows. 'int8' and 'int4' quantise down to that width, and 'w8a16', 'w8a8' and 'w4a16' "
        "to one format throughout.",
    )
    max_error: float | None = option(
        None,
        "--max-error E",
        "The budget for all inexact changes: a relative L2 distance. It is 0.02, or a built model's own.",
    )
    metric: str | Callable[[Any, Any], float] | None = option(
        None,
        "--metric NAME=LEAST",
        "Another budget: 'cosine=0.999', 'snr=30', 'top1=0.95' or, for logits, 'probability=0.02'. Or a function of an "
        "expected and an actual output, whose result `max_error` limits.",
    )
    ranges: Mapping[str, Sequence[float]] | None = option(
        None, "--range NAME=LOW,HIGH", "The values that an input will take. It outranks the graph and the samples."
    )
    state: Mapping[str, str] | None = option(
        None, "--state OUT=IN", "This output is fed back as this input, where the graph does not show that."
    )

    custom_ops: StrPath | Iterable[StrPath] = option((), "--custom-ops LIBRARY", "Have onnxruntime load these ops.")
    outputs: Sequence[str] | None = option(None, "--keep-output VALUE", "Keep only these outputs or inner values.")
    keep_inputs: Sequence[str] = option((), "--keep-input VALUE", "Make these inner values inputs.")
    set_inputs: Mapping[str, Any] | None = option(
        None, "--set-input NAME=VALUE", "Make these inputs constants, and fold the branches on them."
    )
    dynamic_shapes: Mapping[str, Sequence[int | str]] | None = option(
        None, "--dynamic NAME=N,3,224,224", "Give inputs shapes with dynamic sizes."
    )
    fix_shapes: Mapping[str, Sequence[int]] | None = option(
        None, "--fix-shape NAME=1,3,224,224", "Give inputs fixed shapes."
    )
    dims: Mapping[str, int | Sequence[int]] | None = option(
        None,
        "--dim NAME=SIZE",
        "Fix named dimensions everywhere. With several sizes, as in L=16,64, there is a graph for each.",
    )
    freeze_inputs: bool = option(False, "--freeze-inputs", "Make the inputs that have defaults constants.")
    channels_last: Sequence[str] = option((), "--channels-last NAME", "Take or give these images as NHWC.")
    camera: Literal["rgb", "bgr"] | None = option(
        None, "--camera rgb|bgr", "Take pictures as uint8 pixels in NHWC, with the channels in this order."
    )
    pixel_scale: float | None = option(
        None, "--pixel-scale X", "The model expects (pixel * scale - mean) / std. By default, as its processor says."
    )
    pixel_mean: Sequence[float] | None = option(None, "--pixel-mean X,Y,Z", "That mean, for each channel.")
    pixel_std: Sequence[float] | None = option(None, "--pixel-std X,Y,Z", "That deviation, for each channel.")
    pixel_order: Literal["rgb", "bgr"] | None = option(
        None, "--pixel-order rgb|bgr", "The order in which the model expects the channels; 'rgb' by default."
    )
    non_empty: bool = option(False, "--non-empty", "Promise that no batch or sequence is empty, which fusions need.")
    rename: Mapping[str, str] | None = option(None, "--rename OLD=NEW", "Rename inputs or outputs.")
    opset: int | None = option(None, "--opset N", "Convert the model to this opset, newer or older.")
    ir_version: int | None = option(None, "--ir-version N", "Set the IR version.")
    static_cache: int | None = option(
        None, "--static-cache N", "Give a decoder a cache of fixed size, for N tokens in all, and one token a call."
    )

    verify: bool = option(True, "--no-verify", "Whether to compare the results with the original's.")
    shapes: Mapping[str, Sequence[int]] | None = option(
        None, "--shape NAME=1,3,224,224", "Generate these inputs in these shapes."
    )
    tolerance: Tolerance | None = option(
        None, None, "When two results count as equal. It follows the dtype by default."
    )
    timeout: float | None = option(None, "--timeout SECONDS", "How long one run of an ONNX model may take.")
    time_limit: float | None = option(
        None,
        "--time-limit SECONDS",
        "How long the whole job may take. By default, a search for a model within the budget aims to end it in 600.",
    )
    unchecked_edits: bool = option(False, "--unchecked-edits", "Make an edit even if it can't be checked.")
    strict: bool = option(False, "--strict", "Fail, and write nothing, if verification is inconclusive.")
    on_mismatch: Literal["fail", "skip"] = option(
        "fail", "--on-mismatch fail|skip", "If the results change, fail or go on without the guilty steps."
    )
    reproducer: StrPath | None = option(
        None, "--reproducer FOLDER", "On a mismatch, write a small graph that shows it."
    )

    def __post_init__(self) -> None:
        if self.on_mismatch not in ("fail", "skip"):
            raise InputError(f"on_mismatch must be 'fail' or 'skip', not {self.on_mismatch!r}")
        if self.static_cache is not None and not 2 <= self.static_cache <= _LARGEST_CACHE:
            raise InputError(f"a static cache holds from 2 to {_LARGEST_CACHE:,} tokens, not {self.static_cache}")
        if self.time_limit is not None and not self.time_limit > 0:
            raise InputError(f"the time limit must be a positive number of seconds, not {self.time_limit}")
        if self.camera not in (None, "rgb", "bgr") or self.pixel_order not in (None, "rgb", "bgr"):
            raise InputError("the order of a picture's channels is 'rgb' or 'bgr'")
        if self.camera is None and any((self.pixel_scale, self.pixel_mean, self.pixel_std, self.pixel_order)):
            raise InputError("a pixel's figures are for camera input; give --camera too")
        if self.strict and not self.verify:
            raise InputError("strict needs verification, which is turned off")
        if self.reproducer is not None and self.verify:
            check_folder(self.reproducer)
        budget_from(self.metric, self.max_error)

    def settings(self) -> dict[str, Any]:
        """The edits, the ranges and the state that were asked for, as JSON would give them back."""
        given = {name: value for name in _SETTINGS if (value := getattr(self, name))}
        if self.dims:  # a size and a list of that one size mean the same
            given["dims"] = {name: [each[name] for each in self.sizes()] for name in self.dims}
        return dict(json.loads(json.dumps(given, default=_as_builtin)))

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """The options with stored settings. The user's own ranges and state outrank those."""
        stored = {name: value for name, value in settings.items() if name in _SETTINGS}
        stored["ranges"] = {**stored.get("ranges", {}), **(self.ranges or {})}
        stored["state"] = self.state or stored.get("state")
        return dataclasses.replace(self, **stored)

    def for_graph(self, graph: Graph) -> Self:
        return dataclasses.replace(self, **graph.own_options) if graph.own_options else self

    def sizes(self) -> list[dict[str, int]]:
        """The fixed dimensions of each graph, the largest first. The nth sizes of several dimensions go together."""
        lists = {name: [each] if np.isscalar(each) else list(each) for name, each in (self.dims or {}).items()}  # type: ignore[arg-type]
        count = max(map(len, lists.values()), default=1)
        for name, sizes in lists.items():
            if len(sizes) not in (1, count):
                raise InputError(f"'{name}' has {len(sizes)} sizes and another dimension {count}; give as many of each")
        rows: set[tuple[Any, ...]] = {tuple(each[at % len(each)] for each in lists.values()) for at in range(count)}
        return [dict(zip(lists, row)) for row in sorted(rows, reverse=True)]

    @property
    def budget(self) -> Budget:
        return budget_from(self.metric, self.max_error)

    def graphs(self) -> list[Graph]:
        """Those that the job builds, in that order."""
        if len(self.sizes()) > 1:
            raise InputError("give each dimension one size here; only optimize and compile make several graphs")
        return [Graph()]

    def files_written(self, graphs: Sequence[Graph]) -> dict[str, StrPath]:
        """The paths that the job writes, by what each is for."""
        return {"the reproducer": self.reproducer} if self.reproducer and self.verify else {}

    @property
    def default_precision(self) -> str:
        return "auto"


@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions(Options):
    ranked: int = option(20, "--ranked N", "How many nodes to rank.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranked < 1:
            raise InputError(f"the number of nodes to rank must be at least 1, not {self.ranked}")

    @property
    def default_precision(self) -> str:
        return "float16" if self.backend is None else "auto"


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    labels: StrPath | Sequence[Any] | None = option(
        None, "--labels FILE", "The right answer for each sample, a line each. Folders by class give them too."
    )
    score: str | Callable[[dict[str, Any], Any], float] | None = option(
        None,
        "--score FILE.py:FUNCTION",
        "In place of the accuracy, a function of one sample's outputs and its label, whose mean is given.",
    )


@dataclass(frozen=True, kw_only=True)
class OptimizeOptions(Options):
    output: StrPath | None = option(None, "--output -o OUT", "Write the result here, once that very file has passed.")
    external_data: bool | None = option(
        None,
        "--external-data/--no-external-data",
        "Write the weights beside the model, or in it. By default, as they came.",
    )
    in_place: bool = option(False, None, "Make the given model the result, which spares a copy.")
    prefill: int | None = option(
        None, "--prefill N", "With a static cache, also make a graph for N tokens a call: OUT's name with '.prefill'."
    )
    native_ops: bool = option(False, "--native-ops", "Use the backend's own fused ops, where they are faster.")
    approximate: bool = option(False, "--approximate", "Allow inexact rewrites toward the backend.")
    save_recipe: StrPath | None = option(
        None, "--save-recipe FILE", "Store the formats and forms that the search chose."
    )
    recipe: StrPath | None = option(None, "--recipe FILE", "Build the model from those, with no search.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for path in filter(None, (self.output, self.save_recipe)):
            check_writable(path)
        paths = (each for each in (self.model, self.output) if isinstance(each, str | os.PathLike))
        if self.save_recipe and any(Path(each).resolve() == Path(self.save_recipe).resolve() for each in paths):
            raise InputError(f"{self.save_recipe} is given for two different files")
        if self.prefill is not None:
            self._check_prefill(self.prefill)
        if self.approximate and self.backend is None:
            raise InputError("approximations are made only toward a backend; name one")

    def graphs(self) -> list[Graph]:
        """The one that sees the most tokens is built first: the prefill graph, or that of the largest size."""
        main, sizes = Graph("", self.output, prefill_tokens=self.prefill, in_place=self.in_place), self.sizes()
        if self.prefill:
            return [self.beside(main, PREFILL), main._replace(is_alone=False)]
        if len(sizes) == 1:
            return [main]
        varying = [dim for dim in sizes[0] if len({each[dim] for each in sizes}) > 1]
        names = ["_".join(re.sub(r"\W", "", dim) + str(each[dim]) for dim in varying) for each in sizes[1:]]
        main = main._replace(is_alone=False, sizes=dict(zip(["", *names], sizes)))
        graphs = [main, *(self.beside(main, name) for name in names)]
        return [graph._replace(own_options={"dims": main.sizes[graph.name]}) for graph in graphs]

    def beside(self, main: Graph, name: str) -> Graph:
        """A further graph, which is written beside the main one and shares its file of weights."""
        if self.output is None:
            return main._replace(name=name, is_alone=False, in_place=False)
        check_writable(path := path_beside(self.output, name))
        if is_same_file(self.model, self.output) or is_same_file(self.model, path):
            raise InputError(f"{self.model} would be overwritten, and two graphs can't be; choose another output")
        if self.external_data is False or Path(self.output).suffix.lower() == ".onnxtxt":
            raise InputError("the two graphs share a file of weights, so they can't be text or hold their own")
        return main._replace(name=name, output=path, is_alone=False, in_place=False)

    def files_written(self, graphs: Sequence[Graph]) -> dict[str, StrPath]:
        paths = {f"the {graph.name} graph" if graph.name else "the model": graph.output for graph in graphs}
        paths["the recipe"] = self.save_recipe
        return super().files_written(graphs) | {what: path for what, path in paths.items() if path}

    def _check_prefill(self, tokens: int) -> None:
        if self.static_cache is None:
            raise InputError("a prefill graph needs a static cache; give --static-cache too")
        if not 1 <= tokens < self.static_cache:
            raise InputError(f"a prefill graph takes from 1 to {self.static_cache - 1} tokens here, not {tokens}")
        if len(self.sizes()) > 1:
            raise InputError("a prefill graph can't go with several sizes; give each dimension one")

    @property
    def default_precision(self) -> str:
        return "float32" if self.max_error is None and self.metric is None else "auto"


@dataclass(frozen=True)
class CompileOptions(Demands, OptimizeOptions):
    backend: object = option(MISSING, "--backend -b B", _BACKEND)
    _: KW_ONLY
    minimize: Literal["partitions", "latency", "size"] | None = option(  # type: ignore[assignment]
        None,
        "--minimize partitions|latency|size",
        "Place nodes among the backends by partitions or latency, and not by priority. With 'size', an accelerator "
        "gets the smallest model within the budget, and not the fastest.",
    )
    precompiled: bool = option(False, "--precompiled", "Write the backend's compiled code, as an EPContext model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ir_version is not None and self.ir_version < 8:
            raise InputError("a fused model holds functions, which need IR version 8")

    @property
    def plan_aim(self) -> str | None:
        return None if self.minimize == "size" else self.minimize

    @property
    def default_precision(self) -> str:
        return "auto"


def _as_builtin(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)
