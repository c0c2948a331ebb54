"""Rewrites that make up for what Qualcomm's kernels do against the ONNX standard."""

import math

import numpy as np
import onnx_ir as ir

from passwright.onnx import Builder, rule
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.indexing import from_the_front
from passwright.onnx.lowering.layers.convolutions import conv_transpose_as_conv
from passwright.onnx.lowering.layers.norms import softmax_as_exp
from passwright.onnx.rewriting.builder import Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by

_LEAST_EXPONENT = -80.0
"""Below -88, its exponential in floats wraps round to huge numbers. Here the result is already 0 in float16."""
_LARGEST_TANGENT = 2.0**14
"""From twice this on, its Atan gives huge numbers. Here the angle is a right one, to the last digit of float16."""


@rule("TopK")
def top_k_from_the_end(node: ir.Node, op: Builder) -> Replacement:
    """Of equal scores it puts the last first, so it is given them in reverse."""
    x, *count = node.inputs
    axis = attribute(node, "axis", -1)
    (length,) = static([op.dims(x)[axis]])
    backwards = np.arange(length)[::-1]
    values, places = op.copy(node, op.Gather(x, backwards, axis=axis), *count)
    return [values, op.Gather(backwards, places)]


@rule("LogSoftmax")
def log_softmax_as_exp(node: ir.Node, op: Builder) -> Replacement:
    """Its kernel is wrong for a row that spans more than 88, and an Exp can be given a floor."""
    return softmax_as_exp.apply(node, op)


@rule("Exp", "Mish", "Softplus")
def exponent_above_a_floor(node: ir.Node, op: Builder) -> Replacement:
    """Its kernel gives huge numbers for a very negative input."""
    (x,) = inputs(node)
    return op.copy(node, op.Max(x, _LEAST_EXPONENT))


@rule("Pow")
def power_above_a_floor(node: ir.Node, op: Builder) -> Replacement:
    """A power of a fixed base is an exponential too."""
    base, exponent = inputs(node)
    if op.is_constant(exponent) or op.dtype(exponent) != ir.DataType.FLOAT:
        return None
    number = op.array(base)
    is_exponential = number.size == 1 and number.item() > 0 and number.item() != 1
    if not is_exponential:
        return None
    end = _LEAST_EXPONENT / math.log(number.item())
    return op.copy(node, base, op.Max(exponent, end) if end < 0 else op.Min(exponent, end))


@rule("Atan")
def tangent_within_bounds(node: ir.Node, op: Builder) -> Replacement:
    """Its kernel is wrong for a large input, which an exported atan2 makes of any point near the axis."""
    (x,) = inputs(node)
    return op.Atan(op.Clip(x, min=-_LARGEST_TANGENT, max=_LARGEST_TANGENT))


@rule("Cast")
def round_trip_as_floor(node: ir.Node, op: Builder) -> Replacement:
    """It drops a Cast of floats to integers and back, and so keeps the fraction."""
    (whole,), there = inputs(node), made_by(node.inputs[0], "Cast")
    if there is None or op.dtype(whole) not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    (x,) = inputs(there)
    if not op.dtype(x) == op.dtype(node.outputs[0]) == ir.DataType.FLOAT:
        return None
    return op.Mul(op.Sign(x), op.Floor(op.Abs(x)))


@rule("Gather")
def gather_from_the_front(node: ir.Node, op: Builder) -> Replacement:
    """Its quantised kernel does not count a negative index from the end."""
    table, indices = inputs(node)
    if op.dtype(table) != ir.DataType.FLOAT:
        return None
    (length,) = static([op.dims(table)[attribute(node, "axis", 0)]])
    if not op.is_constant(indices):
        return op.copy(node, table, from_the_front(indices, length, op))
    return op.copy(node, table, op.array(indices) % length) if op.array(indices).min(initial=0) < 0 else None


@rule("ConvTranspose")
def unstrided_conv_transpose_as_conv(node: ir.Node, op: Builder) -> Replacement:
    """Its quantised kernel errs several times as much as that of Conv, and has one scale for all groups."""
    return conv_transpose_as_conv.apply(node, op) if set(attribute(node, "strides", [1])) == {1} else None


@rule("Clip")
def clip_beside_zero_as_max(node: ir.Node, op: Builder) -> Replacement:
    """It leaves a quantised Clip to the grid of the node before, and a grid always holds 0."""
    x, low, high = (optional_input(node, at) for at in range(3))
    if op.dtype(x) != ir.DataType.FLOAT or not ((low and op.array(low) > 0) or (high and op.array(high) < 0)):
        return None
    raised = op.Max(x, low) if low else x
    return op.Min(raised, high) if high else raised
