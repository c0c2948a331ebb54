"""Finding attention masks, whose fills are too large for a narrow format."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import COMPARISONS, attribute, selected_inputs
from passwright.onnx.graph.walk import is_standard, op_name, reads
from passwright.onnx.rewriting.conditions import made_by
from passwright.planning.scheduling.groups import DisjointSets
from passwright.verification.fills import SWALLOWING

SOFTMAXES = ("LogSoftmax", "Softmax")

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
        levels = levels_of(array[np.abs(array) >= self._smallest])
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


def levels_of(huge: np.ndarray) -> np.ndarray:
    """Each number as a multiple of one fill: 1 if it is negative and finite, and 2 for -inf."""
    return np.asarray(-np.sign(huge) * (1 + np.isinf(huge)))


def _times(fill: Fill, factor: float) -> Fill:
    return fill._replace(least=fill.least * factor, most=fill.most * factor, size=fill.size * abs(factor))
