"""Smaller fills for attention masks, with what keeps a wholly masked row as it was."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RESHAPES, attribute
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.masks import SOFTMAXES, Fill, Masks, levels_of
from passwright.onnx.rewriting.conditions import both_ways, inputs, made_by, private_to
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass

FILL = -12000.0
"""What a masked score becomes. Five of these still add up within float16."""
_SMALLEST_FILL = 3e4
"""Two fills of this size still add up within float16, so smaller ones need no repair."""


@dataclass(frozen=True)
class RepairMasks(Pass):
    """Give attention masks a smaller fill, such that rows which are wholly masked keep their results."""

    fill: float = FILL
    smallest: float = _SMALLEST_FILL
    """Constants from this magnitude on may be fills."""
    bounds_scores: bool = False
    """Whether all masked scores get a floor, which a grid needs. Otherwise attention stays in one piece if it can."""

    def _refilled(self, array: np.ndarray) -> np.ndarray:
        return np.where(np.abs(array) >= self.smallest, levels_of(array) * self.fill, array).astype(array.dtype)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        masks = Masks(editor.facts, self.smallest)
        refilled: dict[ir.Value, ir.Value] = {}
        for node, position in masks.sources:
            if position is None:
                node.attributes["value"] = ir.AttrTensor(
                    "value", weights.from_array(self._refilled(attribute(node, "value").numpy()))
                )
            elif (constant := node.inputs[position]) is not None:
                refilled[constant] = refilled.get(constant) or editor.derived(constant, self._refilled)
                editor.set_input(node, position, refilled[constant])
        openings: dict[ir.Value, ir.Value] = {}
        for node in editor.nodes:
            if is_standard(node, *SOFTMAXES) and (scores := node.inputs[0]) and (fill := masks.values.get(scores)):
                if fill.is_infinite:
                    _find_closed_rows(node, fill, self.fill, editor)
                else:
                    _drop_nan_guards(node.outputs[0], editor)
                if not fill.is_blurred or (fill.is_infinite and fill.least >= 2):
                    continue
                if not self.bounds_scores and (attention := _plain_attention(node, masks, editor.facts)):
                    _mute_closed_rows(*attention, fill.least * self.fill, openings, editor)
                else:
                    editor.set_input(node, 0, _levelled(scores, fill, self.fill, node, editor))
        if openings:  # a mask may have been made after the product that now depends on it
            editor.graph.sort()
        editor.finish()
        return bool(masks.sources)


def _plain_attention(softmax: ir.Node, masks: Masks, facts: Facts) -> tuple[ir.Node, ir.Value] | None:
    """The product and the mask in `Softmax(MatMul(queries, keys) * number + mask)`, if the mask has one fill."""
    scores = inputs(softmax)[0]
    rows = facts[scores].dims
    if not rows or facts.opset < 13 or attribute(softmax, "axis", -1) not in (-1, len(rows) - 1):
        return None
    if (flat := private_to(scores, *RESHAPES)) and (facts[inputs(flat)[0]].dims or ())[-1:] == rows[-1:]:
        scores = inputs(flat)[0]
    if (total := private_to(scores, "Add")) is None:
        return None
    for raw, mask in both_ways(total):
        fill = masks.values.get(mask)
        if fill is None or fill.is_blurred or fill.least != fill.most or raw in masks.values:
            continue
        if (scaling := private_to(raw, "Div", "Mul")) and facts.tensor(scaling.inputs[1]) is not None:
            raw = inputs(scaling)[0]
        product = private_to(raw, "MatMul")
        if product is not None and all(len(facts[each].dims or ()) > 1 for each in (*inputs(product), mask)):
            return product, mask
    return None


def _mute_closed_rows(
    product: ir.Node, mask: ir.Value, level: float, openings: dict[ir.Value, ir.Value], editor: Editor
) -> None:
    """Multiply the query of each wholly masked row by 0, so that its scores are all equal, as they were in float32."""
    if mask not in openings:
        # The ramp is 1 at half of the level, and 0 at three quarters. More NPUs have a ReduceSum than a ReduceMax.
        ramp = editor.insert(product, "Add", editor.insert(product, "Mul", mask, -4 / level), 3.0)
        count = editor.insert(product, "ReduceSum", editor.insert(product, "Relu", ramp), axes=[-1])
        openings[mask] = editor.insert(product, "Clip", count, min=0.0, max=1.0)
    editor.set_input(product, 0, editor.insert(product, "Mul", inputs(product)[0], openings[mask]))


def _levelled(scores: ir.Value, fill: Fill, unit: float, softmax: ir.Node, editor: Editor) -> ir.Value:
    """The scores with those that are masked once all equal, and those masked more often far below them."""
    level = fill.least * unit
    floored = editor.insert(softmax, "Max", scores, level / 2)
    if fill.most <= fill.least:
        return floored
    below = editor.insert(softmax, "Min", editor.insert(softmax, "Sub", scores, level * 1.5), 0.0)
    return editor.insert(softmax, "Add", floored, below)


def _find_closed_rows(softmax: ir.Node, fill: Fill, unit: float, editor: Editor) -> None:
    """A row of -inf gives NaN, which models look for. Without infinities, its largest score tells such a row."""
    shares, level = softmax.outputs[0], unit * 0.75 * max(fill.least, min(fill.most, 2))
    for test in [user for user in shares.consumers() if is_standard(user, "IsNaN")]:
        users = test.outputs[0].uses()
        if all(
            is_standard(user, "Where") and shares in user.inputs and user.graph is editor.graph for user, _ in users
        ):
            axis = attribute(softmax, "axis", -1)
            is_closed = editor.insert(
                test, "Less", editor.insert(test, "ReduceMax", softmax.inputs[0], axes=[axis]), level
            )
            for user, position in users:
                editor.set_input(user, position, is_closed)


def _drop_nan_guards(shares: ir.Value, editor: Editor) -> None:
    """A finite fill makes no NaN, so `Where(IsNaN(shares), 0, shares)` is idle. In integers, a compiler fails on it."""
    for guard in [user for user in shares.consumers() if is_standard(user, "Where") and user.graph is editor.graph]:
        test, result = made_by(guard.inputs[0], "IsNaN"), guard.outputs[0]
        is_guard = test is not None and test.inputs[0] is guard.inputs[2] is shares
        if is_guard and not shares.is_graph_output() and editor.facts[result].dims == editor.facts[shares].dims:
            editor.replace(result, shares)
