"""Normalisations, reductions, matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import reduced_axes
from passwright.onnx.analysis.facts import axes_in, static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import use_count
from passwright.onnx.lowering.conditions import lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to, size_vector
from passwright.onnx.rewriting.builder import Builder, Replacement

_FLOAT32 = (ir.DataType.FLOAT,)
"""A sum in a narrower dtype would overflow, where the op that it stands for sums in float32."""


def _normalised(x: ir.Value, axes: Sequence[int], node: ir.Node, op: Builder, *, centred: bool = True) -> Any:
    wide = op.Cast(x, to=ir.DataType.FLOAT)
    if centred:
        wide = op.Sub(wide, op.ReduceMean(wide, axes=list(axes)))
    variance = op.ReduceMean(op.Mul(wide, wide), axes=list(axes))
    return op.Cast(op.Div(wide, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5)))), to=op.dtype(x))


def _per_channel(value: ir.Value, rank: int, op: Builder) -> Any:
    return op.Reshape(value, [-1] + [1] * (rank - 2))


@lowering_rule("LayerNormalization", "RMSNormalization", rounds=True)
def layer_norm_as_means(node: ir.Node, op: Builder) -> Replacement:
    """LayerNormalization and RMSNormalization are their definitions, with the mean taken out before squaring."""
    x, scale, *_ = operands(node, op)
    rank, bias = len(op.dims(x)), optional_input(node, 2)
    if op.dtype(scale) != op.dtype(x) or any(map(use_count, node.outputs[1:])):
        return None
    axes = range(axes_in([attribute(node, "axis", -1)], rank)[0], rank)
    scaled = op.Mul(_normalised(x, axes, node, op, centred=node.op_type == "LayerNormalization"), scale)
    return scaled if bias is None else op.Add(scaled, bias)


@lowering_rule("InstanceNormalization", rounds=True)
def instance_norm_as_means(node: ir.Node, op: Builder) -> Replacement:
    """InstanceNormalization is its definition."""
    x, scale, bias = operands(node, op)
    rank = len(op.dims(x))
    if not np.isfinite(op.array(scale)).all():
        return None
    scaled = op.Mul(_normalised(x, range(2, rank), node, op), _per_channel(scale, rank, op))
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
    x, gamma, beta, mean, variance = operands(node, op, _FLOAT32)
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
    (x,) = operands(node, op, _FLOAT32)
    rank = len(op.dims(x))
    (axis,) = axes_in([attribute(node, "axis", -1 if op.opset >= 13 else 1)], rank)
    axes = [axis] if op.opset >= 13 else list(range(axis, rank))
    shifted = op.Sub(x, op.ReduceMax(x, axes=axes))
    total = op.ReduceSum(powers := op.Exp(shifted), axes=axes)
    return op.Div(powers, total) if node.op_type == "Softmax" else op.Sub(shifted, op.Log(total))


def _reduced(op_type: str, x: ir.Value, node: ir.Node, op: Builder) -> Any:
    axes = reduced_axes(node, op.facts)
    return op.build(op_type, x, axes=axes, keepdims=attribute(node, "keepdims", 1)) if axes else x


@lowering_rule("ReduceMean", "ReduceSum", rounds=True)
def mean_as_sum(node: ir.Node, op: Builder) -> Replacement:
    """A mean is a sum over the count, and a sum over fixed axes is a mean times the count."""
    x = operands(node, op, _FLOAT32)[0]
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
    x = operands(node, op, _FLOAT32)[0]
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
    x = operands(node, op, _FLOAT32)[0]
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


@lowering_rule("Gemm", rounds=True)
def gemm_as_matmul(node: ir.Node, op: Builder) -> Replacement:
    """Gemm(a, b, c) = alpha * MatMul(a, b) + beta * c."""

    def swapped(value: ir.Value) -> Any:
        rank = 2 if op.opset < 29 else len(op.dims(value))
        return op.Transpose(value, perm=[*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else value

    if op.dtype(node.inputs[0]) != ir.DataType.FLOAT and attribute(node, "alpha", 1.0) != 1:
        return None  # the product alone could overflow
    sides = zip(operands(node, op), ("transA", "transB"))
    a, b = (swapped(value) if attribute(node, flag, 0) else value for value, flag in sides)
    product, c = op.Mul(op.MatMul(a, b), attribute(node, "alpha", 1.0)), optional_input(node, 2)
    beta = attribute(node, "beta", 1.0)
    return op.Add(product, op.Mul(c, beta)) if c is not None and beta else product


@lowering_rule("MatMul")
def matmul_as_gemm(node: ir.Node, op: Builder) -> Replacement:
    """A MatMul by a matrix is a Gemm of the flattened batch."""
    a, b = operands(node, op)
    if len(op.dims(b)) != 2 or not op.dims(a):
        return None
    rows = reshape_to(a, [sizes.product(op.dims(a)[:-1]), op.dims(a)[-1]], node, op)
    return reshape_to(op.Gemm(rows, b, 0 if op.opset < 11 else None), op.dims(node.outputs[0]), node, op)


@lowering_rule("AveragePool", "Conv", "ConvTranspose", "MaxPool")
def line_as_image(node: ir.Node, op: Builder) -> Replacement:
    """A one-dimensional convolution or pool is a two-dimensional one, on an image one pixel high."""
    given = operands(node, op)
    if len(op.dims(given[0])) != 3 or len(node.outputs) > 1:
        return None
    ahead = {"dilations": 1, "kernel_shape": 1, "output_padding": 0, "output_shape": 1, "strides": 1}
    widened = {name: [first, *attribute(node, name)] for name, first in ahead.items() if name in node.attributes}
    if pads := attribute(node, "pads"):
        widened["pads"] = [0, pads[0], 0, pads[1]]
    tall = [op.Unsqueeze(value, axes=[2]) for value in given[:2]]
    return op.Squeeze(op.copy(node, *tall, *given[2:], **widened), axes=[2])


@lowering_rule("Conv", rounds=True)
def pointwise_conv_as_matmul(node: ir.Node, op: Builder) -> Replacement:
    """A Conv with a 1x1 kernel and no stride, pads or groups is a MatMul over the channels."""
    x, weight, *_ = operands(node, op)
    (outer, inner, *kernel), bias = static(op.dims(weight)), optional_input(node, 2)
    plain = math.prod([*kernel, *attribute(node, "strides", ()), attribute(node, "group", 1)]) == 1
    if not plain or any(attribute(node, "pads", ())):
        return None
    batch, _, *space = op.dims(x)
    product = op.MatMul(
        op.Reshape(weight, [outer, inner]), reshape_to(x, [batch, inner, sizes.product(space)], node, op)
    )
    total = product if bias is None else op.Add(product, op.Reshape(bias, [outer, 1]))
    return reshape_to(total, [batch, outer, *space], node, op)
