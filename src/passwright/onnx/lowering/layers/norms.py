"""Normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import axis_of
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import use_count
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement


def normalised(x: ir.Value, axes: Sequence[int], epsilon: float, op: Builder, *, centred: bool = True) -> Any:
    """`x` over its root mean square along the axes, less its mean first if it is to be `centred`."""
    wide = op.Cast(x, to=ir.DataType.FLOAT)
    if centred:
        wide = op.Sub(wide, op.ReduceMean(wide, axes=list(axes)))
    variance = op.ReduceMean(op.Mul(wide, wide), axes=list(axes))
    return op.Cast(op.Div(wide, op.Sqrt(op.Add(variance, epsilon))), to=op.dtype(x))


def _per_channel(value: ir.Value, rank: int, op: Builder) -> Any:
    return op.Reshape(value, [-1] + [1] * (rank - 2))


@lowering_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", rounds=True)
def layer_norm_as_means(node: ir.Node, op: Builder) -> Replacement:
    """LayerNormalization and RMSNormalization are their definitions, with the mean taken out before squaring."""
    x, scale, *_ = operands(node, op)
    rank, bias = len(op.dims(x)), optional_input(node, 2)
    if op.dtype(scale) != op.dtype(x) or any(map(use_count, node.outputs[1:])):
        return None
    axes, epsilon = range(axis_of(node, op.facts, -1), rank), attribute(node, "epsilon", 1e-5)
    scaled = op.Mul(normalised(x, axes, epsilon, op, centred=node.op_type == "LayerNormalization"), scale)
    return scaled if bias is None else op.Add(scaled, bias)


@lowering_rule("InstanceNormalization", rounds=True)
def instance_norm_as_means(node: ir.Node, op: Builder) -> Replacement:
    """InstanceNormalization is its definition."""
    x, scale, bias = operands(node, op)
    rank = len(op.dims(x))
    if not np.isfinite(op.array(scale)).all():
        return None
    scaled = op.Mul(normalised(x, range(2, rank), attribute(node, "epsilon", 1e-5), op), _per_channel(scale, rank, op))
    return op.Add(scaled, _per_channel(bias, rank, op))


@lowering_rule("GroupNormalization", rounds=True)
def group_norm_as_instance_norm(node: ir.Node, op: Builder) -> Replacement:
    """GroupNormalization is InstanceNormalization with each group as one channel, from opset 21."""
    x, scale, bias = operands(node, op)
    dims, groups = op.dims(x), attribute(node, "num_groups")
    if op.opset < 21:
        return None
    grouped = reshape_to(x, [dims[0], groups, sizes.floordiv(sizes.product(dims[1:]), groups)], node, op)
    normal = op.InstanceNormalization(grouped, [1] * groups, [0] * groups, epsilon=attribute(node, "epsilon"))
    scaled = op.Mul(reshape_to(normal, dims, node, op), _per_channel(scale, len(dims), op))
    return op.Add(scaled, _per_channel(bias, len(dims), op))


@lowering_rule("BatchNormalization", rounds=True)
def batch_norm_as_affine(node: ir.Node, op: Builder) -> Replacement:
    """BatchNormalization in inference = x * scale + shift."""
    x, gamma, beta, mean, variance = operands(node, op, FLOAT32)
    if len(node.outputs) > 1 or attribute(node, "training_mode", 0) or attribute(node, "spatial", 1) != 1:
        return None
    if any(op.dtype(value) != op.dtype(x) for value in node.inputs):
        return None
    rank = len(op.dims(x))
    scale = op.Div(gamma, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5))))
    return op.Add(op.Mul(x, _per_channel(scale, rank, op)), _per_channel(op.Sub(beta, op.Mul(mean, scale)), rank, op))


@lowering_rule("LogSoftmax", "Softmax", rounds=True)
def softmax_as_exp(node: ir.Node, op: Builder) -> Replacement:
    """Softmax(x) = e / sum(e) with e = Exp(x - max(x)), over every axis from `axis` on before opset 13."""
    (x,) = operands(node, op, FLOAT32)
    axis = axis_of(node, op.facts, -1 if op.opset >= 13 else 1)
    axes = [axis] if op.opset >= 13 else list(range(axis, len(op.dims(x))))
    shifted = op.Sub(x, op.ReduceMax(x, axes=axes))
    total = op.ReduceSum(powers := op.Exp(shifted), axes=axes)
    return op.Div(powers, total) if node.op_type == "Softmax" else op.Sub(shifted, op.Log(total))


@lowering_rule("LRN", rounds=True, spreads_nans=True)
def local_response_norm_as_pool(node: ir.Node, op: Builder) -> Replacement:
    """LRN divides by a power of an average of squares, which is a pool across the channels."""
    (x,), size = operands(node, op, FLOAT32), attribute(node, "size")
    dims = op.dims(x)
    squares = reshape_to(op.Mul(x, x), [dims[0], 1, dims[1], sizes.product(dims[2:])], node, op)
    padded = op.Pad(squares, pads=[0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0])
    mean = reshape_to(op.AveragePool(padded, kernel_shape=[size, 1]), dims, node, op)
    base = op.Add(op.Mul(mean, attribute(node, "alpha", 1e-4)), attribute(node, "bias", 1.0))
    return op.Div(x, op.Pow(base, op.constant(attribute(node, "beta", 0.75))))
