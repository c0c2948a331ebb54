"""A `Build`, the work so far, which each phase of a job takes and hands on."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from passwright.api.conditions import conditions_of
from passwright.api.options import Graph, Options
from passwright.api.outcome import MISSES, Outcome
from passwright.backends.device import Device
from passwright.backends.targets import devices_from
from passwright.base.errors import InputError
from passwright.base.files import StrPath, is_same_file
from passwright.base.files_in_use import inputs_protected, note_output
from passwright.base.progress import Deadline, OutOfTime, report_progress
from passwright.base.wording import as_names
from passwright.frontend.interface import Frontend, frontend_of
from passwright.measuring.accuracy import Accuracy, BudgetError
from passwright.passes.catalog import Catalog
from passwright.passes.instrument import Step
from passwright.passes.pipeline import Pipeline, Result, pipeline_from
from passwright.passes.runner import PassRunner
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.verification.inputs.feeds import GENERATED, Feeds, read_feeds
from passwright.verification.inputs.padding import Padding
from passwright.verification.rewrite_checks import RewriteChecks
from passwright.verification.verdict import Culprit, Shortfall, ShortfallError, Verification
from passwright.verification.verifier import Verifier

if TYPE_CHECKING:
    from passwright.fitting.fitter import Candidate
    from passwright.fitting.recipe_files import Subject
    from passwright.measuring.measurement import Measurement
    from passwright.measuring.testbed import Testbed
    from passwright.onnx.precision.choices import Choices
    from passwright.onnx.precision.formats import Format
    from passwright.verification.sequences.scripts import Script


class Fit(NamedTuple):
    """An inexact model, as it was measured."""

    accuracy: Accuracy
    testbed: Testbed
    measured: Measurement
    candidate: Candidate | None = None
    """What the search chose, if there was one."""
    miss: BudgetError | None = None
    """What to raise if it is over the budget."""
    rounds: bool = True
    """False if only integers were narrowed, which is exact within the ranges."""


class Precedent(NamedTuple):
    """What is settled before a graph is built: by a stored recipe, or by the job's first graph."""

    fusions: list[str] | None
    choices: Choices | None = None
    """Those of a recipe, which are taken as they are."""
    fit: Fit | None = None
    """That of the first graph, whose choices are tried first."""
    scripts: Sequence[Script] = ()


@dataclass(frozen=True)
class Build:
    """One graph as it now is, what is known about it, and the settings that were looked up from the options."""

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

    graph: Graph
    precedent: Precedent | None
    model: Any
    owns_model: bool
    """Whether passes may change the model itself. If not, they get a copy."""
    file: StrPath | None
    """A file that holds the model as it now is."""
    feeds: Feeds
    ends_by: float
    """When the work on this graph should be done, by `time.monotonic`."""
    scripts: Sequence[Script] = ()
    """The sequences that were derived from the samples before the cache was made static."""
    padding: Padding | None = None
    """How a shorter input is brought to the graph's fixed length, if that was seen to change nothing."""
    trace: Sequence[Step] = ()
    notes: Sequence[str] = ()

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
    fusions: list[str] | None = None
    """The kinds of the backend's own fusions that were made, if it was asked for those."""
    must_measure: bool = False
    """Whether the result must be measured on the device even if no node is converted."""
    minimizes: Literal["time", "size"] = "size"
    alternative: Format | None = None
    """The integers that an accelerator gets in place of its floats, if they do better."""
    fit: Fit | None = None
    shortfall: Shortfall | None = None
    plan: Plan | None = None
    remedies: Sequence[str] = ()
    """The options that may put more of the plan's nodes on a device."""
    is_checked: bool = True
    """False for compiled code that can't be loaded on this machine."""
    is_written: bool = False

    @property
    def formats_offered(self) -> list[Format]:
        """The one that the user wants, and those that the devices have."""
        offered = (
            self.everywhere,
            self.alternative,
            *(each for device in self.target.backends for each in device.formats),
        )
        return [each for each in offered if each is not None] if self.narrows else []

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
        return Outcome(
            conditions=conditions,
            verification=self.verification,
            culprits=self.left_out,
            accuracy=self.fit.accuracy if self.fit else None,
            remedies=self.remedies,
            plan=self.plan,
            notes=self.notes,
            shortfall=self.shortfall,
        )


_O = TypeVar("_O", bound=Options)
_USUAL_SECONDS = 600


def run_job(
    phases: Iterable[Callable[[Build, _O], Build]],
    finishing: Iterable[Callable[[list[Build], _O], list[Build]]],
    options: _O,
    graphs: Sequence[Graph],
    after_miss: Callable[[list[Build], _O], object] = lambda builds, options: None,
) -> list[Build]:
    """Run the `phases` on each of the graphs in turn, and then the `finishing` ones on all of them together.

    If one is over the budget, `after_miss` gets the work so far.
    """
    builds: list[Build] = []
    with inputs_protected():
        for what, path in options.files_written(graphs).items():
            # The model's own file may be replaced, once the result has passed.
            note_output(path, what, may_be_read=what == "the model" and is_same_file(options.model, path))
        end, build = time.monotonic() + (options.time_limit or _USUAL_SECONDS), None
        try:
            with _within(options.time_limit):
                for graph in graphs:
                    lead = None if graph.is_apart else next((b for b in builds if not b.graph.is_apart), None)
                    # A graph that is searched gets twice the time of each of those that follow it.
                    left = len(graphs) - len(builds)
                    share = 1 / left if lead else 2 / (left + 1)
                    own = options.for_graph(graph)
                    build = _load(own, graph, lead, end - (1 - share) * (end - time.monotonic()))
                    for phase in phases:
                        build = phase(build, own)
                    builds.append(build)
                for finish in finishing:
                    builds = finish(builds, options)
        except MISSES as error:
            error.outcome = (Outcome() if build is None else build.outcome()).missed(error)
            if isinstance(error, BudgetError) and build is not None:
                after_miss([*builds, build], options)
            raise
    return builds


def main_of(builds: Sequence[Build]) -> Build:
    """The one that is written under the output's own name."""
    return next(build for build in builds if not build.graph.name)


@contextlib.contextmanager
def _within(seconds: float | None) -> Iterator[None]:
    try:
        with Deadline(seconds or math.inf).enforced():
            yield
    except OutOfTime as doing:
        text = f"the {seconds:g} seconds were up while {doing}"
        raise ShortfallError(Shortfall("out_of_time", text, "give it a larger --time-limit")) from None


def _load(options: Options, graph: Graph, first: Build | None, ends_by: float) -> Build:
    """Look up the names in the options, and read the model and its samples."""
    frontend = frontend_of(options.model)
    catalog = Catalog(frontend.name, options.plugins)
    devices = [] if options.backend is None else devices_from(options.backend)
    precision = options.precision or options.default_precision
    _refuse_two_chips(devices)
    if precision == "float32":
        devices = [Device(each, formats=[]) for each in devices]
    everywhere = None if precision in ("auto", "float32") else _format(precision, frontend)
    if everywhere is not None and devices:
        everywhere = everywhere.for_chip(devices[0].chip)
    narrows = everywhere is not None or (precision == "auto" and bool(devices) and frontend.name == "onnx")
    pipeline = pipeline_from(options.passes, catalog)
    report_progress("reading the model")
    model = frontend.open(options.model, private=False, trust=options.trust)
    file = options.model if isinstance(options.model, str | os.PathLike) else None
    later_inputs = [*(options.rename or {}).values(), *as_names(options.keep_inputs)]
    feeds = GENERATED if options.inputs is None else read_feeds(options.inputs, frontend.harness(model), later_inputs)
    return Build(
        frontend,
        catalog,
        Target(devices),
        narrows,
        everywhere,
        PassRunner(frontend, tuple(options.instruments)),
        pipeline,
        graph,
        None if first is None else Precedent(first.fusions, fit=first.fit, scripts=first.scripts),
        model,
        owns_model=file is not None,
        file=file,
        feeds=feeds,
        ends_by=ends_by,
        notes=[] if options.freeze_inputs else frontend.advice(model),
    )


def _refuse_two_chips(devices: Sequence[Device]) -> None:
    """Several backends share the work on one device, and none has two chips of a vendor."""
    chips = [(each.toolchain, each.chip.name) for each in devices if each.toolchain and each.chip.name]
    for (first, one), (second, other) in itertools.combinations(chips, 2):
        if type(first) is type(second) and one != other:
            raise InputError(
                f"one model can't be built for both the {one} and the {other}; "
                "give each a target in passwright.toml, and run `passwright build`"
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
