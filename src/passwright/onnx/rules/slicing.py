"""Slices, splits and pads."""

import math

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import axis_of, kept_by_slice, pad_amounts, slices
from passwright.onnx.analysis.facts import axes_in, static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard, use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.size_builder import SizeBuilder
from passwright.onnx.rules.layout import reshaped
from passwright.passes.errors import Unknown

_MOST_SIBLINGS = 64


@rule("Slice(inner := Slice(...), ...)")
def merge_slices(node: ir.Node, op: Builder, inner: ir.Node) -> Replacement:
    """Slices of different axes, one after the other, are one Slice."""
    first, second = slices(inner, op.facts), slices(node, op.facts)
    if first.keys() & second.keys():
        return None
    starts, ends, steps = zip(*(first | second).values())
    if op.opset < 10:
        return op.Slice(inner.inputs[0], starts=starts, ends=ends, axes=[*first, *second])
    builder = SizeBuilder(node, op)
    merged = op.Slice(inner.inputs[0], *map(builder.vector, (starts, ends, [*first, *second], steps)))
    return merged if len(op.built) == 1 else None


@rule("Slice")
def split_instead_of_slices(node: ir.Node, op: Builder) -> Replacement:
    """Slices that between them cut an axis into pieces are the outputs of one Split."""
    x = inputs(node)[0]
    if op.is_constant(x) or not 1 < use_count(x) <= _MOST_SIBLINGS:
        return None
    axis, mine = _piece(node, op)
    pieces = {mine}
    for user, position in x.uses():
        if position == 0 and user.graph is node.graph and is_standard(user, "Slice", "Split"):
            try:
                pieces |= {piece for along, piece in _pieces(user, op) if along == axis}
            except Unknown:
                continue
    ordered = sorted(pieces)
    tiles = [start for start, _ in ordered] + [op.dims(x)[axis]] == [0] + [end for _, end in ordered]
    if not tiles or len(ordered) < 2:
        return None
    # Each Slice makes the same Split, and they are then shared.
    parts = op.Split(x, split=[end - start for start, end in ordered], axis=axis, outputs=len(ordered))
    return parts[ordered.index(mine)]


def _piece(node: ir.Node, op: Builder) -> tuple[int, tuple[int, int]]:
    if len(cuts := kept_by_slice(node, op.facts)) != 1:
        raise Unknown
    ((axis, kept),) = cuts.items()
    if kept.step != 1 or not kept:
        raise Unknown
    return axis, (kept.start, kept.stop)


def _pieces(node: ir.Node, op: Builder) -> list[tuple[int, tuple[int, int]]]:
    if node.op_type == "Slice":
        return [_piece(node, op)]
    axis = axis_of(node, op.facts)
    lengths = static([op.dims(value)[axis] for value in node.outputs])
    return [(axis, (sum(lengths[:at]), sum(lengths[: at + 1]))) for at in range(len(lengths))]


@rule("Concat")
def rejoin_split(node: ir.Node, op: Builder) -> Replacement:
    """A Concat of all of a Split's outputs, in order and on its axis, is what was split."""
    if not (split := made_by(node.inputs[0], "Split")) or tuple(split.outputs) != node.inputs:
        return None
    axes = axes_in([attribute(split, "axis", 0), attribute(node, "axis")], len(op.dims(split.inputs[0])))
    return split.inputs[0] if axes[0] == axes[1] else None


@rule("Split(concat := shared(Concat(...)), ...)")
def unjoin_concat(node: ir.Node, op: Builder, concat: ir.Node) -> Replacement:
    """A Split of a Concat into the very parts that it joined is those parts."""
    if len(concat.inputs) != len(node.outputs):
        return None
    axes = axes_in([attribute(node, "axis", 0), attribute(concat, "axis")], len(op.dims(node.inputs[0])))
    same = all(op.dims(part) == op.dims(output) for part, output in zip(concat.inputs, node.outputs))
    return concat.inputs if same and axes[0] == axes[1] else None


@rule("Conv(pad := Pad(..., mode='constant'), ..., auto_pad='NOTSET')")
def pad_inside_conv(node: ir.Node, op: Builder, pad: ir.Node) -> Replacement:
    """Conv(Pad(x)) is a Conv with larger pads, if the Pad adds zeros and only to the spatial axes."""
    fill = optional_input(pad, 2)
    if attribute(pad, "value", 0) != 0 or (fill is not None and op.array(fill).any()):
        return None
    amounts = pad_amounts(pad, op.facts)
    added = [before for before, _ in amounts[2:]] + [after for _, after in amounts[2:]]
    if amounts[:2] != [(0, 0)] * 2 or not all(sizes.at_most(0, amount) for amount in added):
        return None
    pads = [own + more for own, more in zip(attribute(node, "pads", [0] * len(added)), added)]
    return op.copy(node, pad.inputs[0], *node.inputs[1:], pads=pads)


@rule("Gather", "GatherND")
def gather_all_as_reshape(node: ir.Node, op: Builder) -> Replacement:
    """A Gather or GatherND that takes every element once, and in order, is a reshape."""
    x, indices = inputs(node)
    if not op.is_constant(indices) or op.is_constant(x) or attribute(node, "batch_dims", 0):
        return None
    dims, picks = op.dims(x), op.array(indices)
    if node.op_type == "Gather":
        lengths, picks = static([dims[axis_of(node, op.facts)]]), picks[..., None]
    else:
        lengths = static(dims[: picks.shape[-1]])
    if not picks.size or picks.size != math.prod(lengths) * len(lengths):
        return None
    is_whole = np.array_equal(picks.reshape(-1, len(lengths)).T, np.indices(lengths).reshape(len(lengths), -1))
    if not is_whole or (node.op_type == "Gather" and picks.size == 1):
        return None
    return reshaped(x, dims, op.dims(node.outputs[0]), op)
