"""Making the candidates of the search: each is a recipe, applied to the model and measured on the testbed."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.backends.toolchains.interface import Cost, Toolchain
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.gc import full_collections_deferred
from passwright.fitting.footprint import Footprint, footprint_of
from passwright.measuring.attribution import Attribution
from passwright.measuring.measurement import Measurement
from passwright.measuring.testbed import Testbed
from passwright.measuring.timer import timed
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.quantisation import has_grids
from passwright.onnx.precision.bodies import with_peaks_inside
from passwright.onnx.precision.choices import Choices
from passwright.onnx.precision.choosing import wanted_formats
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.repairs.centring import watch_means
from passwright.onnx.recipe import Recipe, Traits
from passwright.passes.base import Pass
from passwright.passes.instrument import Instrument, Step
from passwright.passes.pipeline import Pipeline, Result
from passwright.passes.runner import PassRunner
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.support import modules, names
from passwright.verification.observers import Statistics, Watch, joined, overlaid


@dataclass(frozen=True)
class Candidate:
    """A recipe with the model that it makes, and how that did on the testbed."""

    recipe: Recipe
    prepared: Result
    """The model after rewriting and scaling, while it is still in its wide dtypes."""
    result: Result
    kept: tuple[str, ...] = ()
    """The names of the nodes that stay in float32."""
    picked: tuple[str, ...] = ()
    """Those of them that the search picked for their own error."""
    measured: Measurement = field(default_factory=Measurement)
    measured_on: Testbed | None = None
    footprint: Footprint = field(default_factory=Footprint)
    cost: Cost | None = None

    @property
    def seconds(self) -> float:
        """The time of a call on its accelerator, or infinity if that is not known."""
        return math.inf if self.cost is None or self.cost.seconds is None else self.cost.seconds

    @property
    def error(self) -> float:
        return self.measured.error


def formats_needed(model: ir.Model, target: Target[Device], everywhere: Format | None) -> list[Format]:
    """The formats that some node is wanted in, or that a device rounds this model to by itself."""
    wanted = list(_wanted(view := OnnxView(model), target, everywhere))
    if any(each.is_fixed_point for each in wanted):
        return wanted
    for device in target.backends:
        fixed = [each for each in device.formats if each.is_fixed_point and each.suits(model)]
        # A chip with no floats may take none of the nodes before they are lowered.
        if everywhere is None and device.has_runtime and fixed and not all(map(device.for_model(view).check, view.ops)):
            return [*wanted, fixed[0]]
    own = [each for device in target.backends if (each := device.rounds_to) and each.suits(model)]
    return list(dict.fromkeys([*wanted, *own]))


def _wanted(
    view: OnnxView, target: Target[Device], everywhere: Format | None, *, also_off_devices: bool = True
) -> dict[Format, list[ir.Node]]:
    allowed = ~(names(*target.exclude) | modules(*target.exclude))
    # A model gets one set of grids: its own, or those that the user asks for, or else a device's.
    is_settled = has_grids(view.model) or (everywhere is not None and everywhere.is_fixed_point)
    offers = []
    for device in target.backends:
        formats = [each for each in device.formats if not (each.is_fixed_point and is_settled)]
        offers.append((allowed & device if target.exclude else device, formats))
    return wanted_formats(view, offers, everywhere, also_off_devices=also_off_devices)


@dataclass(frozen=True)
class Fitter:
    """Applies recipes to one model, in the three steps `rewritten`, `scaled` and `converted`."""

    model: ir.Model
    """It was verified to equal the original, and stays as it is."""
    target: Target[Device]
    testbed: Testbed
    formats: Sequence[Format]
    runner: PassRunner
    exact_passes: Pipeline
    """Their rules run again on what a lowering makes."""
    everywhere: Format | None = None
    """The format that the user wants even where no device needs it."""
    wrong_rules: frozenset[str] = frozenset()
    """The names of the exact passes that verification found wrong for this model."""
    approximate: bool = False
    minimizes: Literal["time", "size"] = "size"
    """Time takes an accelerator whose calls have a known cost."""
    is_sketch: bool = False
    """Whether its models are only to be timed, so that one sample will do to scale and to calibrate them."""
    lead: Recipe | None = None
    """That of another graph of the same model. Its statistics count here too, so that the two get the same weights."""
    history: list[tuple[Choices, float, float | None]] = field(default_factory=list)
    """The choices, the error and the time of each candidate that it or a copy of it has measured."""

    def recipe(self, choices: Choices) -> Recipe:
        """The recipe for these choices, with the formats and the traits of the devices."""
        toolchain, traits = (
            self.toolchain,
            Traits(is_placed_by_toolchain=self.toolchain is not None, held=self.testbed.cases.held),
        )
        if self._greedy is not None and self._greedy.toolchain is not None:
            traits = traits._replace(keeping_off=self._greedy.toolchain.keeping_off)
        if choices.start != "optimised":
            return Recipe((), traits, choices)
        plain = Recipe(self.formats)
        lowers = bool(self.target.backends) and (plain.rounds or self.approximate or toolchain is not None)
        traits = traits._replace(lowers=lowers, approximate=self.approximate)
        if toolchain is not None:
            rounding = self.target.backends[0].rounds_to
            stored_in = rounding if rounding in self.formats and not plain.is_fixed_point else None
            traits = traits._replace(
                corrections=toolchain.corrections(quantised=plain.is_fixed_point), stored_in=stored_in
            )
            if plain.is_fixed_point and (scheme := self.target.backends[0].chip.integers) is not None:
                traits = traits._replace(forms=scheme.forms)
        return Recipe(self.formats, traits, choices)

    @property
    def toolchain(self) -> Toolchain | None:
        """The compiler of its one device, if that is given whole models."""
        return self.target.backends[0].toolchain if len(self.target.backends) == 1 else None

    @property
    def _greedy(self) -> Device | None:
        """The first device whose compiler takes all that it can, unless nodes are kept from it."""
        compiling = ((each, each.toolchain) for each in self.target.backends if each.toolchain is not None)
        return next((each for each, toolchain in compiling if toolchain.keeping_off(()) is not None), None)

    def applied(self, choices: Choices) -> Candidate:
        """All three steps."""
        if choices.start == "floats":
            result = self._run([], copy_model(self.model), recipe := self.recipe(choices))
            return Candidate(recipe, result, result)
        return self.converted(self.scaled(self.rewritten(self.recipe(choices))))

    def rewritten(self, recipe: Recipe) -> Candidate:
        """The first step: write the model in the recipe's forms."""
        if recipe.choices.start == "as given":
            model = copy_model(self.testbed.original.model)
        elif recipe.choices.left_out:
            model = self.exact_again(recipe.choices.left_out).model
        else:
            model = copy_model(self.model)
        result = self._run(recipe.rewriting(), model, recipe)
        return Candidate(recipe, result, result)

    def exact_again(self, left_out: frozenset[str]) -> Result:
        """What the exact passes make of the original without these rules."""
        runner = self.runner.for_trials(_Without(left_out | self.wrong_rules))
        return runner.run(self.exact_passes, copy_model(self.testbed.original.model))

    def scaled(self, candidate: Candidate) -> Candidate:
        """The second step: scale the model's values, and calibrate its formats."""
        return self.calibrated(self.rescaled(candidate))

    @full_collections_deferred()
    def rescaled(self, candidate: Candidate) -> Candidate:
        """Observe the model on the samples, and scale its values in place."""
        model = candidate.prepared.model
        statistics = overlaid(self.observed(model, self._formats_of(candidate)), (self.lead or Recipe()).statistics)
        recipe = dataclasses.replace(candidate.recipe, statistics=statistics)
        result = candidate.prepared.followed_by(self._run(recipe.scaling(), model, recipe))
        return Candidate(recipe, result, result)

    @full_collections_deferred()
    def calibrated(self, candidate: Candidate) -> Candidate:
        """Write a copy of the scaled model in its quicker forms, and let each format learn of that."""
        recipe, formats = candidate.recipe, self._formats_of(candidate)
        result = candidate.prepared.followed_by(
            self._run(recipe.quickening(), copy_model(candidate.prepared.model), recipe)
        )
        watches = [each.watch_scaled(result.model) for each in formats]
        if layers := recipe.choices.with_more_digits:
            watches.append(watch_means(facts_about(result.model), layers))
        seen = overlaid(self._statistics(result.model, joined(watches)), (self.lead or Recipe()).scaled_statistics)
        recipe = dataclasses.replace(recipe, scaled_statistics=seen)
        if centring := recipe.centring():
            result = result.followed_by(self._run(centring, result.model, recipe))
        fits_samples = bool(self.testbed.cases.held_out) and not self.is_sketch
        calibrated = [each.calibrated(result.model, seen, fits_samples=fits_samples) for each in formats]
        return Candidate(dataclasses.replace(recipe, calibrated=calibrated), result, result)

    def _formats_of(self, candidate: Candidate) -> list[Format]:
        return list(dict.fromkeys([*candidate.recipe.formats, *self.wanted(OnnxView(candidate.prepared.model))]))

    @full_collections_deferred()
    def converted(self, candidate: Candidate, *, within_limits: bool = True, **choices: Any) -> Candidate:
        """The third step: give each node its format, with some other `choices`. Those past its limits keep float32."""
        recipe = candidate.recipe.choosing(**choices)
        view = OnnxView(copy_model(candidate.prepared.model))
        wanted, unfit, notes = self.wanted(view), dict[Format, set[str]](), list[str]()
        for each, nodes in wanted.items():
            limits = each.limits(view.model, nodes, recipe.statistics)
            is_held = within_limits or each.is_exact
            unfit[each] = {str(node.name) for node in set(nodes).intersection(limits.unfit) if is_held}
            notes += limits.notes if is_held else ()
        kept = recipe.choices.in_float32.union(*(names for each, names in unfit.items() if not each.is_exact))
        recipe = dataclasses.replace(recipe, kept=kept)
        if (adjusted := self._run(recipe.adjusting(), view.model, recipe)).changed:
            wanted = self.wanted(view := OnnxView(adjusted.model))
        groups = {
            each: frozenset(str(node.name) for node in nodes) - (unfit.get(each, set()) if each.is_exact else kept)
            for each, nodes in wanted.items()
        }
        recipe = dataclasses.replace(recipe, groups=groups, off_device=self._off_device(view, recipe.choices))
        in_order = tuple(op.name for op in view.ops if op.name in kept)
        converted = self._run(recipe.converting(), view.model, recipe)
        result = candidate.prepared.followed_by(adjusted).followed_by(converted)
        result.notes.extend(notes)
        return Candidate(recipe, candidate.prepared, result, in_order)

    def wanted(self, view: OnnxView) -> dict[Format, list[ir.Node]]:
        """The nodes that are wanted in each format.

        A compiler that is given grids gets them on every node that it then takes, as floats between them cost time.
        """
        grids = next((each for each in self.formats if each.is_fixed_point), None)
        if self.everywhere is None and self.toolchain is not None and grids is not None:
            return _wanted(view, self.target, grids, also_off_devices=False)
        return _wanted(view, self.target, self.everywhere)

    def timed(self, candidate: Candidate) -> Candidate:
        """The candidate with its cost and its footprint, if it has an accelerator to ask. Its error is not measured."""
        devices = self.target.backends
        if candidate.cost is not None or self.toolchain is None or not devices[0].chip.name:
            return candidate
        artifact = timed(devices[0].runtime, model := candidate.result.model, self.testbed.cases[0].feed)
        return dataclasses.replace(candidate, cost=artifact.cost, footprint=footprint_of(model, artifact.refusals))

    @full_collections_deferred()
    def measured(self, candidate: Candidate) -> Candidate:
        """The candidate with its error on this testbed. One that has it already is not run again."""
        if candidate.measured_on is self.testbed:
            return candidate
        candidate = dataclasses.replace(candidate, measured_on=self.testbed)
        if self.minimizes == "time":
            candidate = self.timed(candidate)
        measured = self.testbed.measure(model := candidate.result.model)
        for node in (node for node in model.graph if node.name in candidate.recipe.off_device):
            if measured.refusals is not None and node.outputs[0].name not in measured.refusals:
                failure = f"it takes the node '{node.name}' all the same, which was to stay off it"
                return dataclasses.replace(candidate, measured=Measurement(failure=failure))
        self.history.append(
            (candidate.recipe.choices, measured.error, candidate.cost.seconds if candidate.cost else None)
        )
        return dataclasses.replace(candidate, measured=measured, footprint=footprint_of(model, measured.refusals))

    def attribution(self, candidate: Candidate) -> Attribution:
        """Split its error among its nodes, on the case for which that is worst."""
        assert candidate.measured.worst is not None
        largest = min((each.largest for each in self.formats if not each.is_exact), default=math.inf)
        models = candidate.prepared.model, candidate.result.model
        return Attribution(*models, self.testbed, candidate.measured.worst, largest)

    def observed(self, model: ir.Model, formats: Sequence[Format]) -> Statistics:
        """The ranges of the inputs, and all that the formats watch, from one run over the calibration samples."""
        return self._statistics(model, joined(each.watch(model) for each in formats))

    def _statistics(self, model: ir.Model, watch: Watch) -> Statistics:
        try:
            harness = self.testbed.original.rewritten(with_peaks_inside(model))
            return self.testbed.cases.statistics(harness, watch, is_rough=self.is_sketch)
        except Failure as failure:
            raise InputError(f"the model's values can't be observed: {failure.detail}") from failure

    def _off_device(self, view: OnnxView, choices: Choices) -> frozenset[str]:
        """The nodes to keep from a compiler that takes what it can: those meant for others, and those in float32."""
        if (greedy := self._greedy) is None:
            return frozenset()
        asked = [each.restriction if each is greedy else each for each in self.target.backends]
        placement = make_plan(view, dataclasses.replace(self.target, minimize=None).with_backends(asked)).placement
        barred = [at for backend, members in placement.segments if backend != greedy.name for at in members]
        return frozenset([*(view.ops[at].name for at in barred), *choices.in_float32])

    def _run(self, passes: Sequence[Pass], model: ir.Model, recipe: Recipe) -> Result:
        runner = dataclasses.replace(
            self.runner, instruments=(_Without(recipe.choices.left_out), *self.runner.instruments)
        )
        return runner.run(passes, model, after=self.exact_passes)


class _Without(Instrument):
    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def allow(self, step: Step) -> bool:
        return step.name not in self._names
