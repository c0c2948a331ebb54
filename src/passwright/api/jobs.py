"""`optimize`, `compile` and `diagnose`. Each is a list of phases."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from passwright.api import exporting, sourcing
from passwright.api.build import Build, main_of, run_job
from passwright.api.conditions import conditions_of
from passwright.api.models import files_of
from passwright.api.options import PREFILL, CompileOptions, DiagnoseOptions, OptimizeOptions
from passwright.api.outcome import Outcome
from passwright.api.phases import decoders, delivering, editing, exact, inexact, recipes, sizes
from passwright.api.shipping.built import Built, open_built
from passwright.backends.targets import devices_from
from passwright.base.declarations import takes
from passwright.base.errors import InputError
from passwright.base.files import is_same_file
from passwright.base.wording import counted
from passwright.frontend.interface import frontend_of
from passwright.measuring.accuracy import Accuracy
from passwright.passes.pipeline import Result
from passwright.planning.plan import Plan
from passwright.verification.diagnosis import ErrorRanking
from passwright.verification.verdict import Culprit, Shortfall, Verification

OPTIMIZE = (
    editing.take_over_model,
    editing.aim_at_devices,
    editing.leave_out_skipped,
    editing.mend_export,
    editing.cut_out,
    sizes.fit_samples,
    editing.samples_as_pixels,
    editing.edit,
    editing.freeze_weights,
    editing.store_weights,
    decoders.make_cache_static,
    recipes.open_recipe,
    inexact.make_way_for_formats,
    inexact.offer_kernels,
    editing.settle_opset,
    exact.run_original,
    exact.run_passes,
    exact.never_cut_more,
    exact.add_native_ops,
    exact.verify_as_written,
    inexact.prepare_for_formats,
    inexact.fit,
    inexact.hold_to_budget,
    inexact.approximate,
    inexact.confirm_quantised,
    delivering.state_ranges,
    decoders.remember_state,
)
COMPILE = (
    delivering.take_demands,
    editing.aim_at_devices,
    editing.leave_out_skipped,
    editing.mend_export,
    editing.cut_out,
    sizes.fit_samples,
    editing.samples_as_pixels,
    editing.edit,
    editing.freeze_weights,
    editing.store_weights,
    decoders.make_cache_static,
    sizes.fix_sample_shapes,
    recipes.open_recipe,
    inexact.choose_aim,
    inexact.make_way_for_formats,
    inexact.offer_kernels,
    editing.settle_opset,
    exact.run_original,
    exact.run_passes,
    exact.never_cut_more,
    exact.add_native_ops,
    exact.verify,
    delivering.set_tail_aside,
    inexact.prepare_for_formats,
    inexact.fit,
    inexact.hold_to_budget,
    inexact.approximate,
    inexact.confirm_quantised,
    delivering.place,
    delivering.fuse,
    delivering.state_ranges,
    decoders.remember_state,
)
DIAGNOSE = (
    editing.leave_out_skipped,
    editing.mend_export,
    editing.cut_out,
    sizes.fit_samples,
    editing.samples_as_pixels,
    editing.edit,
    editing.freeze_weights,
    decoders.make_cache_static,
    sizes.fix_sample_shapes,
    inexact.make_way_for_formats,
    editing.settle_opset,
    exact.run_original,
    exact.run_passes,
    exact.verify,
    inexact.prepare_for_formats,
)
DELIVER = (delivering.describe, delivering.write, recipes.save_recipe)
"""These take all graphs of a job together."""


@dataclass(frozen=True)
class Optimized(Result):
    """What `optimize` gives back."""

    verification: Verification | None = None
    """None if verification was turned off."""
    skipped: list[Culprit] = field(default_factory=list)
    """The steps that were left out because they changed the results."""
    accuracy: Accuracy | None = None
    """The error of the inexact changes against their budget, if any were made and measured."""
    prefill: Self | None = None
    """With `prefill`, the same for the graph that takes several tokens a call."""
    others: Mapping[str, Self] = field(default_factory=dict)
    """The same for each further graph, by the word in its file's name: "prefill", "encoder", or a size like "L16"."""
    outcome: Outcome = field(kw_only=True)
    """The verdict, with what it holds for."""


@dataclass(frozen=True)
class Compilation(Optimized):
    """What `compile` gives back. Its `model` is the fused one, which was held to the same results."""

    plan: Plan = field(kw_only=True)
    """It belongs to the optimised model, before that was fused."""


@dataclass(frozen=True)
class Diagnosis(ErrorRanking):
    """What `diagnose` gives back. Errors are L2 distances from the original's outputs, relative to their norms."""

    outcome: Outcome = field(kw_only=True)
    """The error against the budget, its culprit, and what to do."""

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        document = {key: value for key, value in super().as_json().items() if key != "outcome"}
        return {"verdict": self.outcome.as_json(), **document}


@takes(OptimizeOptions)
def optimize(options: OptimizeOptions) -> Optimized:
    """Run passes on a copy of the model, and check that its results are unchanged.

    With a backend, the nodes that it refuses are rewritten into ops that it takes. The `precision` is "float32" by
    default, and "auto" if `max_error` is given. Edits come first, so `inputs` and `shapes` describe the edited model.
    Raises a `MismatchError` if the results change, or miss the budget.
    """
    options, source = sourcing.with_sources(recipes.following_recipe(options))
    builds = run_job(OPTIMIZE, DELIVER, options, sourcing.graphs_of(options, source), recipes.save_recipe)
    return _result(Optimized, builds, options, source.notes)


@takes(CompileOptions)
def compile(options: CompileOptions) -> Compilation:
    """Optimise a model for a backend, verify it, fit it to the backend's formats, partition it and fuse the partitions.

    The `precision` is "auto" by default. A PyTorch model is first exported to ONNX if the `output` is an ONNX file or,
    with no output, if the backend is an NPU. Raises a `MismatchError` if the results change, or miss the budget.
    """
    options, source = sourcing.with_sources(recipes.following_recipe(options))
    notes = list(source.notes)
    if exporting.goes_through_onnx(options):
        options, note = exporting.exported(options)
        notes.append(note)
    graphs = sourcing.graphs_of(options, source)
    builds = run_job(COMPILE, (delivering.precompile, *DELIVER), options, graphs, recipes.save_recipe)
    return _result(Compilation, builds, options, notes)


@takes(DiagnoseOptions)
def diagnose(options: DiagnoseOptions) -> Diagnosis:
    """Run an ONNX model on a backend, in the formats that it needs but without repairs, and say where it goes wrong.

    Without a backend, all that can be is computed in float16. The edits and the exact passes run first, as many
    compilers fail without them. A model that was built already is run as it is, by default on its own backend.
    """
    options, source = sourcing.with_sources(options)
    source.require_one_graph()
    if frontend_of(options.model).name != "onnx":
        raise InputError("diagnose is for ONNX models only")
    built = open_built(options.model)
    if built.description is not None or built.is_precompiled:
        options = dataclasses.replace(options, backend=options.backend or built.backends(), passes=[])
    if built.is_precompiled:
        return _diagnosis_of_compiled(built, options)
    (build,) = run_job(DIAGNOSE, (), options, options.graphs())
    found, accuracy = inexact.diagnosis_of(build, options)
    shortfall = None
    if found.overflows:
        first, count = found.overflows[0], counted(len(found.overflows), "node")
        text = f"float16 can't hold the results of {count}, first '{first.node}', though the outputs hide that here"
        shortfall = Shortfall("overflowing", text, _advice_on(found))
    outcome = dataclasses.replace(
        build.outcome(),
        accuracy=accuracy,
        causes=found.nodes[:1],
        remedies=[_advice_on(found)],
        notes=found.notes,
        shortfall=shortfall,
        advice=None if built.description else "run compile, which builds the fastest model within the budget",
    )
    return Diagnosis(**vars(found), outcome=outcome)


def _diagnosis_of_compiled(built: Built, options: DiagnoseOptions) -> Diagnosis:
    """Compiled code shows no inner values, so there is only its placement to tell."""
    (device, *_), note = devices_from(options.backend), "compiled code has no nodes to rank; verify measures its error"
    conditions = conditions_of([device], frontend_of(built.model).harness(built.model).inputs, None)
    outcome = Outcome(is_checked=False, conditions=conditions, plan=built.plan_on(device), notes=[note])
    return Diagnosis(device.name, math.nan, [], [], [], [], [note], outcome=outcome)


def _advice_on(found: ErrorRanking) -> str:
    if found.layers:
        return "run compile, which gives more bits to the worst layers; more samples make for less error too"
    if found.overflows:
        return "run compile, which repairs overflows; this is the error before any repair"
    return "run compile, which tries other forms of the worst nodes, and else keeps them in float32"


_R = TypeVar("_R", bound=Optimized)


def _result(kind: type[_R], builds: Sequence[Build], options: OptimizeOptions, notes: Sequence[str] = ()) -> _R:
    """The result for the main one of the builds, or for the only one."""
    build = builds[0] if len(builds) == 1 else main_of(builds)
    others = {each.graph.name: _result(kind, [each], options) for each in builds if each is not build}
    build = build.noting(*notes)
    planned: dict[str, Any] = {} if build.plan is None else {"plan": build.plan}
    return kind(
        model=build.frontend.close(build.model, options.model, in_place=build.graph.in_place),
        changed=any(step.changed for step in build.trace),
        trace=list(build.trace),
        notes=list(build.notes),
        verification=build.verification,
        skipped=build.left_out,
        accuracy=build.fit.accuracy if build.fit else None,
        prefill=others.get(PREFILL),
        others=others,
        outcome=dataclasses.replace(build.outcome(), **_sizes(build, options)),
        **planned,
    )


def _sizes(build: Build, options: OptimizeOptions) -> dict[str, Any]:
    """The bytes of an inexact model's files and of its original's, unless it has replaced those."""
    if build.fit is None or (output := build.graph.output) is None:
        return {}
    given = options.for_graph(build.graph).model
    paths = {"size": output} | (
        {"size_as_given": given} if isinstance(given, str | os.PathLike) and not is_same_file(given, output) else {}
    )
    return {key: sum(each.stat().st_size for each in files_of(path)) for key, path in paths.items()}
