"""Attention masks, whose fills are too large for a narrow format."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import COMPARISONS, RESHAPES, attribute, selected_inputs
from passwright.onnx.graph.walk import is_standard, op_name, reads
from passwright.onnx.rewriting.conditions import both_ways, inputs, made_by, private_to
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.planning.scheduling.groups import DisjointSets
from passwright.verification.fills import SWALLOWING

FILL = -12000.0
"""What a masked score becomes. Five of these still add up within float16."""

SOFTMAXES = ("LogSoftmax", "Softmax")

_SMALLEST_FILL = 3e4
"""Two fills of this size still add up within float16, so smaller ones need no repair."""
_LARGEST_MASK = 2**24
"""A constant with more elements is a weight, and reading it to look for fills would take long."""
_CLOSING = ("Softmax", "Sigmoid", "Exp")
"""These turn any fill into 0."""


class Fill(NamedTuple):
    """What the masked elements of a value are, as multiples of one fill. -inf counts as two."""

    least: float
    most: float
    is_blurred: bool = False
    """Whether scores were added to them. In float32 the fill swallows those, and in float16 it does not."""
    is_infinite: bool = False
    size: float = 0
    """The greatest magnitude among them."""
    is_log: bool = False
    """Whether they went through a LogSoftmax, after which a model drops them by the same mask."""


class Masks:
    """Follows huge constants through the graph. They are a mask's fills if they end in nothing but a Softmax."""

    def __init__(self, facts: Facts, smallest: float) -> None:
        """Constants of a magnitude from `smallest` on are followed."""
        self._facts, self._smallest = facts, smallest
        self._fills: dict[ir.Value, tuple[Fill, int]] = {}
        self._sources: list[tuple[ir.Node, int | None]] = []
        self._joined, escaped, ended = DisjointSets(), list[int](), list[int]()
        for node in facts.model.graph:
            carried = dict(self._carried(node))
            numbers = [number for _, number in carried.values()]
            self._joined.join(numbers)
            escaped += [self._fills[v][1] for v in reads(node) if v in self._fills and v not in node.inputs]
            if not carried or is_standard(node, "IsInf", "IsNaN", "Shape"):
                continue
            scores = 0 if is_standard(node, *_CLOSING) else 3 if is_standard(node, "Attention") else None
            closes = carried.keys() == {scores} and carried[scores or 0][0].least > 0
            if closes or self._drops_log_shares(node, carried):
                ended += numbers
            elif (fill := self._result(node, {at: fill for at, (fill, _) in carried.items()})) is not None:
                self._fills |= {
                    value: (fill, numbers[0]) for value in node.outputs if facts[value].dtype == ir.DataType.FLOAT
                }
            elif not is_standard(node, *COMPARISONS) and attribute(node, "to") != ir.DataType.BOOL:
                escaped += numbers
        escaped += [number for value, (_, number) in self._fills.items() if value.is_graph_output()]
        masks = set(map(self._joined.find, ended)) - set(map(self._joined.find, escaped))
        self.values = {value: fill for value, (fill, at) in self._fills.items() if self._joined.find(at) in masks}
        """The computed values that hold fills."""
        self.sources = [source for at, source in enumerate(self._sources) if self._joined.find(at) in masks]
        """Where the fills come in: a node's input at a position, or with None a ConstantOfShape's value."""

    def _drops_log_shares(self, node: ir.Node, carried: dict[int, tuple[Fill, int]]) -> bool:
        if len(carried) > 1 or not all(fill.is_log for fill, _ in carried.values()):
            return False
        (at,) = carried
        return is_standard(node, "Where") or (
            is_standard(node, "Mul") and self._is_indicator(node.inputs[1 - at], None)
        )

    def _carried(self, node: ir.Node) -> Iterator[tuple[int, tuple[Fill, int]]]:
        """For each input that holds fills: its position, those fills, and the number of one of their sources."""
        held = attribute(node, "value") if is_standard(node, "ConstantOfShape") else None
        may_mask = selected_inputs(node) or is_standard(node, "Add", "Mul", "Sub", *COMPARISONS)
        for position, value in enumerate(node.inputs):
            if value in self._fills:
                yield position, self._fills[value]
            elif fill := self._fill_in(held or (self._facts.tensor(value) if may_mask else None)):
                self._sources.append((node, None if held else position))
                yield position, (fill, len(self._sources) - 1)

    def _fill_in(self, tensor: ir.TensorProtocol | None) -> Fill | None:
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size > _LARGEST_MASK:
            return None
        array = tensor.numpy()
        levels = _levels(array[np.abs(array) >= self._smallest])
        if not levels.size or levels.min() < 0 < levels.max():
            return None
        least, most = sorted((float(levels.min()), float(levels.max())), key=abs)
        return Fill(least, most, is_infinite=abs(most) == 2, size=float(np.abs(array).max()))

    def _result(self, node: ir.Node, fills: dict[int, Fill]) -> Fill | None:
        """None if the node's result is no longer a mask or masked scores."""
        kind = op_name(node)
        if kind == "LogSoftmax":
            return fills[0]._replace(is_log=True)
        if kind == "Sub" and len(fills) == 2 and (top := made_by(node.inputs[1], "ReduceMax")):
            return fills[0] if top.inputs[0] is node.inputs[0] else None  # as `ShiftMasks` leaves it
        if is_standard(node, "Div", "Mul") and len(fills) == 1:
            ((position, fill),) = fills.items()
            other = node.inputs[1 - position]
            if (tensor := self._facts.tensor(other)) is None or tensor.size != 1:
                return fill if kind == "Mul" and self._is_indicator(other, node.inputs[position]) else None
            factor = float(tensor.numpy().item())
            return (
                _times(fill, factor if kind == "Mul" else 1 / factor)
                if factor and (kind, position) != ("Div", 1)
                else None
            )
        if kind == "Neg" or (kind == "Sub" and 1 in fills):
            fills = fills | {len(node.inputs) - 1: _times(fills[len(node.inputs) - 1], -1)}
        adds, parts = kind in ("Add", "Sub"), list(fills.values())
        keeps = kind in ("ConstantOfShape", "Neg") or attribute(node, "to") == ir.DataType.FLOAT
        if not (adds or keeps or fills.keys() <= set(selected_inputs(node))) or len({p.least > 0 for p in parts}) > 1:
            return None
        return Fill(
            min((part.least for part in parts), key=abs),
            sum(part.most for part in parts) if adds else max((part.most for part in parts), key=abs),
            adds or any(part.is_blurred for part in parts),
            any(part.is_infinite for part in parts),
            max(part.size for part in parts),
            all(part.is_log for part in parts),
        )

    def _is_indicator(self, value: ir.Value | None, fill: ir.Value | None) -> bool:
        """Whether it is made of zeros and ones. A float input counts only if what it multiplies can't be a gain."""
        pending, seen = [value], set[ir.Value | None]()
        while pending:
            if (value := pending.pop()) is None or value in seen or self._facts[value].dtype != ir.DataType.FLOAT:
                continue
            seen.add(value)
            if (tensor := self._facts.tensor(value)) is not None:
                if not np.isin(tensor.numpy(), (-1, 0, 1)).all():
                    return False
            elif (maker := value.producer()) is None:
                if (gain := self._facts.tensor(fill)) is not None and np.abs(gain.numpy()).max() < SWALLOWING:
                    return False
            elif selected_inputs(maker) or is_standard(maker, "Add", "Cast", "ConstantOfShape", "Mul", "Neg", "Sub"):
                pending += maker.inputs
            else:
                return False
        return True


def _levels(huge: np.ndarray) -> np.ndarray:
    return np.asarray(-np.sign(huge) * (1 + np.isinf(huge)))


def _times(fill: Fill, factor: float) -> Fill:
    return fill._replace(least=fill.least * factor, most=fill.most * factor, size=fill.size * abs(factor))


@dataclass(frozen=True)
class RepairMasks(Pass):
    """Give attention masks a smaller fill, such that rows which are wholly masked keep their results."""

    fill: float = FILL
    smallest: float = _SMALLEST_FILL
    """Constants from this magnitude on may be fills."""
    bounds_scores: bool = False
    """Whether all masked scores get a floor, which a grid needs. Otherwise attention stays in one piece if it can."""

    def _refilled(self, array: np.ndarray) -> np.ndarray:
        return np.where(np.abs(array) >= self.smallest, _levels(array) * self.fill, array).astype(array.dtype)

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
