"""Scales and biases that move into the weights before them."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import static
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RESHAPES, attribute
from passwright.onnx.graph.walk import use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import WIDE_FLOATS, both_ways, inputs, keeps_shape, private_to, scalar
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.rounding import require_smooth_users
from passwright.passes.errors import Unknown

_LAYERS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "LayerNormalization", "RMSNormalization")
_PASS_A_FACTOR = (*RESHAPES, "Add", "Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul", "Neg", "Transpose")
_LARGEST_WEIGHT = 64 * 2**20
_LARGEST_COPIED = 4096
_MODERATE = 1e6
"""A factor beyond this, or below its reciprocal, might take a weight out of its dtype's range."""
_FURTHEST = 6


class _Affine(NamedTuple):
    """y = x * scale + shift, for each channel. Either may be None."""

    scale: Any
    shift: Any


@rule("BatchNormalization(layer := (BatchNormalization | Conv | ConvTranspose | Gemm)(...), ...)")
def fold_batch_norm(node: ir.Node, op: Builder, layer: ir.Node) -> Replacement:
    """BatchNormalization in inference moves into the weights of a Conv, ConvTranspose or Gemm before it."""
    if not _is_inference(node) or (layer.op_type == "Gemm" and len(op.dims(node.inputs[0])) != 2):
        return None
    gamma, beta, mean, variance = (op.array(value).astype(np.float64) for value in node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return _absorbed(layer, _Affine(scale, beta - mean * scale), node, op)


def _is_inference(node: ir.Node) -> bool:
    named = [value for value in node.outputs if value.name]
    return len(named) == 1 and not attribute(node, "training_mode", 0) and attribute(node, "spatial", 1) == 1


@rule("Add", "Div", "Mul", "Sub")
def fold_channel_constant(node: ir.Node, op: Builder) -> Replacement:
    """A constant for each channel moves into the Conv, ConvTranspose, Gemm or normalisation before it."""
    for x, other in both_ways(node):
        if op.is_constant(other) and (layer := private_to(x, *_LAYERS)) and keeps_shape(node, x, op):
            rank = len(op.dims(x))
            if x is not layer.outputs[0] or (rank < 2 and layer.op_type == "BatchNormalization"):
                return None
            axis = rank - 1 if layer.op_type in ("Gemm", "LayerNormalization", "RMSNormalization") else 1
            shape = (1,) * (rank - len(op.dims(other))) + op.dims(other)
            if any(dim != 1 for at, dim in enumerate(shape) if at != axis):
                return None
            values = np.broadcast_to(op.array(other).astype(np.float64).ravel(), static([op.dims(x)[axis]]))
            with np.errstate(all="ignore"):
                scale = {"Mul": values, "Div": 1 / values}.get(node.op_type)
            return _absorbed(layer, _Affine(scale, {"Add": values, "Sub": -values}.get(node.op_type)), node, op)
    return None


def _absorbed(layer: ir.Node, change: _Affine, node: ir.Node, op: Builder) -> Any:
    dtype, kind = op.dtype(layer.inputs[1]), layer.op_type
    if not _can_absorb(layer, change, op):
        raise Unknown
    require_smooth_users(node, op)
    x, weight, bias, *rest = [*layer.inputs, None][: max(3, len(layer.inputs))]
    total = None if bias is None else _small(bias, op).astype(np.float64) * attribute(layer, "beta", 1.0)
    if change.scale is not None:
        weight = _times(weight, _along_channels(layer, change.scale, op), op)
        total = None if total is None else total * change.scale
    if change.shift is not None:
        total = change.shift if total is None else total + change.shift
    if total is not None and kind == "LayerNormalization":
        total = np.broadcast_to(total, static(op.dims(weight)))
    bias = None if total is None else op.constant(total, dtype)
    if bias is not None and not np.isfinite(op.array(bias)).all():
        raise Unknown
    made = op.copy(layer, x, weight, bias, *rest, beta=None)
    return made if len(layer.outputs) == 1 else made[0]


def _can_absorb(layer: ir.Node, change: _Affine, op: Builder) -> bool:
    dtype, kind = op.dtype(layer.inputs[1]), layer.op_type
    if not op.is_constant(layer.inputs[1]) or dtype not in (*WIDE_FLOATS, ir.DataType.FLOAT16):
        return False
    if change.scale is not None:
        limit = _MODERATE if dtype in WIDE_FLOATS else 64
        if change.scale.ndim != 1 or not (np.abs(change.scale) <= limit).all():
            return False
        if dtype not in WIDE_FLOATS:
            if (peak := np.abs(change.scale).max(initial=0)) < 1 / limit:
                return False
            if float(np.abs(_small(layer.inputs[1], op, _LARGEST_WEIGHT)).max(initial=0)) * peak > dtype.max:
                return False
    if change.shift is not None and not (np.abs(change.shift) <= _MODERATE).all():
        return False  # adding a huge number and taking it away again is a way to round
    if kind in ("LayerNormalization", "RMSNormalization"):
        normalised = op.dims(layer.inputs[0])[attribute(layer, "axis", -1) :]
        whole = all(op.dims(value) == normalised for value in layer.inputs[1:] if value is not None)
        return whole and (kind == "LayerNormalization" or change.shift is None)
    return kind != "BatchNormalization" or _is_inference(layer)


def _along_channels(layer: ir.Node, scale: np.ndarray, op: Builder) -> np.ndarray:
    """The scale, shaped to multiply the layer's weight."""
    shape = static(op.dims(layer.inputs[1]))
    if layer.op_type == "ConvTranspose":  # its weight is [inputs, outputs of one group, ...]
        groups = attribute(layer, "group", 1)
        return np.repeat(scale.reshape(groups, -1), shape[0] // groups, 0).reshape(*shape[:2], *[1] * len(shape[2:]))
    if layer.op_type == "Conv" or attribute(layer, "transB", 0):
        return scale.reshape(-1, *[1] * len(shape[1:]))
    return scale


def _small(value: ir.Value | None, op: Builder, most: int = 2**18) -> np.ndarray:
    if math.prod(static(op.dims(value))) > most:
        raise Unknown
    return op.array(value)


def _times(value: Any, factor: np.ndarray, op: Builder) -> ir.Value:
    """A constant times a factor. A large one that others read too would be stored twice, so it is refused."""
    tensor = op.facts.tensor(value)
    if tensor is None or tensor.nbytes > (_LARGEST_WEIGHT if use_count(value) == 1 else _LARGEST_COPIED):
        raise Unknown
    factor = factor.astype(np.float64 if tensor.dtype == ir.DataType.DOUBLE else np.float32)
    shape = np.broadcast_shapes(tensor.shape.numpy(), factor.shape)
    return op.constant(weights.derived(lambda array: array * factor, [tensor], tensor.dtype, shape))


@rule("Div", "Mul")
def fold_factor(node: ir.Node, op: Builder) -> Replacement:
    """A constant factor moves back through reshapes, biases and products, into a weight or another factor."""
    for x, other in both_ways(node):
        if not op.is_constant(other) or op.dtype(x) not in WIDE_FLOATS:
            continue
        if scalar(other, op, beside=x) is None and not (keeps_shape(node, x, op) and set(op.dims(other)[:-1]) <= {1}):
            return None
        factor: np.ndarray = _small(other, op).astype(np.float64).ravel()
        if not ((np.abs(factor) >= 1 / _MODERATE) & (np.abs(factor) <= _MODERATE)).all():
            return None
        factor = factor.reshape(()) if factor.size == 1 else factor
        scaled = _scaled(x, factor if node.op_type == "Mul" else 1 / factor, node, op, _FURTHEST)
        if (np.abs(np.frexp(factor)[0]) != 0.5).any():  # a power of two changes no digit
            require_smooth_users(node, op)
        return scaled
    return None


def _scaled(value: ir.Value | None, factor: Any, root: ir.Node, op: Builder, reach: int) -> Any:
    """`value * factor` with no more nodes than `value` takes. A factor is one number, or one for each column."""
    node = private_to(value, *_PASS_A_FACTOR)
    if node is None or reach == 0:
        raise Unknown
    kind, operands = node.op_type, inputs(node)
    if kind in ("Conv", "ConvTranspose", "Gemm"):
        if factor.ndim:
            raise Unknown
        channels = static([op.dims(value)[-1 if kind == "Gemm" else 1]])
        return _absorbed(node, _Affine(np.broadcast_to(factor, channels), None), root, op)
    if kind == "Neg":
        return op.Mul(operands[0], op.constant(-factor, op.dtype(value)))
    if kind in ("Add", "Div", "Mul"):
        for x, constant in both_ways(node):
            if op.is_constant(constant) and (not factor.ndim or op.dims(x)[-1:] == factor.shape):
                if kind == "Add":
                    return op.copy(node, _scaled(x, factor, root, op, reach - 1), _times(constant, factor, op))
                if _is_moderate(_small(constant, op)):
                    return op.copy(node, x, _times(constant, factor if kind == "Mul" else 1 / factor, op))
        raise Unknown
    if kind == "MatMul" and op.is_constant(operands[1]) and len(op.dims(operands[1])) > 1:
        return op.copy(node, operands[0], _times(operands[1], factor, op))
    if factor.ndim:
        raise Unknown
    return op.copy(node, _scaled(operands[0], factor, root, op, reach - 1), *operands[1:])


def _is_moderate(array: np.ndarray) -> bool:
    return bool(((np.abs(array) <= _MODERATE) & ((np.abs(array) >= 1 / _MODERATE) | (array == 0))).all())


@rule("MatMul(Mul(a, s := number), Mul(b, t := number))")
def merge_factors_of_product(node: ir.Node, op: Builder, a: ir.Value, s: float, b: ir.Value, t: float) -> Replacement:
    """MatMul(a * s, b * t) = MatMul(a * (s * t), b) for numbers s and t."""
    if op.dtype(a) not in WIDE_FLOATS or not _is_moderate(np.array([s, t])):
        return None
    require_smooth_users(node, op)
    return op.copy(node, op.Mul(a, s * t), b)
