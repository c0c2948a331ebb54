"""Making the candidates of the search: each is a recipe, applied to the model and measured on the testbed."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.fitting.placing import Footprint, footprint_of
from passwright.measuring.attribution import Attribution
from passwright.measuring.measurement import Measurement
from passwright.measuring.testbed import Testbed
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.walk import is_quantised
from passwright.onnx.precision.bodies import with_peaks_inside
from passwright.onnx.precision.choosing import integers_among, wanted_formats
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.integers.calibration import Calibration, watch_for_calibration
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.recipe import Recipe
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
    asked_wide: Collection[str] = ()
    """Those of them that no limit of a format keeps there."""
    picked: tuple[str, ...] = ()
    """Those of these that were picked for their own error."""
    measured: Measurement = field(default_factory=Measurement)
    footprint: Footprint = field(default_factory=Footprint)

    @property
    def error(self) -> float:
        return self.measured.error


def formats_needed(model: ir.Model, target: Target[Device], everywhere: Format | None) -> list[Format]:
    """The formats that some node is wanted in, or that a device rounds this model to by itself."""
    wanted = list(_wanted(view := OnnxView(model), target, everywhere))
    if integers_among(wanted) is not None:
        return wanted
    for device in target.backends if everywhere is None and not is_quantised(model) else ():
        # A chip with no floats may take none of the nodes before they are lowered.
        integers = integers_among(device.formats) if device.has_runtime else None
        if integers is not None and not all(map(device.for_model(view).check, view.ops)):
            return [*wanted, integers]
    own = [each for device in target.backends if (each := device.rounds_to) and each.suits(model)]
    return list(dict.fromkeys([*wanted, *own]))


def _wanted(view: OnnxView, target: Target[Device], everywhere: Format | None) -> dict[Format, list[ir.Node]]:
    allowed = ~(names(*target.exclude) | modules(*target.exclude))
    offers = []
    for device in target.backends:
        formats = [each for each in device.formats if not isinstance(each, Integers) or not is_quantised(view.model)]
        if isinstance(everywhere, Integers):
            formats = [each for each in formats if not isinstance(each, Integers)]
        offers.append((allowed & device if target.exclude else device, formats))
    return wanted_formats(view, offers, everywhere)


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
    lead: Recipe | None = None
    """That of another graph of the same model. Its statistics count here too, so that the two get the same weights."""

    def applied(self, recipe: Recipe) -> Candidate:
        """All three steps."""
        return self.converted(self.scaled(self.rewritten(recipe)))

    def in_floats(self) -> Candidate:
        """The model as the exact passes left it."""
        result = self._run([], copy_model(self.model), Recipe())
        return Candidate(Recipe(), result, result)

    def rewritten(self, recipe: Recipe) -> Candidate:
        """The first step: the model in the recipe's forms."""
        if recipe.is_as_given:
            model = copy_model(self.testbed.original.model)
        elif recipe.left_out:
            model = self.exact_again(recipe.left_out).model
        else:
            model = copy_model(self.model)
        result = self._run(recipe.rewriting(), model, recipe)
        return Candidate(recipe, result, result)

    def exact_again(self, left_out: frozenset[str]) -> Result:
        """What the exact passes make of the original without these rules."""
        runner = self.runner.for_trials(_Without(left_out | self.wrong_rules))
        return runner.run(self.exact_passes, copy_model(self.testbed.original.model))

    def scaled(self, candidate: Candidate) -> Candidate:
        """The second step: observe the model on the samples, and scale its values in place."""
        model = candidate.prepared.model
        formats = [*candidate.recipe.formats, *self.wanted(candidate)]
        statistics = overlaid(self.observed(model, formats), self.lead.statistics if self.lead else {})
        recipe = dataclasses.replace(candidate.recipe, statistics=statistics)
        result = candidate.prepared.followed_by(self._run(recipe.scaling(), model, recipe))
        if (integers := integers_among(formats)) is not None:
            seen = self._statistics(model, watch_for_calibration(facts := facts_about(model)))
            if self.lead is not None and self.lead.calibration is not None:
                seen = overlaid(seen, self.lead.calibration.statistics)
            calibration = Calibration(facts, seen, integers, fits_samples=bool(self.testbed.cases.held_out))
            recipe = dataclasses.replace(recipe, calibration=calibration)
        return Candidate(recipe, result, result)

    def converted(self, candidate: Candidate, wide: Collection[str] = (), *, within_limits: bool = True) -> Candidate:
        """The third step: give each node its format. The `wide` ones keep float32, as do those past its limits."""
        view = OnnxView(copy_model(candidate.prepared.model))
        wanted, unfit, notes = _wanted(view, self.target, self.everywhere), dict[Format, set[str]](), list[str]()
        for each, nodes in wanted.items():
            limits = each.limits(view.model, nodes, candidate.recipe.statistics)
            is_held = within_limits or each.is_exact
            unfit[each] = {str(node.name) for node in set(nodes).intersection(limits.unfit) if is_held}
            notes += limits.notes if is_held else ()
        kept = frozenset(wide).union(*(names for each, names in unfit.items() if not each.is_exact))
        recipe = dataclasses.replace(candidate.recipe, wide=kept)
        if (adjusted := self._run(recipe.adjusting(), view.model, recipe)).changed:
            wanted = _wanted(view := OnnxView(adjusted.model), self.target, self.everywhere)
        groups = {
            each: frozenset(str(node.name) for node in nodes) - (unfit.get(each, set()) if each.is_exact else kept)
            for each, nodes in wanted.items()
        }
        recipe = dataclasses.replace(recipe, groups=groups, off_device=self._off_device(view, wide))
        in_order = tuple(op.name for op in view.ops if op.name in kept)
        converted = self._run(recipe.converting(), view.model, recipe)
        result = candidate.prepared.followed_by(adjusted).followed_by(converted)
        result.notes.extend(notes)
        return Candidate(recipe, candidate.prepared, result, in_order, wide)

    def wanted(self, candidate: Candidate) -> dict[Format, list[ir.Node]]:
        """The nodes of the prepared model that are wanted in each format."""
        return _wanted(OnnxView(candidate.prepared.model), self.target, self.everywhere)

    def measured(self, candidate: Candidate) -> Candidate:
        measured = self.testbed.measure(model := candidate.result.model)
        for node in model.graph if measured.refusals is not None else ():
            if node.name in candidate.recipe.off_device and node.outputs[0].name not in (measured.refusals or ()):
                failure = f"it takes the node '{node.name}' all the same, which was to stay off it"
                return dataclasses.replace(candidate, measured=Measurement(failure=failure))
        return dataclasses.replace(candidate, measured=measured, footprint=footprint_of(model, measured.refusals))

    def attribution(self, candidate: Candidate) -> Attribution:
        """Where its error comes from, on the sample for which that is worst."""
        assert candidate.measured.worst is not None
        largest = min((each.largest for each in self.formats if not each.is_exact), default=math.inf)
        models = candidate.prepared.model, candidate.result.model
        return Attribution(*models, self.testbed, candidate.measured.worst, largest)

    def observed(self, model: ir.Model, formats: Sequence[Format]) -> Statistics:
        """The ranges of the inputs, and all that the formats watch, from one run over the calibration samples."""
        return self._statistics(model, joined(each.watch(model) for each in formats))

    def _statistics(self, model: ir.Model, watch: Watch) -> Statistics:
        try:
            return self.testbed.cases.statistics(self.testbed.original.rewritten(with_peaks_inside(model)), watch)
        except Failure as failure:
            raise InputError(f"the model's values can't be observed: {failure.detail}") from failure

    def _off_device(self, view: OnnxView, wide: Collection[str]) -> frozenset[str]:
        """The nodes to hide from a runtime that partitions by itself: those meant for others, and the `wide` ones."""
        devices = self.target.backends
        greedy = next((each for each in devices if each.runtime.places_nodes and not each.runtime.on_host), None)
        if greedy is None:
            return frozenset()
        asked = [each.restriction if each is greedy else each for each in devices]
        placement = make_plan(view, dataclasses.replace(self.target, minimize=None).with_backends(asked)).placement
        barred = [at for backend, members in placement.segments if backend != greedy.name for at in members]
        return frozenset([*(view.ops[at].name for at in barred), *wide])

    def _run(self, passes: Sequence[Pass], model: ir.Model, recipe: Recipe) -> Result:
        runner = dataclasses.replace(self.runner, instruments=(_Without(recipe.left_out), *self.runner.instruments))
        return runner.run(passes, model, after=self.exact_passes)


class _Without(Instrument):
    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def allow(self, step: Step) -> bool:
        return step.name not in self._names
