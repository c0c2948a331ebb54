"""A `Build`, the work so far, which each phase of a job takes and hands on."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from passwright.api.conditions import conditions_of
from passwright.api.options import OptimizeOptions, Options, prefill_path
from passwright.api.outcome import MISSES, Outcome
from passwright.backends.device import Device
from passwright.backends.targets import devices_from
from passwright.base.errors import InputError
from passwright.base.files import StrPath, is_same_file
from passwright.base.files_in_use import inputs_protected, note_output
from passwright.base.progress import report_progress
from passwright.frontend.interface import Frontend, frontend_of
from passwright.measuring.budget import Accuracy
from passwright.passes.catalog import Catalog
from passwright.passes.instrument import Step
from passwright.passes.pipeline import Pipeline, Result, pipeline_from
from passwright.passes.runner import PassRunner
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.verification.diagnosis import ErrorRanking
from passwright.verification.rewrite_checks import RewriteChecks
from passwright.verification.verdict import Culprit, Verification
from passwright.verification.verifier import Verifier

if TYPE_CHECKING:
    from passwright.fitting.fitter import Candidate
    from passwright.fitting.recipe_files import StoredRecipe, Subject
    from passwright.measuring.measurement import Measurement
    from passwright.measuring.testbed import Testbed
    from passwright.onnx.precision.formats import Format
    from passwright.verification.sequences.scripts import Script

_O = TypeVar("_O", bound=Options)


@dataclass(frozen=True)
class Build:
    """The model as it now is, what is known about it, and the settings that were looked up from the options."""

    frontend: Frontend
    catalog: Catalog
    target: Target[Device]
    narrows: bool
    """Whether nodes may be converted to narrower number formats."""
    everywhere: Format | None
    """The format that is wanted even where no device needs it."""
    runner: PassRunner
    pipeline: Pipeline
    """The exact passes."""

    model: Any
    owns_model: bool
    """Whether passes may change the model itself. If not, they get a copy."""
    file: StrPath | None
    """A file that holds the model as it now is."""
    inputs: object
    """Samples for the model as it now is, in any form that users may give them."""
    trace: Sequence[Step] = ()
    notes: Sequence[str] = ()

    is_prefill: bool = False
    """Whether this is the graph for several tokens a call, of the two that a decoder may get."""
    prefill: Build | None = None
    """For the other one, the finished build of that graph."""
    scripts: Sequence[Script] = ()
    """The sequences that were derived from the samples before the cache was made static."""

    doubt: str | None = None
    """Why the check of an edit was inconclusive. Verification is then inconclusive too."""
    verifier: Verifier | None = None
    checks: RewriteChecks | None = None
    """The single rewrites that were cut out while the passes ran."""
    unverified: Result | None = None
    """What the exact passes made, until it is verified and becomes the model."""
    verification: Verification | None = None
    left_out: list[Culprit] = field(default_factory=list)

    subject: Subject | None = None
    """The graph that a recipe is for, if one is read or written."""
    recipe: StoredRecipe | None = None
    fusions: list[str] | None = None
    """The kinds of the backend's own fusions that were made, if it was asked for those."""
    fitted: Candidate | None = None
    """What fitting chose."""
    must_measure: bool = False
    """Whether the result must be measured on the device even if no node is converted."""
    accuracy: Accuracy | None = None
    testbed: Testbed | None = None
    """Where the accuracy was measured."""
    measured: Measurement | None = None
    plan: Plan | None = None
    remedies: Sequence[str] = ()
    """The options that may put more of the plan's nodes on a device."""
    ranking: ErrorRanking | None = None
    is_written: bool = False

    def after(self, result: Result, **changes: Any) -> Build:
        """The build with the model that some passes made, and with their steps and notes."""
        file = None if result.changed else self.file
        trace, notes = [*self.trace, *result.trace], [*self.notes, *result.notes]
        return dataclasses.replace(self, model=result.model, file=file, trace=trace, notes=notes, **changes)

    def noting(self, *notes: str) -> Build:
        return dataclasses.replace(self, notes=[*self.notes, *notes])

    def outcome(self) -> Outcome:
        """The verdict on the work so far."""
        devices, verifier = self.target.backends, self.verifier
        if verifier is None:
            conditions = conditions_of(devices, self.frontend.harness(self.model).inputs if devices else (), None)
        else:
            conditions = conditions_of(devices, verifier.harness.inputs, verifier.samples)
        if self.scripts and verifier is not None:
            conditions = conditions._replace(given_samples=None, is_sequence=True)
        return Outcome(
            conditions=conditions,
            verification=self.verification,
            culprits=self.left_out,
            accuracy=self.accuracy,
            remedies=self.remedies,
            plan=self.plan,
            notes=self.notes,
        )


def run_phases(phases: Iterable[Callable[[Build, _O], Build]], options: _O, **start: Any) -> Build:
    """`start` sets fields of the first build."""
    with inputs_protected():
        if isinstance(options, OptimizeOptions) and options.output and not is_same_file(options.model, options.output):
            note_output(options.output)
        if isinstance(options, OptimizeOptions) and options.output and options.prefill:
            note_output(prefill_path(options.output))
        if isinstance(options, OptimizeOptions) and options.save_recipe:
            note_output(options.save_recipe)
        build = dataclasses.replace(_load(options), **start)
        try:
            for phase in phases:
                build = phase(build, options)
        except MISSES as error:
            error.outcome = build.outcome().missed(error)
            raise
    return build


def _load(options: Options) -> Build:
    """Look up the names in the options, and read the model."""
    frontend = frontend_of(options.model)
    catalog = Catalog(frontend.name, options.plugins)
    devices = [] if options.backend is None else devices_from(options.backend)
    precision = options.precision or options.default_precision
    if precision == "float32":
        devices = [Device(each, formats=[]) for each in devices]
    everywhere = None if precision in ("auto", "float32") else _format(precision, frontend)
    if everywhere is not None and devices:
        everywhere = devices[0].tuned(everywhere)
    narrows = everywhere is not None or (precision == "auto" and bool(devices) and frontend.name == "onnx")
    pipeline = pipeline_from(options.passes, catalog)
    report_progress("reading the model")
    model = frontend.open(options.model, private=False, trust=options.trust)
    file = options.model if isinstance(options.model, str | os.PathLike) else None
    return Build(
        frontend,
        catalog,
        Target(devices),
        narrows,
        everywhere,
        PassRunner(frontend, tuple(options.instruments)),
        pipeline,
        model,
        owns_model=file is not None,
        file=file,
        inputs=options.inputs,
        notes=[] if options.freeze_inputs else frontend.advice(model),
    )


def _format(precision: Format | str, frontend: Frontend) -> Format:
    from passwright.onnx.precision.choosing import format_from

    try:
        found = format_from(precision)
    except InputError as error:
        raise InputError(f"the precision must be auto, float32 or a number format: {error}") from None
    if frontend.name != "onnx":
        raise InputError(f"a precision of {found.name} is for ONNX models only")
    return found
