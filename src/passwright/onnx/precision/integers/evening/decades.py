"""Sums of squares, such as a power spectrum, which span more decades than one grid holds.

Such a sum is computed several times, each with its terms clipped to a lower ceiling, and so on a finer grid. The
function that reads it is put together from pieces, of which each comes from the finest sum that is not clipped there.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.facts import Facts, static
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import RESHAPES, optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.integers.layers import weight_position
from passwright.onnx.precision.integers.observers import LEVELS, Histogram, Spread
from passwright.onnx.rewriting.conditions import inputs, made_by, squared
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.passes.errors import Unknown
from passwright.verification.observers import Peaks, Statistics, Watch

_MOVES = (*RESHAPES, "Gather", "Slice", "Transpose")
_RATIO, _MOST_PIECES = 64, 6
"""Each ceiling is so many times the next, which leaves each piece at least 10 bits."""
_QUIET_SHARE, _QUIET_SHARE_OF_LOGS = 0.1, 0.02
"""So many of the numbers count as the quiet ones. Under a Log, those weigh as much as any."""
_WIDEST_WHOLE, _WIDEST_PIECE = 2**11, 2**7
"""How many times their size a sum may reach before it is split, and how far its finest piece then goes."""
_LEAST_WEIGHT = 1 / 16
"""A filter bank's weights below this share of their median are at its fringe, where a clipped term hardly matters."""
_DEEPEST = 12
_STEPS, _HEADROOM = 2**16, 16


def watch_sums_of_squares(facts: Facts) -> Watch:
    return {Spread(): names_of(inputs(node)[0] for node in _readers_of_sums(facts))}


@dataclass(frozen=True)
class SplitDecades(Pass):
    """Put each Sqrt, Log or layer on a sum of squares together from pieces, if the sum's numbers span too much."""

    statistics: Statistics = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        for node in list(_readers_of_sums(editor.facts)):
            seen = self.statistics.get(Spread(), {}).get(str(inputs(node)[0].name))
            if seen is not None and (
                ceilings := _ceilings(seen, _QUIET_SHARE_OF_LOGS if node.op_type == "Log" else _QUIET_SHARE)
            ):
                editor.replace(node.outputs[0], _in_pieces(node, ceilings, editor))
                changed = True
        editor.finish()
        return changed


def watch_logs(facts: Facts) -> Watch:
    return {Peaks(): names_of(inputs(node)[0] for node in facts.model.graph if is_standard(node, "Log"))}


@dataclass(frozen=True)
class ScaleLogs(Pass):
    """Bring the input of each Log into the range in which the chip's kernel works: Log(x) = Log(k * x) - Log(k)."""

    statistics: Statistics = field(repr=False)
    least: float
    most: float

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        bounds, best = Bounds(editor.facts), math.sqrt(self.least * _STEPS * self.most)
        for node in [node for node in editor.nodes if is_standard(node, "Log")]:
            x = inputs(node)[0]
            peak = self.statistics[Peaks()].get(str(x.name), bounds[x]).high
            if 0 < peak < math.inf and not self.least * _STEPS <= peak <= self.most / _HEADROOM:
                factor = 2.0 ** round(math.log2(best / peak))
                editor.replace(
                    node.outputs[0], editor.op.Sub(editor.op.Log(editor.op.Mul(x, factor)), math.log(factor))
                )
                changed = True
        editor.finish()
        return changed


def _readers_of_sums(facts: Facts) -> Iterator[ir.Node]:
    for node in facts.model.graph:
        is_layer = is_standard(node, "Conv", "Gemm", "MatMul") and weight_position(node, facts) is not None
        if is_standard(node, "Log", "Sqrt") or (is_layer and _least_gain(node, facts) is None):
            if facts[node.outputs[0]].dtype == ir.DataType.FLOAT and _is_sum_of_squares(
                inputs(node)[0], facts, _DEEPEST
            ):
                yield node


def _ceilings(seen: Histogram, quiet_share: float) -> list[float]:
    """Those of all pieces but the coarsest, from the lowest up."""
    sizes, shares = LEVELS[len(LEVELS) // 2 :], np.cumsum(seen.shares[len(LEVELS) // 2 :])
    if not shares[-1]:
        return []
    quiet, peak = float(sizes[np.searchsorted(shares, quiet_share * shares[-1])]), seen.extent.high
    if peak <= _WIDEST_WHOLE * quiet:
        return []
    count = min(round(math.log(peak / (quiet * _WIDEST_PIECE), _RATIO)), _MOST_PIECES - 1)
    return [2.0 ** math.ceil(math.log2(peak)) / _RATIO**place for place in range(count, 0, -1)]


def _in_pieces(node: ir.Node, ceilings: list[float], editor: Editor) -> Any:
    op, (total, *others) = editor.op, inputs(node)
    sums = [*(op.Clip(_ceiled(total, each, editor), max=each) for each in ceilings), total]
    pieces = [op.like(node, sums[0], *others)]
    for floor, each in zip(ceilings, sums[1:]):
        # A Relu gives an exact 0 below the floor. Rounding there would swamp the finer pieces, unless they are logs.
        if others:
            pieces.append(op.like(node, op.Relu(op.Sub(each, floor)), others[0]))
        elif node.op_type == "Sqrt":
            pieces.append(op.Relu(op.Sub(op.Sqrt(each), math.sqrt(floor))))
        else:
            pieces.append(op.Log(op.Mul(op.Max(each, floor), 1 / floor)))
    # Where a curve reads a layer, the sums that still lack the finer pieces need only a little more than its range.
    return functools.reduce(op.Add, reversed(pieces) if others else pieces)


def _ceiled(value: ir.Value, ceiling: float, editor: Editor) -> Any:
    """Build a value that equals this sum of squares up to the ceiling, and is at least the ceiling elsewhere."""
    op, facts, node = editor.op, editor.facts, value.producer()
    if node is None or facts.tensor(value) is not None:
        return value
    if squared(value, facts) is not None:
        root = math.sqrt(ceiling)
        return op.Mul(clipped := op.Clip(_anew(inputs(node)[0], editor), min=-root, max=root), clipped)
    gain = _least_gain(node, facts)
    assert gain is not None
    terms = [
        _ceiled(each, ceiling / gain, editor) if at in _terms(node, facts) else each
        for at, each in enumerate(inputs(node))
    ]
    return op.like(node, *terms)


def _anew(value: ir.Value, editor: Editor) -> Any:
    """If a first layer makes the value, as a Fourier transform does, compute it again, so that it gets a finer grid."""
    chain, source = [], value
    while (node := made_by(source, *_MOVES)) is not None:
        chain.append(node)
        source = inputs(node)[0]
    layer = made_by(source, "Conv", "Gemm", "MatMul")
    if layer is None or not _is_moved_input(inputs(layer)[0]):
        return value
    result = editor.op.like(layer, *layer.inputs)
    for node in reversed(chain):
        result = editor.op.like(node, result, *node.inputs[1:])
    return result


def _is_moved_input(value: ir.Value) -> bool:
    node = made_by(value, "Pad", *_MOVES)
    return value.is_graph_input() if node is None else _is_moved_input(inputs(node)[0])


def _is_sum_of_squares(value: ir.Value, facts: Facts, depth: int) -> bool:
    if (node := value.producer()) is None or not depth:
        return False
    if squared(value, facts) is not None:
        return True
    terms = [] if _least_gain(node, facts) is None else _terms(node, facts)
    return bool(terms) and all(_is_sum_of_squares(inputs(node)[at], facts, depth - 1) for at in terms)


def _terms(node: ir.Node, facts: Facts) -> list[int]:
    """The positions of the inputs that are computed."""
    return [at for at, value in enumerate(node.inputs) if value is not None and facts.tensor(value) is None]


def _least_gain(node: ir.Node, facts: Facts) -> float | None:
    """If the node only adds up its computed inputs, with positive weights, the least weight that counts."""
    terms, constants = _terms(node, facts), [each for each in node.inputs if facts.tensor(each) is not None]
    try:
        if is_standard(node, "ReduceSum", *_MOVES) and terms == [0]:
            return 1
        if is_standard(node, "ReduceMean") and terms == [0]:
            before, after = (math.prod(static(facts.dims(each))) for each in (node.inputs[0], node.outputs[0]))
            return after / before
    except Unknown:
        return None
    if not is_standard(node, "Add", "Clip", "Conv", "Gemm", "MatMul", "Max", "Mul") or not terms:
        return None
    arrays = [facts.array(each) for each in constants]
    if not all((each >= 0).all() for each in arrays):
        return None
    if is_standard(node, "Add", "Max") or (node.op_type == "Clip" and optional_input(node, 2) is None and terms == [0]):
        return 1
    if len(terms) > 1 or node.op_type == "Clip" or not arrays[0].any():
        return None
    if node.op_type == "Mul":
        return float(arrays[0][arrays[0] > 0].min())
    return float(np.median(arrays[0][arrays[0] > 0])) * _LEAST_WEIGHT
