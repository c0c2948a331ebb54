"""A recipe: the form and the number format of each group of nodes. It is all that the search decides."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from passwright.onnx.graph.names import name_nodes
from passwright.onnx.lowering import approximations
from passwright.onnx.lowering.forms import Correct, Reform, UntieWeights
from passwright.onnx.lowering.quantised import copy_dequantize, for_refused_integer_ops
from passwright.onnx.lowering.search import Lower
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.integers.calibration import Calibration
from passwright.onnx.precision.integers.conversion import Quantise
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.precision.narrowing import HideShapes, StoreNarrow
from passwright.onnx.rules.cleanup import DeadCode
from passwright.onnx.rules.control import inline_functions
from passwright.passes.base import Pass
from passwright.passes.catalog import rules_in
from passwright.passes.rules import Rule
from passwright.verification.observers import Statistics


class Form(NamedTuple):
    """Nodes of one op type, which a lowering writes in another way."""

    op_type: str
    lowering: str
    nodes: frozenset[str]


class Widths(NamedTuple):
    """The choices among integer formats."""

    layers: Mapping[str, Integers | None] = {}
    """By the name of its first node, the format of each layer. None leaves it in floats."""
    activation_bits: int | None = None
    """Those of all nodes, if they are not the format's own."""
    step: int = 0
    """How far along the search's path these choices are."""
    cost: float = 0
    """The bytes or the seconds that the layers take."""


@dataclass(frozen=True)
class Recipe:
    """Applying it means running `rewriting`, `scaling`, `adjusting` and `converting`, which measure nothing.

    Each reads more of the fields, in the order in which they stand. So a recipe can be filled in while it is applied.
    """

    formats: Sequence[Format] = ()
    """Those that the model is repaired and scaled for."""
    is_as_given: bool = False
    """Whether it starts from the user's own model, without even the exact passes."""
    left_out: frozenset[str] = frozenset()
    """The names of the rules and passes that do this model harm. They are left out of the exact passes too."""
    lowers: bool = False
    """Whether refused nodes are lowered again, now that some approximations may be used."""
    approximate: bool = False
    """Whether all approximations may be used, and not only those that are finer than the formats."""
    is_placed_by_runtime: bool = False
    """Whether the runtime is given the whole model, and picks the nodes that it takes."""
    corrections: Sequence[Rule] = ()
    """Those of that runtime."""
    repairs: bool = True
    """Whether the formats' repairs are made."""
    forms: Sequence[Form] = ()
    """Each refers to the nodes that those before it leave."""
    statistics: Statistics = field(default_factory=dict)
    calibration: Calibration | None = None
    """That of the scaled model, if a format is one of integers."""
    widths: Widths = field(default_factory=Widths)
    wide: frozenset[str] = frozenset()
    """The names of the nodes that stay in float32."""
    groups: Mapping[Format, frozenset[str]] = field(default_factory=dict)
    """The names of the nodes that are converted to each format."""
    off_device: frozenset[str] = frozenset()
    """The names of the nodes to keep from a runtime that would take them by itself."""
    stored_in: Format | None = None
    """The format that such a runtime rounds weights to by itself."""

    @property
    def rounds(self) -> bool:
        return not all(each.is_exact for each in self.formats)

    def rewriting(self) -> list[Pass]:
        passes: list[Pass] = [Flatten()]
        if self.lowers and self.is_placed_by_runtime:
            passes += [*for_refused_integer_ops(), DeadCode()]
        if self.repairs:
            passes += [repair for each in self.formats for repair in each.repairs()]
        passes += self._lowering(())
        for count, form in enumerate(self.forms, 1):
            avoided = tuple(each.op_type for each in self.forms[:count])
            passes += [Reform(form.lowering, form.nodes, avoided), *self._lowering(avoided)]
        if self.is_placed_by_runtime and not self.is_as_given:
            passes += [Correct(self.corrections), UntieWeights()]
        if self.is_placed_by_runtime:  # onnxruntime sees to this too late inside a function
            passes += [copy_dequantize, NameNodes()]
        return passes

    def _lowering(self, avoided: tuple[str, ...]) -> list[Pass]:
        if not self.lowers:
            return [NameNodes()]
        allowed = {name for each in self.formats for name in each.approximations}
        skipped = [
            rule.name for rule in rules_in([approximations]) if not self.approximate and rule.name not in allowed
        ]
        # A node that is left in float32 costs two casts, even where it cuts nothing.
        everywhere = self.rounds or self.is_placed_by_runtime
        return [Lower(approximate=True, everywhere=everywhere, avoid=avoided, skip=tuple(skipped)), NameNodes()]

    def scaling(self) -> list[Pass]:
        return [scaling for each in self.formats for scaling in each.scalings(self.statistics)]

    def adjusting(self) -> list[Pass]:
        return [adjustment for each in self.formats for adjustment in each.adjustments(self.wide)]

    def converting(self) -> list[Pass]:
        passes = [each.conversion(nodes) for each, nodes in self.groups.items() if not isinstance(each, Integers)]
        if self.calibration is not None:  # neighbours share their grids, so all integer formats are one pass
            passes.append(Quantise(self._integer_formats(self.calibration), self.calibration))
        if self.stored_in is not None:
            passes.append(StoreNarrow(self.off_device | self.wide, self.stored_in.wide, self.stored_in.narrow))
        if self.off_device:
            passes.append(HideShapes(self.off_device))
        return passes

    def _integer_formats(self, calibration: Calibration) -> dict[str, Integers]:
        chosen = {
            node.name: choice
            for name, choice in self.widths.layers.items()
            for node in (calibration.layers[name].nodes if name in calibration.layers else ())
        }
        general = {name: each for each, names in self.groups.items() if isinstance(each, Integers) for name in names}
        formats = ((name, chosen.get(name, each)) for name, each in general.items())
        bits = self.widths.activation_bits
        return {
            name: dataclasses.replace(each, activation_bits=bits or each.activation_bits)
            for name, each in formats
            if each
        }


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
