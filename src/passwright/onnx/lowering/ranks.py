"""Ops on tensors of a rank above 4, computed at a lower one by merging axes.

Each lowering reshapes its operands down and its result back up. Between two such lowerings the reshapes cancel.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from passwright.onnx.analysis.arguments import axis_of, pad_amounts, permutation, reduced_axes, slices
from passwright.onnx.analysis.facts import Facts, axes_in, static
from passwright.onnx.analysis.sizes import Dim, product
from passwright.onnx.graph.operators import BROADCASTING, REDUCTIONS, RESHAPES, UNARY, attribute, optional_input
from passwright.onnx.lowering.conditions import lowering_rule
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.passes.errors import Unknown

_LOW_RANK = 4


def has_high_rank(node: ir.Node, facts: Facts) -> bool:
    return any(value and len(facts[value].dims or ()) > _LOW_RANK for value in (*node.inputs, *node.outputs))


def _high_rank_result(node: ir.Node, op: Builder) -> tuple[Dim, ...]:
    if not has_high_rank(node, op.facts):
        raise Unknown(f"its ranks are at most {_LOW_RANK}")
    if op.opset < 14:
        for value in filter(None, (*node.inputs, *node.outputs)):
            static(op.dims(value))  # Reshape would read the size of an empty axis as "copy this axis"
    return op.dims(node.outputs[0])


def _viewed(x: ir.Value, dims: Sequence[Dim], node: ir.Node, op: Builder) -> Any:
    """The elements of `x` in another shape, taken from before any reshapes that made it."""
    while inner := made_by(x, *RESHAPES):
        x = inputs(inner)[0]
    return x if op.facts[x].dims == tuple(dims) else reshape_to(x, dims, node, op)


def _around(dims: Sequence[Dim], first: int, last: int) -> list[Dim]:
    """The shape in which the axes from `first` to `last` are axis 1."""
    shape = [product(dims[:first]), product(dims[first : last + 1]), product(dims[last + 1 :])]
    return shape[:2] if shape[2] == 1 else shape


def _runs(dims: Sequence[Dim], keys: Sequence[Hashable]) -> list[list[int]]:
    """The axes other than those of size 1, in runs that have one key."""
    axes = [axis for axis, dim in enumerate(dims) if dim != 1]
    return [list(run) for _, run in itertools.groupby(axes, keys.__getitem__)]


def _merged_operands(shapes: Sequence[Sequence[Dim]], result: Sequence[Dim]) -> list[list[Dim]]:
    """Shapes that broadcast as these do, with neighbouring axes merged wherever the same operands are spread."""
    padded = [(1,) * (len(result) - len(shape)) + tuple(shape) for shape in shapes]
    if any(have not in (1, want) for shape in padded for have, want in zip(shape, result)):
        raise Unknown("only running tells which axes are broadcast")
    runs = _runs(result, [tuple(dim == 1 for dim in column) for column in zip(*padded)])
    return [[product([shape[axis] for axis in run]) for run in runs] for shape in padded]


@lowering_rule(*RESHAPES)
def reshape_past_high_rank(node: ir.Node, op: Builder) -> Replacement:
    """A reshape of a reshape to a rank above 4 is one Reshape."""
    x = inputs(node)[0]
    is_high = len(op.dims(x)) > _LOW_RANK and made_by(x, *RESHAPES)
    return _viewed(x, op.dims(node.outputs[0]), node, op) if is_high else None


@lowering_rule(*UNARY, *BROADCASTING, "Cast", "Clip", "IsInf", "IsNaN")
def elementwise_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """An element-wise op on a rank above 4 is the same op with neighbouring axes merged."""
    wanted, tensors = _high_rank_result(node, op), [value for value in node.inputs if value and op.dims(value)]
    shapes = dict(zip(tensors, _merged_operands([op.dims(value) for value in tensors], wanted)))
    operands = [_viewed(value, shapes[value], node, op) if value in shapes else value for value in inputs(node)]
    return reshape_to(op.copy(node, *operands), wanted, node, op)


@lowering_rule("MatMul")
def matmul_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """A MatMul on a rank above 4 is a MatMul with its batch axes merged."""
    wanted, shapes = _high_rank_result(node, op), [op.dims(value) for value in node.inputs]
    if min(map(len, shapes)) < 2:
        return None
    batches = _merged_operands([shape[:-2] for shape in shapes], wanted[:-2])
    operands = (
        _viewed(value, [*batch, *shape[-2:]], node, op) if len(shape) > 2 else value
        for value, batch, shape in zip(inputs(node), batches, shapes)
    )
    return reshape_to(op.copy(node, *operands), wanted, node, op)


@lowering_rule("Transpose")
def transpose_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """A Transpose of a rank above 4 moves runs of axes, all at once if there are at most 4, and else one by one."""
    wanted, x, perm = _high_rank_result(node, op), inputs(node)[0], permutation(node, op.facts)
    dims = op.dims(x)
    places = {axis: place for place, axis in enumerate(axis for axis, dim in enumerate(dims) if dim != 1)}
    moved = enumerate(axis for axis in perm if axis in places)
    goal = [[axis for _, axis in run] for _, run in itertools.groupby(moved, lambda pair: places[pair[1]] - pair[0])]
    order = sorted(goal)

    def size(runs: Sequence[Sequence[int]]) -> Dim:
        return product([dims[axis] for run in runs for axis in run])

    if 1 < len(goal) <= _LOW_RANK:
        x = op.Transpose(_viewed(x, [size([run]) for run in order], node, op), perm=list(map(order.index, goal)))
    if len(goal) > _LOW_RANK:
        for place, run in enumerate(goal):
            if (now := order.index(run)) != place:
                parts = order[:place], order[place:now], [run], order[now + 1 :]
                x = op.Transpose(_viewed(x, list(map(size, parts)), node, op), perm=[0, 2, 1, 3])
                order.insert(place, order.pop(now))
    return _viewed(x, wanted, node, op)


@lowering_rule("Concat", "Gather", "LogSoftmax", "Softmax", "Split")
def axis_op_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """An op along one axis of a rank above 4 is the same op with the axes on either side of it merged."""
    _high_rank_result(node, op)
    rank, is_softmax = len(op.dims(node.inputs[0])), node.op_type.endswith("Softmax")
    axis = axis_of(node, op.facts, (-1 if op.opset >= 13 else 1) if is_softmax else 0)
    last = rank - 1 if is_softmax and op.opset < 13 else axis
    count = len(node.inputs) if node.op_type == "Concat" else 1
    data = [_viewed(value, _around(op.dims(value), axis, last), node, op) for value in inputs(node)[:count]]
    others = inputs(node)[count:]
    if node.op_type == "Gather":
        others = [_viewed(others[0], [product(op.dims(others[0]))], node, op)]
    made = op.copy(node, *data, *others, axis=1)
    results = made if len(node.outputs) > 1 else [made]
    return [reshape_to(new, op.dims(old), node, op) for new, old in zip(results, node.outputs)]


@lowering_rule(*REDUCTIONS, rounds=True)
def reduction_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """A reduction of a rank above 4 is the same reduction with neighbouring axes merged."""
    wanted, x, axes = _high_rank_result(node, op), inputs(node)[0], reduced_axes(node, op.facts)
    dims = op.dims(x)
    runs = [list(run) for _, run in itertools.groupby(range(len(dims)), axes.__contains__)]
    if not axes:
        return None
    merged = _viewed(x, [product([dims[axis] for axis in run]) for run in runs], node, op)
    reduced = op.build(node.op_type, merged, axes=[at for at, run in enumerate(runs) if run[0] in axes])
    return reshape_to(reduced, wanted, node, op)


@lowering_rule("LayerNormalization", "RMSNormalization")
def norm_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """A normalisation of a rank above 4 is the same with the leading axes merged."""
    dims, (x, *weights) = _high_rank_result(node, op), inputs(node)
    (axis,) = axes_in([attribute(node, "axis", -1)], len(dims))
    if len(node.outputs) > 1 or any(each and len(op.dims(each)) > len(dims) - axis for each in weights):
        return None
    rows = _viewed(x, [product(dims[:axis]), *dims[axis:]], node, op)
    return reshape_to(op.copy(node, rows, *weights, axis=axis - len(dims)), dims, node, op)


@lowering_rule("Expand", "Pad", "Slice", "Tile")
def resize_axes_at_low_rank(node: ir.Node, op: Builder) -> Replacement:
    """An Expand, Pad, Slice or Tile of a rank above 4 is one for each axis that it changes, with the others merged."""
    wanted, x = _high_rank_result(node, op), inputs(node)[0]
    dims = [*[1] * (len(wanted) - len(op.dims(x))), *op.dims(x)]
    for axis, size in enumerate(wanted):
        shape = _around(dims, axis, axis)
        if node.op_type == "Slice" and (cut := slices(node, op.facts).get(axis)):
            start, end, step = static(cut)
            steps = None if step == 1 else [step]
            x = op.Slice(_viewed(x, shape, node, op), starts=[start], ends=[end], axes=[1], steps=steps)
        elif node.op_type == "Pad" and any(amounts := pad_amounts(node, op.facts)[axis]):
            pads = [amount if at == 1 else 0 for amount in amounts for at in range(len(shape))]
            fill = optional_input(node, 2) or attribute(node, "value")
            x = op.Pad(_viewed(x, shape, node, op), pads=pads, value=fill, mode=attribute(node, "mode"))
        elif node.op_type == "Expand" and dims[axis] != size:
            x = op.Expand(_viewed(x, shape, node, op), static([1, size, 1][: len(shape)]))
        elif node.op_type == "Tile" and (times := op.facts.ints(node.inputs[1])[axis]) != 1:
            x = op.Tile(_viewed(x, shape, node, op), [1, times, 1][: len(shape)])
        dims[axis] = size
    return _viewed(x, wanted, node, op)
