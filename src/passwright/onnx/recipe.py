"""A recipe: the form and the number format of each group of nodes. It is all that the search decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.onnx.graph.names import name_nodes
from passwright.onnx.lowering import approximations
from passwright.onnx.lowering.quantised import copy_dequantize
from passwright.onnx.lowering.search import Lower
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.narrowing import HideShapes
from passwright.onnx.rules.control import inline_functions
from passwright.passes.base import Pass
from passwright.passes.catalog import rules_in
from passwright.verification.observers import Statistics

Forms = Mapping[str, Sequence[str]]
"""The op types to write in another form, each with the names of the lowerings not to use for it."""


@dataclass(frozen=True)
class Recipe:
    """Applying it means running `rewriting`, `scaling`, `adjusting` and `converting`, which measure nothing.

    Each reads more of the fields, in the order in which they stand. So a recipe can be filled in while it is applied.
    """

    formats: Sequence[Format] = ()
    """Those that the model is repaired and scaled for."""
    lowers: bool = False
    """Whether refused nodes are lowered again, now that some approximations may be used."""
    approximate: bool = False
    """Whether all approximations may be used, and not only those that are finer than the formats."""
    copies_dequantize: bool = False
    """Whether each reader gets a DequantizeLinear of its own. onnxruntime sees to that too late inside a function."""
    repairs: bool = True
    """Whether the formats' repairs are made."""
    forms: Forms = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    wide: frozenset[str] = frozenset()
    """The names of the nodes that stay in float32."""
    groups: Mapping[Format, frozenset[str]] = field(default_factory=dict)
    """The names of the nodes that are converted to each format."""
    off_device: frozenset[str] = frozenset()
    """The names of the nodes to keep from a runtime that would take them by itself."""

    @property
    def rounds(self) -> bool:
        return not all(each.is_exact for each in self.formats)

    def rewriting(self) -> list[Pass]:
        passes = [Flatten(), *(repair for each in self.formats for repair in each.repairs() if self.repairs)]
        if self.lowers:
            skipped = [name for names in self.forms.values() for name in names]
            if not self.approximate:
                allowed = {name for each in self.formats for name in each.approximations}
                skipped += [rule.name for rule in rules_in([approximations]) if rule.name not in allowed]
            everywhere = self.rounds  # a node left in float32 costs two casts, even where it cuts nothing
            passes.append(Lower(approximate=True, everywhere=everywhere, avoid=tuple(self.forms), skip=tuple(skipped)))
        if self.copies_dequantize:
            passes.append(copy_dequantize)
        return [*passes, NameNodes()]

    def scaling(self) -> list[Pass]:
        return [scaling for each in self.formats for scaling in each.scalings(self.statistics)]

    def adjusting(self) -> list[Pass]:
        return [adjustment for each in self.formats for adjustment in each.adjustments(self.wide)]

    def converting(self) -> list[Pass]:
        passes: list[Pass] = [each.conversion(nodes) for each, nodes in self.groups.items()]
        if self.off_device:
            passes.append(HideShapes(self.off_device))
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
