"""Sines and cosines of large angles, such as those of a position or a timestep, as tables.

A narrow float rounds an angle of 1,000 by up to a quarter, and no scale helps. But where the angle is a linear function
of a bounded integer, each sine that can occur is known ahead.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.evaluation import numpy_kernel
from passwright.onnx.analysis.facts import Facts, static
from passwright.onnx.graph.operators import RESHAPES
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.passes.errors import Unknown

_LARGE_ANGLE = 16
"""Float16 rounds one of this size by up to 0.008."""
_MOST_ENTRIES = 2**22


class _Linear(NamedTuple):
    """A value whose elements are `slope * source.flat[place] + offset`. The three arrays have its shape."""

    source: ir.Value
    place: np.ndarray
    slope: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class TabulateAngles(Pass):
    """Look up each Sin and Cos of a large angle in a table, by the integer that the angle is computed from."""

    input_ranges: Mapping[str, Interval] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        waves = [node for node in model.graph if is_standard(node, "Cos", "Sin")]
        if not waves:
            return False
        editor, changed = Editor(model), False
        bounds = Bounds(editor.facts, self.input_ranges)
        for node in waves:
            with contextlib.suppress(Unknown):
                angle = _linear(inputs(node)[0], editor.facts)
                changed |= _tabulate(node, angle, bounds[angle.source], editor)
        editor.finish()
        return changed


def _tabulate(node: ir.Node, angle: _Linear, allowed: Interval, editor: Editor) -> bool:
    lines, column = np.unique(np.stack([angle.slope.ravel(), angle.offset.ravel()]), axis=1, return_inverse=True)
    slopes, offsets = lines
    is_large = (np.abs(slopes) * allowed.high + np.abs(offsets)).max(initial=0) > _LARGE_ANGLE
    if not is_large or allowed.low < 0 or (allowed.high + 1) * len(slopes) > _MOST_ENTRIES:
        return False
    wave = np.sin if node.op_type == "Sin" else np.cos
    table = wave(np.arange(int(allowed.high) + 1)[:, None] * slopes + offsets).astype(np.float32)
    op = editor.op
    rows = op.Reshape(op.Gather(table, op.Reshape(angle.source, [-1])), [-1])
    looked_up = op.Reshape(op.Gather(rows, angle.place.ravel() * len(slopes) + column.ravel()), list(angle.place.shape))
    editor.replace(node.outputs[0], looked_up)
    return True


def _linear(value: ir.Value, facts: Facts) -> _Linear:
    """Raises `Unknown` unless the value is such a function of one integer tensor."""
    node, shape = value.producer(), static(facts.dims(value))
    if node is None or node.domain or facts.dtype(value) != ir.DataType.FLOAT or np.prod(shape) > _MOST_ENTRIES:
        raise Unknown
    operands = inputs(node)
    if node.op_type == "Cast" and facts.dtype(operands[0]) in (ir.DataType.INT32, ir.DataType.INT64):
        return _Linear(
            operands[0], np.arange(np.prod(shape, dtype=int)).reshape(shape), np.ones(shape), np.zeros(shape)
        )
    if node.op_type in (*RESHAPES, "Concat", "Expand", "Slice", "Transpose"):
        moved = operands if node.op_type == "Concat" else operands[:1]
        sources, *parts = zip(*(_linear(each, facts) for each in moved))
        if len(set(sources)) > 1:
            raise Unknown
        move, settings = numpy_kernel(node, facts), [None] * (len(operands) - len(moved))
        return _Linear(sources[0], *(move(*arrays, *settings) for arrays in parts))
    return _with_constant(node, shape, facts)


def _with_constant(node: ir.Node, shape: list[int], facts: Facts) -> _Linear:
    if node.op_type not in ("Add", "Div", "MatMul", "Mul"):
        raise Unknown
    first, second = inputs(node)
    varying, constant = (second, first) if facts.tensor(first) and node.op_type != "Div" else (first, second)
    number, (source, place, slope, offset) = facts.array(constant).astype(np.float64), _linear(varying, facts)
    is_outer_product = min(len(facts.dims(first)), len(facts.dims(second))) > 1 and facts.dims(first)[-1] == 1
    if node.op_type == "Add":
        offset = offset + number
    elif node.op_type == "Div" and number.all():
        slope, offset = slope / number, offset / number
    elif node.op_type == "Mul" or (node.op_type == "MatMul" and is_outer_product):
        slope, offset = slope * number, offset * number
    else:
        raise Unknown
    return _Linear(source, *(np.broadcast_to(each, shape) for each in (place, slope, offset)))
