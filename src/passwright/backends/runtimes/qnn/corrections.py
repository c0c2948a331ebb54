"""Rewrites that make up for what Qualcomm's kernels do against the ONNX standard."""

import numpy as np
import onnx_ir as ir

from passwright.onnx import Builder, rule
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.indexing import from_the_front
from passwright.onnx.lowering.layers.convolutions import conv_transpose_as_conv
from passwright.onnx.rewriting.builder import Replacement
from passwright.onnx.rewriting.conditions import inputs


@rule("TopK")
def top_k_from_the_end(node: ir.Node, op: Builder) -> Replacement:
    """Of equal scores it puts the last first, so it is given them in reverse."""
    x, *count = node.inputs
    axis = attribute(node, "axis", -1)
    (length,) = static([op.dims(x)[axis]])
    backwards = np.arange(length)[::-1]
    values, places = op.copy(node, op.Gather(x, backwards, axis=axis), *count)
    return [values, op.Gather(backwards, places)]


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
