"""Chains of reshapes, transposes and broadcasts."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import permutation
from passwright.onnx.analysis.element_order import ElementOrder
from passwright.onnx.analysis.facts import static
from passwright.onnx.analysis.inference import broadcast_dims
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import BROADCASTING, RESHAPES, UNARY, attribute
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by, private_to, scalar
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.size_builder import reshape_target
from passwright.passes.errors import Unknown

_MOVES = (*RESHAPES, "Transpose")
_LONGEST_CHAIN = 6
_SMALLEST_GATHERED_BLOCK = 8
"""Gather copies a block at a time, so it is only quick where the axes behind its own hold this many elements."""


def reshaped(
    x: ir.Value, source: Sequence[Dim], wanted: Sequence[Dim], op: Builder, like: ir.Node | None = None
) -> Any:
    """`x` in the wanted shape, by one node at most. `like` is a node that makes that shape now."""
    if tuple(source) == tuple(wanted):
        return x
    if (axes := _extra_ones(source, wanted)) is not None:
        return op.Unsqueeze(x, axes=axes)
    if (axes := _extra_ones(wanted, source)) is not None:
        return op.Squeeze(x, axes=axes)
    entries = op.facts[inputs(like)[1]].elements if like and like.op_type == "Reshape" else None
    if (target := reshape_target(source, wanted, entries.index(-1) if entries and -1 in entries else None)) is not None:
        return op.Reshape(x, target)
    if like and entries is not None:
        copies_nothing = all(entry == -1 or 0 != entry == dim for entry, dim in zip(entries, wanted))
        if copies_nothing or attribute(like, "allowzero"):
            return op.copy(like, x, like.inputs[1])
    raise Unknown


def _extra_ones(short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    rest, extra = list(short), []
    for axis, dim in enumerate(long):
        if rest and rest[0] == dim:
            rest.pop(0)
        elif dim == 1:
            extra.append(axis)
        else:
            return None
    return None if rest else extra


@rule("Transpose(inner := shared(Transpose(x)))")
def merge_transposes(node: ir.Node, op: Builder, inner: ir.Node, x: ir.Value) -> Replacement:
    """Transpose(Transpose(x, p), q) = Transpose(x, p[q])."""
    first = permutation(inner, op.facts)
    perm = [first[axis] for axis in permutation(node, op.facts)]
    if perm == sorted(perm):
        return x
    return op.Transpose(x, perm=perm) if private_to(node.inputs[0], "Transpose") else None


@rule(*RESHAPES)
def merge_reshapes(node: ir.Node, op: Builder) -> Replacement:
    """A Reshape, Flatten, Squeeze or Unsqueeze of another is one of them, or none."""
    if not (inner := made_by(node.inputs[0], *RESHAPES)):
        return None
    x = inputs(inner)[0]
    if op.facts[x].dims is not None:
        return reshaped(x, op.dims(x), op.dims(node.outputs[0]), op, node)
    if node.op_type == "Reshape" and (attribute(node, "allowzero") or 0 not in op.facts.ints(node.inputs[1])):
        return op.copy(node, x, node.inputs[1])  # its target copies no size
    return None


@rule(*_MOVES)
def shorten_moves(node: ir.Node, op: Builder) -> Replacement:
    """A chain of reshapes and transposes is one Transpose with a reshape on each side that needs one."""
    chain = [node]
    while len(chain) < _LONGEST_CHAIN and (inner := private_to(chain[0].inputs[0], *_MOVES)):
        chain.insert(0, inner)
    for start in range(len(chain) - 1):
        try:
            return _shorter(chain[start:], op)
        except Unknown:
            op.discard()
    return None


def _shorter(chain: Sequence[ir.Node], op: Builder) -> Any:
    x, last = inputs(chain[0])[0], chain[-1]
    source, wanted = op.dims(x), op.dims(last.outputs[0])
    order = ElementOrder(source)
    for step in chain:
        if step.op_type == "Transpose":
            order.transpose(permutation(step, op.facts))
        else:
            order.reshape(op.dims(step.outputs[0]))
    if order.keeps_order():
        return reshaped(x, source, wanted, op, last)

    def cost(grouped: Sequence[Dim], perm: Sequence[int]) -> int:
        return 1 + (tuple(grouped) != source) + (tuple(grouped[axis] for axis in perm) != wanted)

    grouped, perm = min(order.routes(), key=lambda route: cost(*route))
    if cost(grouped, perm) >= len(chain):
        raise Unknown
    first = chain[0] if op.dims(chain[0].outputs[0]) == tuple(grouped) else None
    moved = op.Transpose(reshaped(x, source, grouped, op, first), perm=perm)
    return reshaped(moved, [grouped[axis] for axis in perm], wanted, op, last)


@rule(*_MOVES)
def cancel_moves_around_elementwise(node: ir.Node, op: Builder) -> Replacement:
    """A transpose or reshape that undoes one before an element-wise op goes, and takes the first with it."""
    middle = private_to(node.inputs[0], *UNARY, "Add", "Cast", "Div", "Mul", "Pow", "Sub")
    if not middle:
        return None
    moved = [value for value in inputs(middle) if not (op.is_constant(value) and set(op.dims(value)) <= {1})]
    makers = [private_to(value, *(["Transpose"] if node.op_type == "Transpose" else RESHAPES)) for value in moved]
    sources = {}
    for value, maker in zip(moved, makers):
        if not maker or not _undoes(node, maker, op):
            return None
        sources[value] = maker.inputs[0]
    if not sources or any(scalar(v, op, beside=node.outputs[0]) is None for v in middle.inputs if v not in sources):
        return None
    return op.copy(middle, *(sources.get(value, value) for value in middle.inputs))


def _undoes(move: ir.Node, earlier: ir.Node, op: Builder) -> bool:
    """Whether a reshape or a Transpose puts back the elements that an earlier one of its kind moved."""
    if op.dims(earlier.inputs[0]) != op.dims(move.outputs[0]) or op.dims(earlier.outputs[0]) != op.dims(move.inputs[0]):
        return False
    if move.op_type != "Transpose":
        return True
    return np.array_equal(np.argsort(permutation(earlier, op.facts)), permutation(move, op.facts))


@rule("Reshape(product := MatMul(_, _), _)")
def multiply_unflattened(node: ir.Node, op: Builder, product: ir.Node) -> Replacement:
    """A MatMul of flattened batches, reshaped back, is a MatMul of the batches as they were."""
    wanted, flat = op.dims(node.outputs[0]), op.dims(product.outputs[0])
    a, b = (inputs(inner)[0] if (inner := made_by(value, *RESHAPES)) else None for value in product.inputs)
    left, right = map(op.dims, product.inputs)
    if a is None or min(len(left), len(right), len(wanted), len(op.dims(a))) < 2 or op.dims(a)[-1] != left[-1]:
        return None
    if len(right) == 2:
        return op.copy(product, a, product.inputs[1]) if (*op.dims(a)[:-1], right[1]) == wanted else None
    if b is None or left[:-2] != right[:-2] or wanted[-2:] != flat[-2:]:
        return None
    fits = op.dims(a) == (*wanted[:-2], *left[-2:]) and op.dims(b) == (*wanted[:-2], *right[-2:])
    return op.copy(product, a, b) if fits else None


@rule("Reshape(expand := Expand((Flatten | Reshape | Squeeze | Transpose | Unsqueeze)(...), _), _)")
def gather_repeats(node: ir.Node, op: Builder, expand: ir.Node) -> Replacement:
    """Unsqueeze, Expand and Reshape that repeat each slice of one axis, as grouped attention does, are one Gather."""
    source, spread, wanted = op.dims(expand.inputs[0]), op.dims(expand.outputs[0]), op.dims(node.outputs[0])
    grown = [axis for axis, (before, after) in enumerate(zip(source, spread)) if before != after]
    if len(source) != len(spread) or len(grown) != 1 or grown == [0]:
        return None
    (axis,) = grown
    count, times = static(spread[axis - 1 : axis + 1])
    block = math.prod(dim for dim in source[axis:] if isinstance(dim, int))
    if wanted != (*spread[: axis - 1], count * times, *spread[axis + 1 :]) or source[axis] != 1:
        return None
    if block < _SMALLEST_GATHERED_BLOCK or count * times > 1024:
        return None
    # The Squeeze then cancels against the move that added the axis.
    return op.Gather(op.Squeeze(expand.inputs[0], axes=[axis]), np.repeat(np.arange(count), times), axis=axis - 1)


@rule(*BROADCASTING)
def broadcast_without_expand(node: ir.Node, op: Builder) -> Replacement:
    """An element-wise op needs no Expand on an input that its other inputs would broadcast as far."""
    for position, value in enumerate(node.inputs):
        if expand := made_by(value, "Expand"):
            operands = [*node.inputs[:position], expand.inputs[0], *node.inputs[position + 1 :]]
            if op.opset >= 8 and broadcast_dims(*map(op.dims, operands)) == op.dims(node.outputs[0]):
                return op.copy(node, *operands)
    return None


@rule("Expand")
def merge_expands(node: ir.Node, op: Builder) -> Replacement:
    """Expand(Expand(x, s), t) = Expand(x, t) where t covers s. One that only adds axes of 1 is an Unsqueeze."""
    x, shape = node.inputs
    wanted = op.dims(node.outputs[0])
    if (inner := made_by(x, "Expand")) and broadcast_dims(op.dims(inner.inputs[0]), op.facts.elements(shape)) == wanted:
        return op.copy(node, inner.inputs[0], shape)
    added = len(wanted) - len(op.dims(x))
    return op.Unsqueeze(x, axes=list(range(added))) if added and wanted == (1,) * added + op.dims(x) else None


@rule("Concat")
def merge_concats(node: ir.Node, op: Builder) -> Replacement:
    """A Concat takes in the parts of one inside it on the same axis, and leaves out empty parts."""
    rank = len(op.dims(node.outputs[0]))
    axis = attribute(node, "axis") % rank

    def parts(value: ir.Value) -> Sequence[Any]:
        inner = private_to(value, "Concat")
        if inner and attribute(inner, "axis") % rank == axis and len(inner.inputs) <= 64:
            return inner.inputs
        return () if op.dims(value)[axis] == 0 else (value,)

    flat = tuple(itertools.chain.from_iterable(map(parts, inputs(node))))
    return op.copy(node, *flat) if flat and flat != node.inputs else None
