"""Reductions."""

from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import reduced_axes
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.movement import size_vector
from passwright.onnx.rewriting.builder import Builder, Replacement


def _reduced(op_type: str, x: ir.Value, node: ir.Node, op: Builder) -> Any:
    axes = reduced_axes(node, op.facts)
    return op.build(op_type, x, axes=axes, keepdims=attribute(node, "keepdims", 1)) if axes else x


@lowering_rule("ReduceMean", "ReduceSum", rounds=True)
def mean_as_sum(node: ir.Node, op: Builder) -> Replacement:
    """A mean is a sum over the count, and a sum over fixed axes is a mean times the count."""
    x = operands(node, op, FLOAT32)[0]
    count = sizes.product([op.dims(x)[axis] for axis in reduced_axes(node, op.facts)])
    if node.op_type == "ReduceSum":
        return op.Mul(_reduced("ReduceMean", x, node, op), count) if static([count])[0] else None
    if sizes.least(count) < 1:  # onnxruntime gives 0 for the mean of nothing
        count = sizes.maximum(count, 1)
    divisor = op.Cast(op.Squeeze(size_vector(node, [count], op), axes=[0]), to=ir.DataType.FLOAT)
    return op.Div(_reduced("ReduceSum", x, node, op), divisor)


@lowering_rule("ReduceMean", "ReduceSum", rounds=True)
def sum_as_matmul(node: ir.Node, op: Builder) -> Replacement:
    """A sum or a mean over the last axis is a MatMul with a constant column."""
    x = operands(node, op, FLOAT32)[0]
    last = len(op.dims(x)) - 1
    if reduced_axes(node, op.facts) != [last] or not 0 < (length := static(op.dims(x)[last:])[0]) <= 2**16:
        return None
    total = op.MatMul(x, np.full((length, 1), 1 / length if node.op_type == "ReduceMean" else 1, np.float32))
    return total if attribute(node, "keepdims", 1) else op.Squeeze(total, axes=[last])


@lowering_rule("ReduceMax", "ReduceMin")
def mirror_reduction(node: ir.Node, op: Builder) -> Replacement:
    """ReduceMin(x) = -ReduceMax(-x), and the other way round."""
    other = "ReduceMax" if node.op_type == "ReduceMin" else "ReduceMin"
    return op.Neg(_reduced(other, op.Neg(operands(node, op)[0]), node, op))


@lowering_rule("ReduceL1", "ReduceL2", "ReduceSumSquare", rounds=True)
def norm_as_sum(node: ir.Node, op: Builder) -> Replacement:
    """ReduceL1, ReduceL2 and ReduceSumSquare are their definitions."""
    x = operands(node, op, FLOAT32)[0]
    total = _reduced("ReduceSum", op.Abs(x) if node.op_type == "ReduceL1" else op.Mul(x, x), node, op)
    return op.Sqrt(total) if node.op_type == "ReduceL2" else total


@lowering_rule("GlobalAveragePool", "GlobalMaxPool", rounds=True)
def pool_as_reduction(node: ir.Node, op: Builder) -> Replacement:
    """A global pool is a reduction over the spatial axes."""
    (x,) = operands(node, op)
    reduce = op.ReduceMean if node.op_type == "GlobalAveragePool" else op.ReduceMax
    return reduce(x, axes=list(range(2, len(op.dims(x)))))


@lowering_rule("GlobalAveragePool", "GlobalMaxPool", rounds=True)
def global_pool_as_window(node: ir.Node, op: Builder) -> Replacement:
    """A global pool over fixed axes is a pool with one window."""
    (x,) = operands(node, op)
    return op.build(node.op_type.removeprefix("Global"), x, kernel_shape=static(op.dims(x)[2:]))


@lowering_rule("ReduceMax", "ReduceMean", rounds=True)
def reduction_as_pool(node: ir.Node, op: Builder) -> Replacement:
    """A reduction over all axes after the second is a global pool. onnxruntime's gives the lowest float for -inf."""
    x = operands(node, op)[0]
    axes = reduced_axes(node, op.facts)
    if not 0 < len(axes) <= 3 or axes != list(range(2, len(op.dims(x)))):
        return None
    pooled = (op.GlobalAveragePool if node.op_type == "ReduceMean" else op.GlobalMaxPool)(x)
    return pooled if attribute(node, "keepdims", 1) else op.Squeeze(pooled, axes=axes)
