"""Shapes, broadcasts and pads."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import pad_amounts, permutation
from passwright.onnx.analysis.element_order import ElementOrder
from passwright.onnx.analysis.facts import static
from passwright.onnx.analysis.shape_values import OPS
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import INT64_MAX, RESHAPES, attribute, optional_input
from passwright.onnx.lowering.conditions import NUMBERS, lowering_rule, operands
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.onnx.rewriting.size_builder import SizeBuilder, reshape_target
from passwright.onnx.rules.layout import reshaped
from passwright.passes.errors import Unknown

_MOST_COPIES = 64
_MOST_ONES = 4096


@lowering_rule(*OPS)
def size_from_inputs(node: ir.Node, op: Builder) -> Replacement:
    """Shape arithmetic is computed from the shapes of the graph's inputs, once and up front."""
    dtype, dims, elements = op.facts[node.outputs[0]]
    if elements is None or dims is None or dtype != ir.DataType.INT64:
        return None
    if node.op_type == "Shape" and inputs(node)[0].is_graph_input():
        return None
    return SizeBuilder(node, op, from_inputs=True).tensor(elements, dims)


def size_vector(node: ir.Node, wanted: Sequence[Dim], op: Builder) -> ir.Value:
    """Sizes for a lowering to read: from the inputs if they can be."""
    try:
        return SizeBuilder(node, op, from_inputs=True).vector(wanted)
    except Unknown:
        return SizeBuilder(node, op).vector(wanted)


def reshape_to(x: ir.Value, wanted: Sequence[Dim], node: ir.Node, op: Builder) -> Any:
    if (target := reshape_target(op.dims(x), wanted)) is not None:
        return op.Reshape(x, op.constant(target, ir.DataType.INT64))
    return op.Reshape(x, size_vector(node, wanted, op), allowzero=1 if op.opset >= 14 else None)


@lowering_rule("Flatten", "Identity", "Squeeze", "Transpose", "Unsqueeze")
def move_as_reshape(node: ir.Node, op: Builder) -> Replacement:
    """Flatten, Identity, Squeeze, Unsqueeze, and a Transpose that moves only axes of 1, are a Reshape."""
    x = inputs(node)[0]
    if node.op_type == "Transpose":
        order = ElementOrder(op.dims(x))
        order.transpose(permutation(node, op.facts))
        if not order.keeps_order():
            return None
    return reshape_to(x, op.dims(node.outputs[0]), node, op)


@lowering_rule(*RESHAPES)
def reshape_as_squeeze_or_flatten(node: ir.Node, op: Builder) -> Replacement:
    """A reshape that makes a matrix is a Flatten, and one that adds or drops axes of 1 an Unsqueeze or a Squeeze."""
    x = inputs(node)[0]
    source, wanted = op.dims(x), op.dims(node.outputs[0])
    if node.op_type != "Flatten":
        for axis in range(len(source) + 1):
            if wanted == (sizes.product(source[:axis]), sizes.product(source[axis:])):
                return op.Flatten(x, axis=axis)
    made = reshaped(x, source, wanted, op)
    return None if made_by(made, node.op_type) else made


def _repeats(node: ir.Node, op: Builder) -> tuple[ir.Value, list[Dim]]:
    """An Expand's input at full rank, and how many times it is repeated along each axis."""
    x, wanted = inputs(node)[0], op.dims(node.outputs[0])
    source = (1,) * (len(wanted) - len(op.dims(x))) + op.dims(x)
    if any(have not in (1, want) for have, want in zip(source, wanted)):
        raise Unknown
    if added := len(wanted) - len(op.dims(x)):
        x = op.Unsqueeze(x, axes=list(range(added)))
    return x, [1 if have == want else want for have, want in zip(source, wanted)]


@lowering_rule("Expand")
def expand_as_tile(node: ir.Node, op: Builder) -> Replacement:
    """An Expand is a Tile of the axes that grow."""
    x, repeats = _repeats(node, op)
    return op.Tile(x, size_vector(node, repeats, op))


@lowering_rule("Expand")
def expand_as_mul(node: ir.Node, op: Builder) -> Replacement:
    """Expand(x, shape) = x * ones, with ones along the axes that grow."""
    x, shape = inputs(node)
    if op.dtype(x) == ir.DataType.BOOL:
        number = op.Cast(x, to=ir.DataType.INT32)
        return op.Cast(op.Mul(number, _ones(node, shape, ir.DataType.INT32, op)), to=ir.DataType.BOOL)
    return op.Mul(operands(node, op, NUMBERS)[0], _ones(node, shape, op.dtype(x), op))


def _ones(node: ir.Node, shape: ir.Value, dtype: ir.DataType, op: Builder) -> Any:
    with contextlib.suppress(Unknown):  # the target as it is will do
        shape = size_vector(node, _repeats(node, op)[1], op)
    return op.ConstantOfShape(shape, value=np.ones(1, dtype.numpy()))


@lowering_rule("Tile")
def tile_as_concat(node: ir.Node, op: Builder) -> Replacement:
    """A Tile by fixed numbers is a Concat of copies along each axis."""
    x, repeats = inputs(node)[0], op.facts.ints(node.inputs[1])
    if not all(0 < times <= _MOST_COPIES for times in repeats):
        return None
    for axis, times in enumerate(repeats):
        x = op.Concat(*[x] * times, axis=axis)
    return x


@lowering_rule("Tile")
def tile_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """A Tile of fixed axes by fixed numbers is a Gather along each."""
    x = inputs(node)[0]
    for axis, (dim, times) in enumerate(zip(op.dims(x), op.facts.ints(node.inputs[1]))):
        if times != 1:
            if not 0 < static([dim])[0] * times <= _MOST_ONES:
                return None
            x = op.Gather(x, np.tile(np.arange(static([dim])[0]), times), axis=axis)
    return x


def _fill(node: ir.Node, op: Builder, size: int) -> tuple[np.ndarray, int]:
    (rank,) = static(op.dims(node.inputs[0]))
    held = attribute(node, "value")
    return np.full([size] * rank, np.float32(0) if held is None else held.numpy().flat[0]), rank


@lowering_rule("ConstantOfShape")
def fill_as_expand(node: ir.Node, op: Builder) -> Replacement:
    """ConstantOfShape(shape) = Expand(value, shape)."""
    return op.Expand(_fill(node, op, 1)[0], node.inputs[0])


@lowering_rule("ConstantOfShape")
def fill_as_tile(node: ir.Node, op: Builder) -> Replacement:
    """ConstantOfShape(shape) = Tile(value, shape)."""
    return op.Tile(_fill(node, op, 1)[0], node.inputs[0])


@lowering_rule("ConstantOfShape")
def fill_as_pad(node: ir.Node, op: Builder) -> Replacement:
    """ConstantOfShape(shape) is an empty tensor, padded by the shape, from opset 11."""
    (empty, rank), value = _fill(node, op, 0), _fill(node, op, 1)[0]
    if op.opset < 11 or not rank or op.dtype(node.outputs[0]) not in NUMBERS:
        return None
    return op.Pad(empty, op.Concat(np.zeros(rank, np.int64), node.inputs[0], axis=0), value.reshape(()))


@lowering_rule("Pad")
def pad_as_concat(node: ir.Node, op: Builder) -> Replacement:
    """A Pad by a constant is a Concat with filled blocks, and a Pad by a negative amount is a Slice."""
    if attribute(node, "mode", "constant") != "constant":
        return None
    x, given = inputs(node)[0], optional_input(node, 2)
    fill = np.full(1, attribute(node, "value", 0) if given is None else op.array(given).flat[0], op.dtype(x).numpy())
    dims = list(op.dims(x))
    for axis, (before, after) in enumerate(pad_amounts(node, op.facts, symbolic=True)):
        if sizes.least(before) < 0 or sizes.least(after) < 0:
            start, end = (max(0, -amount) for amount in static([before, after]))
            if not sizes.at_most(start + end, dims[axis]) and max(before, after) > 0:
                return None
            x = op.Slice(x, starts=[start], ends=[-end or INT64_MAX], axes=[axis])
            dims[axis], before, after = dims[axis] - start - end, before + start, after + end
        shapes = [[*dims[:axis], amount, *dims[axis + 1 :]] for amount in (before, after)]
        first, last = (
            [op.ConstantOfShape(size_vector(node, s, op), value=fill)] if s[axis] != 0 else [] for s in shapes
        )
        x = op.Concat(*first, x, *last, axis=axis)
        dims[axis] += before + after
    return x


@lowering_rule("Pad")
def mirror_pad_as_slices(node: ir.Node, op: Builder) -> Replacement:
    """A Pad by reflection, or by repeating the edge, is a Concat with Slices of the input."""
    x, mode = inputs(node)[0], attribute(node, "mode")
    if mode not in ("edge", "reflect") or op.opset < 10:
        return None
    for axis, (before, after) in enumerate(pad_amounts(node, op.facts)):
        if not (0 <= before <= _MOST_COPIES and 0 <= after <= _MOST_COPIES):
            return None
        if mode == "edge":
            first, last = [op.Slice(x, [0], [1], [axis])] * before, [op.Slice(x, [-1], [INT64_MAX], [axis])] * after
        elif isinstance(dim := op.dims(x)[axis], int) and max(before, after) >= dim:
            return None
        else:
            first = [op.Slice(x, [before], [0], [axis], [-1])] if before else []
            last = [op.Slice(x, [-2], [-2 - after], [axis], [-1])] if after else []
        x = op.Concat(*first, x, *last, axis=axis)
    return x


@lowering_rule("Pad")
def pad_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """A Pad of fixed axes by the input's own elements is a Gather along each."""
    x, mode = inputs(node)[0], attribute(node, "mode", "constant")
    if mode == "constant":
        return None
    for axis, amounts in enumerate(pad_amounts(node, op.facts)):
        if any(amounts):
            (length,) = static([op.dims(x)[axis]])
            if min(amounts) < 0 or not length or (mode != "edge" and max(amounts) >= length):
                return None
            x = op.Gather(x, np.pad(np.arange(length), amounts, mode), axis=axis)
    return x


@lowering_rule("DepthToSpace", "SpaceToDepth")
def shuffle_as_transpose(node: ir.Node, op: Builder) -> Replacement:
    """DepthToSpace and SpaceToDepth are a Transpose between two Reshapes."""
    x, block = inputs(node)[0], attribute(node, "blocksize")
    (batch, depth, height, width), wanted = op.dims(x), op.dims(node.outputs[0])
    by_column = attribute(node, "mode", "DCR") == "DCR"
    grouped: list[Dim]
    if node.op_type == "SpaceToDepth":
        grouped = [batch, depth, wanted[2], block, wanted[3], block]
        perm = [0, 3, 5, 1, 2, 4] if by_column else [0, 1, 3, 5, 2, 4]
    elif by_column:
        grouped, perm = [batch, block, block, wanted[1], height, width], [0, 3, 4, 1, 5, 2]
    else:
        grouped, perm = [batch, wanted[1], block, block, height, width], [0, 1, 4, 2, 5, 3]
    moved = op.Transpose(reshape_to(x, grouped, node, op), perm=perm)
    return reshape_to(moved, wanted, node, op)
