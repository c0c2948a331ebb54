"""What a user can ask of `optimize`, `compile`, `diagnose` and `partition`.

Each option is declared here, once. The functions' signatures, their docstrings and the commands' flags follow.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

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


def prefill_path(model: StrPath) -> Path:
    """Where the prefill graph of a model with a static cache lies."""
    return Path(model).with_suffix(f".prefill{Path(model).suffix}")


class Graph(NamedTuple):
    """One of the graphs that a job makes of its model."""

    output: StrPath | None = None
    is_prefill: bool = False
    """Whether it is the one for several tokens a call, beside a decoder's graph for one token."""
    prefill_tokens: int | None = None
    """How many tokens that one takes, if there is one."""
    in_place: bool = False
    """Whether the user's own model is to become this one."""


@dataclass(frozen=True)
class _Subject:
    model: Any = option(MISSING, None, "A path, a ModelProto, an ir.Model, or a torch program.")
    backend: object = option(None, "--backend -b B", _BACKEND)
    _: KW_ONLY
    inputs: object = option(None, "--inputs PATH", "Real inputs to run the model on: one sample, several, or a folder.")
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
        None, "--max-error E", "The budget for all inexact changes: a relative L2 distance, 0.02 by default."
    )
    metric: str | Callable[[Any, Any], float] | None = option(
        None,
        "--metric NAME=LEAST",
        "Another budget: 'cosine=0.999', 'snr=30' or 'top1=0.95'. Or a function of an expected and an actual output, "
        "whose result `max_error` limits.",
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
    dims: Mapping[str, int] | None = option(None, "--dim NAME=SIZE", "Fix named dimensions everywhere.")
    freeze_inputs: bool = option(False, "--freeze-inputs", "Make the inputs that have defaults constants.")
    channels_last: Sequence[str] = option((), "--channels-last NAME", "Take or give these images as NHWC.")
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
        if self.strict and not self.verify:
            raise InputError("strict needs verification, which is turned off")
        if self.reproducer is not None and self.verify:
            check_folder(self.reproducer)
        budget_from(self.metric, self.max_error)

    @property
    def budget(self) -> Budget:
        return budget_from(self.metric, self.max_error)

    def graphs(self) -> list[Graph]:
        """Those that the job builds, in that order."""
        return [Graph()]

    def files_written(self) -> dict[str, StrPath]:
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
        """A prefill graph is built first, as it sees more tokens."""
        main = Graph(self.output, prefill_tokens=self.prefill, in_place=self.in_place)
        return [Graph(self.output and prefill_path(self.output), True, self.prefill), main] if self.prefill else [main]

    def files_written(self) -> dict[str, StrPath]:
        paths = {"the prefill graph" if graph.is_prefill else "the model": graph.output for graph in self.graphs()}
        paths["the recipe"] = self.save_recipe
        return super().files_written() | {what: path for what, path in paths.items() if path}

    def _check_prefill(self, tokens: int) -> None:
        if self.static_cache is None:
            raise InputError("a prefill graph needs a static cache; give --static-cache too")
        if not 1 <= tokens < self.static_cache:
            raise InputError(f"a prefill graph takes from 1 to {self.static_cache - 1} tokens here, not {tokens}")
        if self.output is None:
            return
        check_writable(second := prefill_path(self.output))
        if is_same_file(self.model, self.output) or is_same_file(self.model, second):
            raise InputError(f"{self.model} would be overwritten, and two graphs can't be; choose another output")
        if self.external_data is False or Path(self.output).suffix.lower() == ".onnxtxt":
            raise InputError("the two graphs share a file of weights, so they can't be text or hold their own")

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
        if self.precompiled and self.prefill and self.output is None:
            raise InputError("two precompiled graphs share a file of compiled code, so they need an output")

    @property
    def plan_aim(self) -> str | None:
        return None if self.minimize == "size" else self.minimize

    @property
    def default_precision(self) -> str:
        return "auto"
