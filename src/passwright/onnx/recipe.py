"""A recipe: the passes that make a model from the search's choices, its statistics and its device's traits."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from passwright.onnx.graph.names import name_nodes
from passwright.onnx.lowering import approximations
from passwright.onnx.lowering.forms import Correct, Reform, UntieWeights
from passwright.onnx.lowering.quantised import copy_dequantize, for_refused_integer_ops
from passwright.onnx.lowering.quicker import QuickerForm
from passwright.onnx.lowering.search import Lower
from passwright.onnx.precision.choices import Choices
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.narrowing import StoreNarrow
from passwright.onnx.precision.repairs.centring import Centre
from passwright.onnx.precision.repairs.holding import HoldState
from passwright.onnx.precision.repairs.two_parts import SplitWeights
from passwright.onnx.rules.cleanup import DeadCode
from passwright.onnx.rules.control import inline_functions
from passwright.passes.base import Pass
from passwright.passes.catalog import rules_in
from passwright.passes.rules import Rule
from passwright.verification.observers import Statistics


class Traits(NamedTuple):
    """What the devices and the user's options settle, so that no search changes it."""

    lowers: bool = False
    """Whether refused nodes are lowered again, now that some approximations may be used."""
    approximate: bool = False
    """Whether all approximations may be used, and not only those that are finer than the formats."""
    is_placed_by_toolchain: bool = False
    """Whether a compiler is given the whole model, and picks the nodes that it takes."""
    corrections: Sequence[Rule] = ()
    """The rules that make up for that compiler's faults."""
    forms: Sequence[str] = ()
    """The quicker forms that it needs, whatever they gain."""
    keeping_off: Callable[[Collection[str]], Pass | None] = lambda nodes: None
    """Gives the pass after which that compiler leaves some nodes to the CPU."""
    stored_in: Format | None = None
    """The format that it rounds weights to by itself."""
    held: Mapping[str, float] = {}
    """The bounds of the states that would grow for ever."""


@dataclass(frozen=True)
class Recipe:
    """Applying it means running `rewriting`, `scaling`, `quickening`, `centring`, `adjusting` and `converting`.

    Each reads more of the fields, in the order in which they stand. So a recipe can be filled in while it is applied.
    """

    formats: Sequence[Format] = ()
    """Those that the model is repaired and scaled for."""
    traits: Traits = field(default_factory=Traits)
    choices: Choices = field(default_factory=Choices)
    layer_cost: float = 0
    """The bytes or the seconds that its layers take in their chosen formats, if the search has found that out."""
    statistics: Statistics = field(default_factory=dict)
    """Of the model before it is scaled."""
    scaled_statistics: Statistics = field(default_factory=dict)
    calibrated: Sequence[Format] = ()
    """Each format that some node may get, as it is for the scaled model."""
    kept: frozenset[str] = frozenset()
    """The names of the nodes that stay in float32, by choice or as they are past a format's limits."""
    groups: Mapping[Format, frozenset[str]] = field(default_factory=dict)
    """The names of the nodes that are converted to each format."""
    off_device: frozenset[str] = frozenset()
    """The names of the nodes to keep from a compiler that would take them by itself."""

    @property
    def rounds(self) -> bool:
        return not all(each.is_exact for each in self.formats)

    @property
    def is_fixed_point(self) -> bool:
        return any(each.is_fixed_point for each in self.formats)

    def choosing(self, **choices: Any) -> Self:
        """The recipe with some other choices."""
        return dataclasses.replace(self, choices=self.choices.but(**choices))

    def rewriting(self) -> list[Pass]:
        traits, choices = self.traits, self.choices
        passes: list[Pass] = [Flatten()]
        if traits.held and not self.is_fixed_point:  # a grid ends by itself
            passes.append(HoldState(traits.held))
        if traits.lowers and traits.is_placed_by_toolchain:
            passes += [*for_refused_integer_ops(), DeadCode()]
        if choices.repairs:
            passes += [repair for each in self.formats for repair in each.repairs()]
        passes += self._lowering(())
        for count, form in enumerate(choices.forms, 1):
            avoided = tuple(each.op for each in choices.forms[:count])
            passes += [Reform(form.lowering, form.nodes, avoided), *self._lowering(avoided)]
        if traits.is_placed_by_toolchain and choices.start != "as given":
            passes += [Correct(traits.corrections), UntieWeights()]
        if traits.is_placed_by_toolchain:  # onnxruntime sees to this too late inside a function
            passes += [copy_dequantize, NameNodes()]
        return passes

    def _lowering(self, avoided: tuple[str, ...]) -> list[Pass]:
        if not self.traits.lowers:
            return [NameNodes()]
        allowed = {name for each in self.formats for name in each.approximations}
        coarser = tuple(rule.name for rule in rules_in([approximations]) if rule.name not in allowed)
        skipped = () if self.traits.approximate else coarser
        # A node that is left in float32 costs two casts, even where it cuts nothing.
        everywhere = self.rounds or self.traits.is_placed_by_toolchain
        return [Lower(approximate=True, everywhere=everywhere, avoid=avoided, skip=skipped), NameNodes()]

    def scaling(self) -> list[Pass]:
        return [scaling for each in self.formats for scaling in each.scalings(self.statistics)]

    def quickening(self) -> list[Pass]:
        forms = dict.fromkeys([*self.traits.forms, *self.choices.quicker])
        return [each for form in forms for each in (QuickerForm(form), NameNodes())]

    def centring(self) -> list[Pass]:
        return [Centre(self.choices.with_more_digits, self.scaled_statistics)] if self.choices.with_more_digits else []

    def adjusting(self) -> list[Pass]:
        passes = [adjustment for each in self.formats for adjustment in each.adjustments(self.kept)]
        if split := self.choices.with_more_digits - self.kept:
            passes.append(SplitWeights(split))
        return passes

    def converting(self) -> list[Pass]:
        """Grids come last, as a Cast must not part an op from its Q and DQ nodes."""
        calibrated, stored_in = {each: each for each in self.calibrated}, self.traits.stored_in
        passes = [
            calibrated.get(each, each).choosing(self.choices).conversion(self.groups[each])
            for each in sorted(self.groups, key=lambda each: each.is_fixed_point)
        ]
        if stored_in is not None:
            passes.append(StoreNarrow(self.off_device | self.kept, stored_in.wide, stored_in.narrow))
        if self.off_device and (keeping_off := self.traits.keeping_off(self.off_device)) is not None:
            passes.append(keeping_off)
        return passes


class Flatten(Pass):
    """Inline every function, so that each node can have a format of its own."""

    def run(self, model: ir.Model) -> bool:
        had_functions = bool(model.functions)
        inline_functions(model)
        return had_functions


class NameNodes(Pass):
    """Give each node a name of its own, by which the recipe and the runtime refer to it."""

    def run(self, model: ir.Model) -> bool:
        before = [node.name for node in model.graph]
        name_nodes(model.graph)
        return before != [node.name for node in model.graph]
