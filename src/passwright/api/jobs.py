"""`optimize`, `compile` and `diagnose`. Each is a list of phases."""

from dataclasses import dataclass, field
from typing import Any

from passwright.accuracy.budget import Accuracy
from passwright.api import exporting
from passwright.api.build import Build, run_phases
from passwright.api.options import CompileOptions, DiagnoseOptions, OptimizeOptions
from passwright.api.phases import delivering, editing, exact, inexact, recipes
from passwright.base.declarations import takes
from passwright.base.errors import InputError
from passwright.frontend.interface import frontend_of
from passwright.passes.pipeline import Result
from passwright.planning.plan import Plan
from passwright.verification.diagnosis import Diagnosis
from passwright.verification.verdict import Culprit, Verification

OPTIMIZE = (
    editing.take_over_model,
    editing.aim_at_devices,
    editing.leave_out_skipped,
    editing.edit,
    recipes.open_recipe,
    inexact.prepare_to_quantise,
    exact.run_original,
    exact.run_passes,
    exact.never_cut_more,
    exact.add_native_ops,
    exact.verify_as_written,
    inexact.fit,
    inexact.approximate,
    delivering.state_ranges,
    delivering.write,
    recipes.save_recipe,
)
COMPILE = (
    delivering.take_demands,
    editing.aim_at_devices,
    editing.leave_out_skipped,
    editing.edit,
    editing.fix_sample_shapes,
    recipes.open_recipe,
    inexact.prepare_to_quantise,
    exact.run_original,
    exact.run_passes,
    exact.never_cut_more,
    exact.add_native_ops,
    exact.verify,
    delivering.set_tail_aside,
    inexact.fit,
    inexact.approximate,
    delivering.place,
    delivering.fuse,
    delivering.state_ranges,
    delivering.write,
    recipes.save_recipe,
)
DIAGNOSE = (
    editing.leave_out_skipped,
    editing.edit,
    editing.fix_sample_shapes,
    inexact.prepare_to_quantise,
    exact.run_original,
    exact.run_passes,
    exact.verify,
    inexact.attribute_error,
)


@dataclass(frozen=True)
class Optimized(Result):
    """What `optimize` gives back."""

    verification: Verification | None = None
    """None if verification was turned off."""
    skipped: list[Culprit] = field(default_factory=list)
    """The steps that were left out because they changed the results."""
    accuracy: Accuracy | None = None
    """The error of the inexact changes against their budget, if any were made and measured."""


@dataclass(frozen=True)
class Compilation(Optimized):
    """What `compile` gives back. Its `model` is the fused one, which was held to the same results."""

    plan: Plan = field(kw_only=True)
    """It belongs to the optimised model, before that was fused."""


@takes(OptimizeOptions)
def optimize(options: OptimizeOptions) -> Optimized:
    """Run passes on a copy of the model, and check that its results are unchanged.

    With a backend, the nodes that it refuses are rewritten into ops that it takes. The `precision` is "float32" by
    default, and "auto" if `max_error` is given. Edits come first, so `inputs` and `shapes` describe the edited model.
    Raises a `MismatchError` if the results change, or miss the budget.
    """
    return Optimized(**_results(run_phases(OPTIMIZE, recipes.following_recipe(options)), options))


@takes(CompileOptions)
def compile(options: CompileOptions) -> Compilation:
    """Optimise a model for a backend, verify it, fit it to the backend's formats, partition it and fuse the partitions.

    The `precision` is "auto" by default. A PyTorch model is first exported to ONNX if the `output` is an ONNX file or,
    with no output, if the backend is an NPU. Raises a `MismatchError` if the results change, or miss the budget.
    """
    notes = []
    if exporting.goes_through_onnx(options):
        options, note = exporting.exported(options)
        notes.append(note)
    build = run_phases(COMPILE, recipes.following_recipe(options)).noting(*notes)
    assert build.plan is not None
    return Compilation(**_results(build, options), plan=build.plan)


@takes(DiagnoseOptions)
def diagnose(options: DiagnoseOptions) -> Diagnosis:
    """Run an ONNX model on a backend, in the formats that it needs but without repairs, and say where it goes wrong.

    Without a backend, all that can be is computed in float16. The edits and the exact passes run first, as many
    compilers fail without them.
    """
    if frontend_of(options.model).name != "onnx":
        raise InputError("diagnose is for ONNX models only")
    diagnosis = run_phases(DIAGNOSE, options).diagnosis
    assert diagnosis is not None
    return diagnosis


def _results(build: Build, options: OptimizeOptions) -> dict[str, Any]:
    return {
        "model": build.frontend.close(build.model, options.model, in_place=options.in_place),
        "changed": any(step.changed for step in build.trace),
        "trace": list(build.trace),
        "notes": list(build.notes),
        "verification": build.verification,
        "skipped": build.left_out,
        "accuracy": build.accuracy,
    }
