"""Masks with a moderate or an unknown fill.

In float32, a row that a fill of -10,000 closes keeps its scores, and in float16 it loses them. A Softmax does not
change when a row is shifted, so each row of such a mask is shifted until its largest element is 0.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.inputs import input_specs, is_added_before_softmax, with_copies
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.masks import SOFTMAXES, Masks
from passwright.onnx.rewriting.conditions import inputs, made_by, private_to
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.verification.fills import CLOSING, SWALLOWING

_BELOW_FLOAT16 = -66000.0
"""Just past float16's lowest number, -65504."""


@dataclass(frozen=True)
class UnfoldMasks(Pass):
    """Take what may be a mask out of the bias of a Gemm before a Softmax, so that the other repairs see it."""

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        for node in editor.nodes:
            bias = optional_input(node, 2) if is_standard(node, "Gemm") and attribute(node, "beta", 1) == 1 else None
            if bias is None or editor.facts.opset < 11 or not is_added_before_softmax(node.outputs[0]):
                continue
            if (tensor := editor.facts.tensor(bias)) is None or np.abs(tensor.numpy()).max(initial=0) >= CLOSING:
                editor.insert_after(node.outputs[0], "Add", bias)
                node.resize_inputs(2)
                changed = True
        return changed


@dataclass(frozen=True)
class SplitFedMasks(Pass):
    """Write a mask that is fed as floats as two: one of the fills that float16 can't hold, and one of the rest."""

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        names = {spec.name for spec in input_specs(editor.facts) if spec.is_additive_mask}
        fed = {copy for value in model.graph.inputs if value.name in names for copy in with_copies(value)}

        @functools.cache
        def parts(mask: ir.Value) -> tuple[ir.Value, ir.Value]:
            # An NPU may compare wrongly what overflowed on its way in, but a quarter of that is in range again.
            is_huge = editor.insert(reader, "Less", editor.insert(reader, "Mul", mask, 0.25), _BELOW_FLOAT16 / 4)
            lowest = editor.op.constant(np.finfo(np.float32).min)
            return editor.insert(reader, "Where", is_huge, 0.0, mask), editor.insert(
                reader, "Where", is_huge, lowest, 0.0
            )

        changed = False
        for reader in editor.nodes:
            for position, value in enumerate(reader.inputs if is_standard(reader, "Add") else ()):
                if value in fed and editor.facts[value].dtype == ir.DataType.FLOAT:
                    moderate, huge = parts(value)
                    editor.set_input(reader, position, moderate)
                    editor.insert_after(reader.outputs[0], "Add", huge)
                    changed = True
        return changed


@dataclass(frozen=True)
class ShiftMasks(Pass):
    """Shift the rows of each mask with a moderate fill, and add it to the scores only then."""

    floor: float | None = None
    """What lies further below the top of its row is raised to this."""

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        fills = Masks(editor.facts, CLOSING).values

        def is_moderate(term: ir.Value) -> bool:
            if (tensor := editor.facts.tensor(term)) is not None:
                return CLOSING <= float(np.abs(tensor.numpy()).max(initial=0)) < SWALLOWING
            return _is_rest_of_fed_mask(term) or (term in fills and fills[term].size < SWALLOWING)

        @functools.cache
        def shifted(masks: tuple[ir.Value, ...], axis: int) -> ir.Value:
            total = _sum(masks, softmax, editor)
            below = editor.insert(softmax, "Sub", total, editor.insert(softmax, "ReduceMax", total, axes=[axis]))
            return below if self.floor is None else editor.insert(softmax, "Max", below, self.floor)

        changed = False
        for softmax in editor.nodes:
            if not is_standard(softmax, *SOFTMAXES) or (axis := _axis_from_end(softmax, editor)) is None:
                continue
            terms = list(_terms(inputs(softmax)[0]))
            masks = tuple(term for term in terms if is_moderate(term) and len(editor.facts[term].dims or ()) >= -axis)
            if 0 < len(masks) < len(terms) and not all(map(editor.facts.tensor, masks)):
                scores = [term for term in terms if term not in masks]
                editor.set_input(softmax, 0, _sum((scores[0], shifted(masks, axis), *scores[1:]), softmax, editor))
                changed = True
        editor.finish()
        return changed


def _is_rest_of_fed_mask(value: ir.Value) -> bool:
    choice = made_by(value, "Where")
    test = choice and made_by(choice.inputs[0], "Less")
    quarter = test and made_by(test.inputs[0], "Mul")
    return bool(choice and quarter and quarter.inputs[0] is choice.inputs[2])


def _axis_from_end(softmax: ir.Node, editor: Editor) -> int | None:
    """None if it is not known to be one axis. Before opset 13, a Softmax takes in all those from its own on."""
    dims, is_old = editor.facts[inputs(softmax)[0]].dims, editor.facts.opset < 13
    axis: int = attribute(softmax, "axis", 1 if is_old else -1)
    if axis >= 0:
        if dims is None:
            return None
        axis -= len(dims)
    return None if is_old and axis != -1 else axis


def _terms(value: ir.Value) -> Iterator[ir.Value]:
    if (add := private_to(value, "Add")) is None:
        yield value
        return
    for operand in inputs(add):
        yield from _terms(operand)


def _sum(terms: tuple[ir.Value, ...], before: ir.Node, editor: Editor) -> ir.Value:
    return functools.reduce(lambda total, term: editor.insert(before, "Add", total, term), terms)
