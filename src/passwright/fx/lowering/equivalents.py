"""Other ways to say an ATen op, for a backend that lacks it. `lower` chains them, in this order of preference."""

import itertools
import math
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.graph.nodes import CALLS, argument, layout, op_of, value_of
from passwright.fx.lowering.shapes import reshaped
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import lowering_rule

_MOST_COPIES = 16


def _kept_dtype(node: Node) -> torch.dtype | None:
    """The dtype that a call shares with all its tensor arguments, unless it is bool or complex."""
    values = [value_of(each) for each in (node, *node.all_input_nodes)]
    if not all(isinstance(each, torch.Tensor) and each.dtype == values[0].dtype for each in values):
        return None
    return None if values[0].dtype == torch.bool or values[0].dtype.is_complex else values[0].dtype


def _is_wide_float(node: Node) -> bool:
    """Whether a call is in float32 or float64. A half-precision op that is split up would round midway."""
    return _kept_dtype(node) in (torch.float32, torch.float64)


def _scalar(node: Node, number: float, op: Builder) -> Node:
    return op.constant(torch.tensor(number, dtype=value_of(node).dtype, device=value_of(node).device))


def _reduced(node: Node) -> tuple[list[int], int] | None:
    """The axes of a reduction and how many elements it takes into each result, if that is static."""
    shape = value_of(node.all_input_nodes[0]).shape
    axes = list(argument(node, "dim") or range(len(shape)))
    return (axes, count) if shape and isinstance(count := math.prod(shape[axis] for axis in axes), int) else None


@lowering_rule()
def out_of_place(node: Node, op: Builder) -> Any:
    """x.relu_() is x.relu(), where nothing else can see x."""
    if not (target := op_of(node)) or behaviour_of(node).writes != node.args[:1]:
        return None
    name, _, overload = target.__name__.partition(".")
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    if not name.endswith("_") or twin is None or torch.Tag.pointwise not in twin.tags or behaviour_of(node).draws:
        return None
    source: Any = node
    while behaviour_of(source).writes == source.args[:1] != ():
        source = source.args[0]
        if source.op not in CALLS or len(source.users) != 1:
            return None
    if behaviour_of(source).views or value_of(source) is None:
        return None
    result = op(twin, *node.args, **node.kwargs)
    return result if layout(value_of(result)) == layout(value_of(node)) else None


@lowering_rule("aten.neg.default")
def neg_as_mul(node: Node, op: Builder) -> Any:
    """-x = x * -1"""
    return op.mul.Tensor(node.args[0], -1) if _kept_dtype(node) else None


@lowering_rule("aten.sub.Tensor", "aten.sub.Scalar", "aten.rsub.Scalar")
def sub_as_add(node: Node, op: Builder) -> Any:
    """a - b = a + -b"""
    if not _kept_dtype(node) or argument(node, "alpha") != 1:
        return None
    a, b = node.args[1::-1] if op_of(node) is torch.ops.aten.rsub.Scalar else node.args[:2]
    if isinstance(b, int | float):
        return op.add.Tensor(a, -float(b) if value_of(node).is_floating_point() else -b)
    return op.add.Tensor(a, op.neg(b)) if isinstance(a, Node) else op.add.Tensor(op.neg(b), a)


@lowering_rule("aten.reciprocal.default")
def reciprocal_as_div(node: Node, op: Builder) -> Any:
    """reciprocal(x) = 1 / x"""
    return op.div.Tensor(_scalar(node, 1, op), node.args[0]) if _kept_dtype(node) else None


@lowering_rule("aten.rsqrt.default")
def rsqrt_as_sqrt(node: Node, op: Builder) -> Any:
    """rsqrt(x) = reciprocal(sqrt(x))"""
    return op.reciprocal(op.sqrt(node.args[0])) if _is_wide_float(node) else None


@lowering_rule("aten.reciprocal.default", "aten.rsqrt.default", "aten.sqrt.default")
def root_as_pow(node: Node, op: Builder) -> Any:
    """reciprocal, rsqrt and sqrt are the powers -1, -0.5 and 0.5."""
    exponent = {"aten.reciprocal.default": -1.0, "aten.rsqrt.default": -0.5}.get(str(op_of(node)), 0.5)
    return op.pow.Tensor_Scalar(node.args[0], exponent) if _is_wide_float(node) else None


@lowering_rule("aten.pow.Tensor_Scalar")
def pow_as_mul(node: Node, op: Builder) -> Any:
    """x ** 2 = x * x, and x ** 3 = x * x * x"""
    x, exponent = node.args
    if exponent == 2 and _kept_dtype(node):
        return op.mul.Tensor(x, x)
    return op.mul.Tensor(op.mul.Tensor(x, x), x) if exponent == 3 and _is_wide_float(node) else None


@lowering_rule("aten.div.Tensor", "aten.div.Scalar")
def div_as_mul(node: Node, op: Builder) -> Any:
    """x / c = x * (1 / c), for a number whose reciprocal is as precise as itself."""
    x, divisor = node.args
    ordinary = isinstance(divisor, int | float) and 1e-30 < abs(divisor) < 1e30
    return op.mul.Tensor(x, 1 / divisor) if ordinary and _is_wide_float(node) else None  # type: ignore[operator]


@lowering_rule("aten.relu.default")
def relu_as_clamp(node: Node, op: Builder) -> Any:
    """relu(x) = clamp(x, min=0)"""
    return op.clamp.default(node.args[0], 0) if _kept_dtype(node) else None


@lowering_rule("aten.clamp.default", "aten.clamp_min.default", "aten.clamp_max.default")
def clamp_as_extrema(node: Node, op: Builder) -> Any:
    """clamp(x, low, high) = minimum(maximum(x, low), high)"""
    if _kept_dtype(node) is None or len(node.all_input_nodes) > 1:
        return None
    result = node.args[0]
    for bound, extremum in ((argument(node, "min"), op.maximum), (argument(node, "max"), op.minimum)):
        result = result if bound is None else extremum(result, _scalar(node, bound, op))
    return result


@lowering_rule("aten.sigmoid.default")
def sigmoid_as_exp(node: Node, op: Builder) -> Any:
    """sigmoid(x) = 1 / (1 + exp(-x))"""
    return op.reciprocal(op.add.Tensor(op.exp(op.neg(node.args[0])), 1)) if _is_wide_float(node) else None


@lowering_rule("aten.mean.dim", "aten.mean.default")
def mean_as_sum(node: Node, op: Builder) -> Any:
    """mean(x) = sum(x) / n"""
    if not _is_wide_float(node) or (reduced := _reduced(node)) is None:
        return None
    return op.div.Tensor(op.sum.dim_IntList(node.args[0], reduced[0], bool(argument(node, "keepdim"))), reduced[1])


@lowering_rule("aten.mean.dim")
def mean_as_image_mean(node: Node, op: Builder) -> Any:
    """A mean over the last axes is one over the height and the width of an image, as global pooling takes it."""
    if not _is_wide_float(node) or (reduced := _reduced(node)) is None:
        return None
    shape, count = value_of(node.all_input_nodes[0]).shape, len(reduced[0])
    if sorted(axis % len(shape) for axis in reduced[0]) != list(range(len(shape) - count, len(shape))):
        return None
    mean = op.mean.dim(op.reshape(node.args[0], [-1, 1, 1, reduced[1]]), [-2, -1], True)
    return reshaped(mean, value_of(node).shape, op)


@lowering_rule("aten.layer_norm.default", "aten.native_layer_norm.default")
def layer_norm_as_mean(node: Node, op: Builder) -> Any:
    """layer_norm(x) = (x - mean(x)) * rsqrt(mean((x - mean(x)) ** 2) + eps) * weight + bias"""
    x: Any = node.args[0]
    if value_of(x) is None or value_of(x).dtype not in (torch.float32, torch.float64):
        return None
    axes = list(range(-len(argument(node, "normalized_shape")), 0))
    mean = op.mean.dim(x, axes, True)
    centred = op.sub.Tensor(x, mean)
    scale = op.rsqrt(op.add.Tensor(op.mean.dim(op.mul.Tensor(centred, centred), axes, True), argument(node, "eps")))
    result = op.mul.Tensor(centred, scale)
    for operand, combine in ((argument(node, "weight"), op.mul.Tensor), (argument(node, "bias"), op.add.Tensor)):
        result = result if operand is None else combine(result, operand)
    return result if op_of(node) is torch.ops.aten.layer_norm.default else (result, mean, scale)


@lowering_rule("aten.linear.default")
def linear_as_matmul(node: Node, op: Builder) -> Any:
    """linear(x, w, b) = x @ w.T + b"""
    if not _is_wide_float(node):
        return None
    product, bias = op.matmul(node.args[0], op.t(argument(node, "weight"))), argument(node, "bias")
    return product if bias is None else op.add.Tensor(product, bias)


@lowering_rule("aten.view.default", "aten._unsafe_view.default")
def view_as_reshape(node: Node, op: Builder) -> Any:
    """Where a view is possible, reshape makes it."""
    return op.reshape(*node.args)


@lowering_rule("aten.unsqueeze.default", "aten.squeeze.dim", "aten.squeeze.dims", "aten.flatten.using_ints")
def squeeze_as_reshape(node: Node, op: Builder) -> Any:
    """Adding, dropping or merging axes is a reshape."""
    return reshaped(node.args[0], value.shape, op) if isinstance(value := value_of(node), torch.Tensor) else None


@lowering_rule("aten.select.int")
def select_as_slice(node: Node, op: Builder) -> Any:
    """x[i] is x[i : i + 1] without that axis."""
    x, axis, index = node.args
    if not isinstance(index, int) or value_of(node) is None:
        return None
    return reshaped(op.slice.Tensor(x, axis, index, index + 1 or None), value_of(node).shape, op)


@lowering_rule("aten.split.Tensor", "aten.split_with_sizes.default", "aten.chunk.default")
def split_as_slices(node: Node, op: Builder) -> Any:
    """Each part of a split is a slice."""
    axis = argument(node, "dim")
    lengths = [part.shape[axis] for part in value_of(node) or ()]
    if not lengths or not all(isinstance(each, int) for each in lengths):
        return None
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [op.slice.Tensor(node.args[0], axis, start, end) for start, end in bounds]


@lowering_rule("aten.add.Scalar", "aten.mul.Scalar", "aten.div.Scalar", "aten.sub.Scalar")
def scalar_as_tensor(node: Node, op: Builder) -> Any:
    """Arithmetic with a number is the same with a tensor that holds it."""
    if not _is_wide_float(node) or len(node.args) != 2 or node.kwargs or not isinstance(node.args[1], int | float):
        return None
    return op(op_of(node).overloadpacket.Tensor, node.args[0], _scalar(node, node.args[1], op))


@lowering_rule("aten.contiguous.default", "aten.clone.default")
def copy_before_reshape(node: Node, op: Builder) -> Any:
    """A reshape makes its own copy if it needs one."""
    users = {op_of(user) for user in node.users}
    return node.args[0] if users == {torch.ops.aten.reshape.default} else None


def _repeats(node: Node) -> list[Any] | None:
    """For each axis of an expand's result, how often it repeats the input."""
    sizes, value = argument(node, "size"), value_of(node.all_input_nodes[0])
    if value is None:
        return None
    old = [1] * (len(sizes) - value.dim()) + list(value.shape)
    return [size if isinstance(had, int) and had == 1 and size != -1 else 1 for had, size in zip(old, sizes)]


@lowering_rule("aten.expand.default")
def expand_as_repeat(node: Node, op: Builder) -> Any:
    """Broadcasting an axis of size 1 repeats it."""
    counts = _repeats(node)
    return None if counts is None else op.repeat(node.args[0], counts)


@lowering_rule("aten.expand.default")
def expand_as_cat(node: Node, op: Builder) -> Any:
    """A few repeats along an axis are as many copies, concatenated."""
    result: Any = node.args[0]
    counts = _repeats(node)
    if counts is None or len(counts) != value_of(result).dim():
        return None
    if not all(isinstance(count, int) and 1 <= count <= _MOST_COPIES for count in counts):
        return None
    for axis, count in enumerate(counts):
        result = op.cat([result] * count, axis) if count > 1 else result
    return result
