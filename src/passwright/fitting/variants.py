"""Building one variant of a model for a device: lowered, repaired, rescaled and narrowed, and then measured."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.fitting.attribution import Attribution
from passwright.fitting.device import Device
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.walk import is_quantised, label, subgraphs
from passwright.onnx.lowering import approximations
from passwright.onnx.lowering.search import Lower
from passwright.onnx.precision.choosing import fit_for_int32, unfit_for_float16, wanted_narrowings
from passwright.onnx.precision.masks import RepairEpsilons, RepairMasks
from passwright.onnx.precision.narrowing import HideShapes, Narrow
from passwright.onnx.precision.scaling import Rescale
from passwright.onnx.precision.signatures import OnceNarrowed
from passwright.onnx.rules.control import inline_functions
from passwright.passes.base import Pass
from passwright.passes.catalog import rules_in
from passwright.passes.instrument import Step
from passwright.passes.pipeline import Result
from passwright.planning.support import Support, ops
from passwright.verification.budget import relative_error
from passwright.verification.harness import Values

RunPasses = Callable[[Sequence[Pass], ir.Model, Sequence[Support], Collection[str]], Result]
"""Runs passes in place, toward these backends and without the lowerings of these names."""


@dataclass(frozen=True)
class Choices:
    """What the search may vary."""

    avoided: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The op types to write in another form, each with the names of the lowerings not to use for it."""
    kept: frozenset[str] = frozenset()
    """The nodes that stay in float32, by the names of their first outputs."""


@dataclass(frozen=True)
class Prepared:
    """The model while it is still in float32, and what float16 can't hold in it."""

    model: ir.Model
    trace: list[Step]
    overflowing: Collection[str] | None = ()
    """With None, nothing is kept from overflowing."""


@dataclass(frozen=True)
class Variant:
    choices: Choices
    prepared: Prepared
    model: ir.Model
    trace: list[Step]
    kept: list[str]
    """The labels of the nodes that stay in float32."""
    notes: list[str]
    errors: Sequence[float] = (math.inf,)
    """For each feed."""
    refusals: Mapping[str, str] | None = None
    failure: str | None = None
    """Why the device could not run it."""

    @property
    def error(self) -> float:
        return max(self.errors)


@dataclass
class Workshop:
    """Builds variants of one model, which was verified to equal the original."""

    model: ir.Model
    original: OnnxHarness
    device: Device
    feeds: Sequence[Values]
    expected: Sequence[Values]
    run_passes: RunPasses
    all_floats: bool = False
    """Whether nodes go to float16 even where no backend needs that."""
    approximate: bool = False

    def __post_init__(self) -> None:
        inline_functions(model := copy_model(self.model))
        self.model = model
        self.narrows_floats = self.all_floats or any(
            ir.DataType.FLOAT in narrower
            for narrower in wanted_narrowings(OnnxView(model), self.device.backends, all_floats=False).values()
        )
        # Q and DQ nodes must stay next to the op between them, and bound its values already.
        self.is_half = self.narrows_floats or (self.device.computes_in_float16 and not is_quantised(model))

    def prepare(self, choices: Choices) -> Prepared:
        model, backends = copy_model(self.model), [OnceNarrowed(each) for each in self.device.backends]
        passes: list[Pass] = [RepairMasks()] if self.is_half else []
        skipped = {name for names in choices.avoided.values() for name in names}
        if not self.approximate:
            allowed = approximations.FINER_THAN_FLOAT16 if self.is_half else ()
            skipped |= {rule.name for rule in rules_in([approximations]) if rule.name not in allowed}
        if backends and (self.is_half or self.approximate):
            passes.append(Lower(approximate=True, everywhere=self.device.is_real or self.narrows_floats))
        target = [each & ~ops(*choices.avoided) for each in backends] if choices.avoided else backends
        trace = self.run_passes(passes, model, target, skipped).trace
        if not self.is_half:
            return Prepared(model, trace)
        rescale = Rescale(self.ranges(model))
        return Prepared(
            model, trace + self.run_passes([rescale, RepairEpsilons()], model, (), ()).trace, rescale.overflowing
        )

    def narrowed(self, choices: Choices, prepared: Prepared) -> Variant:
        view = OnnxView(model := copy_model(prepared.model))
        wanted = wanted_narrowings(view, self.device.backends, all_floats=self.all_floats)
        floats, ints = (
            {n for n, narrower in wanted.items() if wide in narrower} for wide in (ir.DataType.FLOAT, ir.DataType.INT64)
        )
        kept = {node for node in model.graph if node.outputs[0].name in choices.kept}
        if floats and prepared.overflowing is not None:
            kept |= floats & unfit_for_float16(view.facts, prepared.overflowing)
        proof = fit_for_int32(view.facts, ints, self.feeds) if ints else None
        barred = {ir.DataType.FLOAT: kept, ir.DataType.INT64: ints - proof.nodes if proof else set()}
        passes: list[Pass] = [
            Narrow(
                {
                    str(node.outputs[0].name): {
                        wide: narrow for wide, narrow in narrower.items() if node not in barred[wide]
                    }
                    for node, narrower in wanted.items()
                }
            )
        ] * bool(wanted)
        passes += [HideShapes(choices.kept)] if choices.kept and self.device.computes_in_float16 else []
        labels = [label(node) for node in model.graph if node in kept]
        notes = [f"int32 is right as long as {proof.assumption}"] if proof and proof.assumption else []
        if floats and any(map(subgraphs, model.graph)):
            notes.append(
                "the bodies of If, Loop and Scan nodes stay in float32, as the ranges in them are not measured"
            )
        return Variant(
            choices, prepared, model, prepared.trace + self.run_passes(passes, model, (), ()).trace, labels, notes
        )

    def measured(self, variant: Variant) -> Variant:
        report_progress(f"measuring the error on {self.device.name}")
        try:
            outputs, refusals = self.device.run(variant.model, self.feeds)
        except Failure as failure:
            return dataclasses.replace(variant, failure=failure.detail)
        errors = [relative_error([want], [got]) for want, got in zip(self.expected, outputs)]
        return dataclasses.replace(variant, errors=errors, refusals=refusals)

    def attribution(self, variant: Variant) -> Attribution:
        """On the feed for which it errs most."""
        feed = self.feeds[variant.errors.index(variant.error)]
        return Attribution(self.original.rewritten(variant.prepared.model), variant.model, self.device, feed)

    def ranges(self, model: ir.Model) -> dict[str, tuple[float, float]]:
        """The least and the greatest number in each value, over all feeds."""
        report_progress("measuring the range of each value")
        names = names_of([*model.graph.inputs, *(value for node in model.graph for value in node.outputs)])
        ranges: dict[str, tuple[float, float]] = {}
        try:
            with self.original.rewritten(model).load(set(names)) as run:
                for feed in self.feeds:
                    run(feed, seen := dict[str, tuple[float, float]]())
                    for name, (low, high) in seen.items():
                        least, most = ranges.get(name, (low, high))
                        ranges[name] = min(low, least), max(high, most)
        except Failure as failure:
            raise InputError(f"the ranges of the model's values can't be measured: {failure.detail}") from failure
        return ranges
