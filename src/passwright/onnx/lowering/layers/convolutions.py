"""Convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import INT64_MAX, attribute, optional_input
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.passes.errors import Unknown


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
    matrix = op.Reshape(weight, [outer, inner])
    product = op.MatMul(matrix, reshape_to(x, [batch, inner, sizes.product(space)], node, op))
    total = product if bias is None else op.Add(product, op.Reshape(bias, [outer, 1]))
    return reshape_to(total, [batch, outer, *space], node, op)


class _Geometry(NamedTuple):
    """A convolution's settings, each for every spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    @property
    def reach(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)]


def _geometry(node: ir.Node, op: Builder) -> _Geometry:
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") or "output_shape" in node.attributes:
        raise Unknown("its padding is automatic")
    kernel = static(op.dims(node.inputs[1])[2:])
    ones, pads = [1] * len(kernel), attribute(node, "pads", [0] * 2 * len(kernel))
    strides, dilations = attribute(node, "strides", ones), attribute(node, "dilations", ones)
    return _Geometry(kernel, strides, dilations, pads[: len(kernel)], pads[len(kernel) :])


@lowering_rule("ConvTranspose", rounds=True, spreads_nans=True)
def conv_transpose_as_conv(node: ir.Node, op: Builder) -> Replacement:
    """A ConvTranspose is a Conv with the mirrored kernel, on the input with zeros between its elements."""
    x, weight, *bias = operands(node, op)
    geometry, groups = _geometry(node, op), attribute(node, "group", 1)
    if not np.isfinite(op.array(weight)).all():
        return None  # it would make NaNs of the zeros
    extras = attribute(node, "output_padding", [0] * len(geometry.kernel))
    for axis, stride in enumerate(geometry.strides, 2):
        x = _with_zeros_after_each(x, axis, stride - 1, node, op)
    before = [reach - 1 - pad for reach, pad in zip(geometry.reach, geometry.before)]
    ends = zip(geometry.reach, geometry.strides, geometry.after, extras)
    after = [reach - stride - pad + extra for reach, stride, pad, extra in ends]
    for axis, (first, last) in enumerate(zip(before, after), 2):
        if first < 0 or last < 0:
            (length,) = static([op.dims(x)[axis]])
            x = op.Slice(x, starts=[max(-first, 0)], ends=[length + min(last, 0)], axes=[axis])
    inner, outer, *kernel = static(op.dims(weight))
    by_group = op.array(weight).reshape(groups, inner // groups, outer, -1)
    mirrored = by_group[..., ::-1].swapaxes(1, 2).reshape(groups * outer, inner // groups, *kernel)
    pads = [max(pad, 0) for pad in (*before, *after)]
    return op.Conv(x, mirrored, *bias, pads=pads, dilations=list(geometry.dilations), group=groups)


def _with_zeros_after_each(x: ir.Value, axis: int, zeros: int, node: ir.Node, op: Builder) -> Any:
    if not zeros:
        return x
    dims = list(op.dims(x))
    rows = reshape_to(x, [sizes.product(dims[: axis + 1]), 1, sizes.product(dims[axis + 1 :])], node, op)
    dims[axis] *= zeros + 1
    return reshape_to(op.Pad(rows, pads=[0, 0, 0, 0, zeros, 0]), dims, node, op)


@lowering_rule("Conv")
def conv_stride_as_slice(node: ir.Node, op: Builder) -> Replacement:
    """A Conv with both strides and dilations is one without strides, and a Slice."""
    geometry = _geometry(node, op)
    if max(geometry.strides) == 1 or max(geometry.dilations) == 1 or op.opset < 10:
        return None
    rank = len(geometry.kernel)
    dense = op.copy(node, *operands(node, op), strides=[1] * rank)
    return op.Slice(dense, [0] * rank, [INT64_MAX] * rank, list(range(2, 2 + rank)), list(geometry.strides))


@lowering_rule("Conv", rounds=True)
def volume_conv_as_planes(node: ir.Node, op: Builder) -> Replacement:
    """A three-dimensional Conv is a sum of two-dimensional ones, one for each plane of its kernel."""
    x, weight, *bias = operands(node, op, FLOAT32)
    kernel, strides, dilations, before, after = _geometry(node, op)
    if len(kernel) != 3 or op.opset < 10:
        return None
    batch, channels, _, height, width = op.dims(x)
    _, outer, depth, *plane = static(op.dims(node.outputs[0]))
    frames = op.Pad(op.Transpose(x, perm=[0, 2, 1, 3, 4]), pads=[0, before[0], 0, 0, 0, 0, after[0], 0, 0, 0])
    flat = {"strides": strides[1:], "dilations": dilations[1:], "pads": [*before[1:], *after[1:]]}
    parts = []
    for at in range(kernel[0]):
        first = at * dilations[0]
        seen = op.Slice(frames, [first], [first + (depth - 1) * strides[0] + 1], [1], [strides[0]])
        images = reshape_to(seen, [batch * depth, channels, height, width], node, op)
        added = () if at else bias
        parts.append(op.Conv(images, op.array(weight)[:, :, at], *added, group=attribute(node, "group"), **flat))
    total = reshape_to(functools.reduce(op.Add, parts), [batch, depth, outer, *plane], node, op)
    return op.Transpose(total, perm=[0, 2, 1, 3, 4])
