"""Gathers, slices and splits, in terms of each other."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import axis_of, kept_by_slice
from passwright.onnx.analysis.facts import axes_in, static
from passwright.onnx.graph.operators import INT64_MAX, attribute, optional_input
from passwright.onnx.lowering.conditions import INTEGERS, NUMBERS, lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to, size_vector
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs

_MOST_PIECES = 64
_MOST_INDICES = 4096


@lowering_rule("Gather")
def gather_as_slices(node: ir.Node, op: Builder) -> Replacement:
    """A Gather at constant indices is a Slice for each run of them, joined by a Concat."""
    (x, indices), axis = inputs(node), axis_of(node, op.facts)
    if not 0 < math.prod(static(op.dims(indices))) <= _MOST_INDICES:
        return None
    flat = op.facts.ints(indices)
    runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(flat), lambda p: (p[1] - p[0], p[1] < 0))]
    if len(runs) > _MOST_PIECES:
        return None
    piece = functools.cache(lambda first, last: op.Slice(x, starts=[first], ends=[last + 1 or INT64_MAX], axes=[axis]))
    joined = op.Concat(*(piece(run[0], run[-1]) for run in runs), axis=axis)
    if len(op.dims(indices)) > 1:
        return reshape_to(joined, op.dims(node.outputs[0]), node, op)
    return joined if op.dims(indices) else op.Squeeze(joined, axes=[axis])


@lowering_rule("Gather")
def gather_as_gather_nd(node: ir.Node, op: Builder) -> Replacement:
    """Gather(x, i) = GatherND(x, i[..., None]), with the axis moved to the front and back again."""
    (x, indices), axis = inputs(node), axis_of(node, op.facts)
    rank, depth = len(op.dims(x)), len(op.dims(indices))
    front = op.Transpose(x, perm=[axis, *range(axis), *range(axis + 1, rank)])
    found = op.GatherND(front, op.Unsqueeze(op.Cast(indices, to=ir.DataType.INT64), axes=[depth]))
    back = [*range(depth, depth + axis), *range(depth), *range(depth + axis, depth + rank - 1)]
    return op.Transpose(found, perm=back)


@lowering_rule("GatherND")
def gather_nd_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """GatherND is a Gather at flat offsets, from the input with its indexed axes merged."""
    x, indices = inputs(node)
    dims, last = op.dims(x), len(op.dims(indices)) - 1
    (depth,) = static(op.dims(indices)[-1:])
    if attribute(node, "batch_dims", 0) or not depth or 0 in dims[:depth]:
        return None
    offset = None
    if op.dtype(indices) != ir.DataType.INT64:
        indices = op.Cast(indices, to=ir.DataType.INT64)
    for axis in range(depth):
        index = op.Gather(indices, op.constant(axis), axis=last)
        if offset is not None:
            size = op.Squeeze(size_vector(node, [dims[axis]], op), axes=[0])
            # A negative index counts from the end. The first axis needs no care: Gather does the same.
            wrapped = op.Add(index, size)
            # onnxruntime refuses to divide by the size of an empty axis, even where there is nothing to divide.
            divisor = size if isinstance(dims[axis], int) else op.Max(size, 1)
            index = op.Add(op.Mul(offset, size), op.Sub(wrapped, op.Mul(op.Div(wrapped, divisor), size)))
        offset = index
    return op.Gather(reshape_to(x, [sizes.product(dims[:depth]), *dims[depth:]], node, op), offset)


@lowering_rule("GatherElements")
def gather_elements_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """GatherElements at fixed shapes is a Gather at flat offsets."""
    (x, indices), axis = inputs(node), axis_of(node, op.facts)
    dims, picked = static(op.dims(x)), static(op.dims(indices))
    if len(dims) != len(picked) or any(picked[at] > dims[at] for at in range(len(dims)) if at != axis):
        return None
    places = np.ix_(*(np.arange(1 if at == axis else size) for at, size in enumerate(picked)))
    starts = sum(place * math.prod(dims[at + 1 :]) for at, place in enumerate(places))
    along = op.Cast(from_the_front(indices, dims[axis], op), to=ir.DataType.INT64)
    return op.Gather(op.Reshape(x, [-1]), op.Add(op.Mul(along, math.prod(dims[axis + 1 :])), np.asarray(starts)))


def from_the_front(indices: ir.Value, length: int, op: Builder) -> Any:
    """The same places along an axis, with no negative index."""
    return op.Where(op.Less(indices, 0), op.Add(indices, length), indices)


@lowering_rule("GatherElements")
def gather_elements_from_the_front(node: ir.Node, op: Builder) -> Replacement:
    """A GatherElements is one whose negative indices have the length of the axis added."""
    x, indices = inputs(node)
    (length,) = static([op.dims(x)[axis_of(node, op.facts)]])
    return op.copy(node, x, from_the_front(indices, length, op))


@lowering_rule("TensorScatter")
def tensor_scatter_as_where(node: ir.Node, op: Builder) -> Replacement:
    """A TensorScatter at fixed lengths is Where(a slot is written, the entry that goes there, the cache)."""
    cache, update, *_ = operands(node, op, NUMBERS)
    dims, axis = op.dims(cache), _scattered_axis(node, op)
    room, count = static([dims[axis], op.dims(update)[axis]])
    if not count:
        return None
    entries = op.Sub(_along(np.arange(room), axis, len(dims)), _first_slots(node, op))
    if attribute(node, "mode", "linear") == "circular":
        entries = op.Mod(entries, room)
    if count == 1:
        return op.Where(op.Equal(entries, 0), update, cache)
    nearest = op.Min(op.Max(entries, 0), count - 1)
    if op.dims(nearest)[0] == 1:
        spread = op.Gather(update, op.Reshape(nearest, [room]), axis=axis)
    else:
        spread = op.GatherElements(update, op.Expand(nearest, size_vector(node, dims, op)), axis=axis)
    return op.Where(op.Equal(entries, nearest), spread, cache)


@lowering_rule("TensorScatter")
def tensor_scatter_as_scatter_elements(node: ir.Node, op: Builder) -> Replacement:
    """A TensorScatter is a ScatterElements at the slots that count on from each row's first."""
    cache, update, *_ = inputs(node)
    axis, rank = _scattered_axis(node, op), len(op.dims(cache))
    room, count = (op.Gather(op.Shape(value), op.constant(axis)) for value in (cache, update))
    steps = op.Unsqueeze(op.Range(0, count, 1), axes=[at for at in range(rank) if at != axis])
    slots = op.Add(steps, _first_slots(node, op))
    if attribute(node, "mode", "linear") == "circular":
        slots = op.Mod(slots, op.Max(room, 1))
    return op.ScatterElements(cache, op.Expand(slots, op.Shape(update)), update, axis=axis)


def _scattered_axis(node: ir.Node, op: Builder) -> int:
    return axes_in([attribute(node, "axis", -2)], len(op.dims(node.inputs[0])))[0]


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape([len(vector) if at == axis else 1 for at in range(rank)])


def _first_slots(node: ir.Node, op: Builder) -> Any:
    """Build the slot from which a TensorScatter writes each row of the batch, at the rank of the cache."""
    rank = len(op.dims(node.inputs[0]))
    if (given := optional_input(node, 2)) is None:
        return op.constant(np.zeros([1] * rank, np.int64))
    return op.Unsqueeze(given, axes=list(range(1, rank)))


@lowering_rule("Split")
def split_as_slices(node: ir.Node, op: Builder) -> Replacement:
    """Each output of a Split is a Slice."""
    x, axis = inputs(node)[0], axis_of(node, op.facts)
    edges = list(itertools.accumulate((op.dims(value)[axis] for value in node.outputs), initial=0))
    if all(isinstance(edge, int) for edge in edges):
        return [op.Slice(x, starts=[start], ends=[end], axes=[axis]) for start, end in itertools.pairwise(edges)]
    bounds = [size_vector(node, [edge], op) for edge in edges]
    return [op.Slice(x, start, end, [axis]) for start, end in itertools.pairwise(bounds)] if op.opset >= 10 else None


@lowering_rule("Slice")
def slice_as_split(node: ir.Node, op: Builder) -> Replacement:
    """A Slice of fixed axes with step 1 is one output of a Split along each."""
    x = inputs(node)[0]
    for axis, kept in kept_by_slice(node, op.facts).items():
        if kept.step != 1 or not kept:
            return None
        parts = [part for part in (kept.start, len(kept), op.dims(x)[axis] - kept.stop) if part]
        if len(parts) > 1:
            x = op.Split(x, split=parts, axis=axis, outputs=len(parts))[1 if kept.start else 0]
    return x


@lowering_rule("Slice")
def slice_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """A Slice of fixed axes is a Gather along each."""
    x = inputs(node)[0]
    for axis, kept in kept_by_slice(node, op.facts).items():
        if len(kept) > _MOST_INDICES:
            return None
        x = op.Gather(x, np.array(kept, np.int64), axis=axis)
    return x


@lowering_rule("CumSum", rounds=True)
def cumsum_as_shifts(node: ir.Node, op: Builder) -> Replacement:
    """A CumSum along a fixed axis of n takes log2(n) additions, each of the running total shifted twice as far."""
    x = operands(node, op, (ir.DataType.FLOAT, *INTEGERS))[0]
    (axis,) = axes_in(op.facts.ints(node.inputs[1]), len(op.dims(x)))
    (length,) = static([op.dims(x)[axis]])
    if attribute(node, "exclusive", 0) or attribute(node, "reverse", 0) or not length:
        return None
    for shift in (2**power for power in range((length - 1).bit_length())):
        head, tail, behind = (op.Slice(x, [a], [b], [axis]) for a, b in ((0, shift), (shift, length), (0, -shift)))
        x = op.Concat(head, op.Add(tail, behind), axis=axis)
    return x


@lowering_rule("Range")
def range_as_cumsum(node: ir.Node, op: Builder) -> Replacement:
    """An integer Range is its start plus the running total of its step."""
    start, _, step = operands(node, op, INTEGERS)
    steps = op.ConstantOfShape(size_vector(node, op.dims(node.outputs[0]), op), value=op.array(step).reshape(1))
    return op.Add(op.CumSum(steps, op.constant(0), exclusive=1), start)


@lowering_rule("Trilu")
def trilu_as_where(node: ir.Node, op: Builder) -> Replacement:
    """Trilu of small fixed matrices = Where(mask, x, 0)."""
    x, *diagonal = operands(node, op, NUMBERS)
    shape, (offset,) = static(op.dims(x)[-2:]), op.facts.ints(diagonal[0]) if diagonal and diagonal[0] else [0]
    if shape[0] * shape[1] > _MOST_INDICES:
        return None
    return op.Where((np.triu if attribute(node, "upper", 1) else np.tril)(np.ones(shape, bool), offset), x, 0)
