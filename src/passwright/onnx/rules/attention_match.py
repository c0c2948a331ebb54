"""Recognising attention and rotary embeddings by what they compute, for the rules that fuse them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import permutation, slices, static_slice
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.facts import static
from passwright.onnx.analysis.flows import upstream
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import attribute
from passwright.onnx.graph.walk import use_count
from passwright.onnx.rewriting.builder import Builder
from passwright.onnx.rewriting.conditions import both_ways, inputs, made_by, private_to, scalar, uniform
from passwright.onnx.rewriting.rounding import require_smooth_users
from passwright.onnx.rewriting.size_builder import SizeBuilder
from passwright.passes.errors import Unknown

HEADS_FIRST = [0, 2, 1, 3]
"""Turns batch, sequence, heads and size into batch, heads, sequence and size, and back."""

_SWALLOWS_SCORES = -1e20
_LONGEST_CHAIN = 6


class Scores(NamedTuple):
    """`scale * query @ transposed_key + bias`."""

    query: ir.Value
    transposed_key: ir.Value
    scale: float = 1.0
    bias: Any = None
    hides_scores: bool = False
    """Whether a Where drops the masked scores. Adding the bias would keep a NaN among them."""


class Attention(NamedTuple):
    """Softmax(scale * Q Kᵀ + bias) V. The three have the axes batch, heads, sequence and size."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    """It and the key have each head once, where the graph repeats them for groups of query heads."""
    scale: float
    bias: ir.Value | None
    """Of rank 4, and with all its rows and columns."""
    caches: tuple[ir.Node, ir.Node] | None
    """The Concats that append the key and the value to their past. Those above are then only the new parts."""
    closed_rows: Literal["zeros", "nan"] | None
    """What a row of the bias that is all -inf gives. None if there can be no such row."""


def match_attention(node: ir.Node, op: Builder) -> Attention:
    """Recognise attention that ends in `node`, the product of weights and values, or raise `Unknown`."""
    shares, value = inputs(node)
    guard = private_to(shares, "Where")
    test = guard and private_to(guard.inputs[0], "IsNaN")
    is_guarded = bool(guard and test and test.inputs[0] is guard.inputs[2] and uniform(guard.inputs[1], op) == 0)
    shares = inputs(guard)[2] if guard and is_guarded else shares
    softmax = made_by(shares, "Softmax")
    if not softmax or use_count(shares) != 1 + is_guarded or softmax.graph is not node.graph:
        raise Unknown("it does not multiply the result of a Softmax, or is not alone in reading that")
    if len(op.dims(shares)) != 4 or attribute(softmax, "axis", -1 if op.opset >= 13 else 1) not in (-1, 3):
        raise Unknown("the Softmax is not along the last of four axes")
    if op.dtype(value) != ir.DataType.FLOAT:
        raise Unknown("it is not in float32")
    require_smooth_users(node, op)
    query, transposed_key, scale, bias, hides_scores = _scores(inputs(softmax)[0], op, _LONGEST_CHAIN)
    if hides_scores and not _float_inputs_behind(transposed_key, op) <= _float_inputs_behind(value, op):
        raise Unknown("its Where may hide NaNs in unused keys, which a fused op would spread")
    if not 0 < scale < math.inf or any(len(op.dims(each)) != 4 for each in (query, transposed_key, value)):
        raise Unknown("its scale is not positive, or an operand is not of rank 4")
    key, (_, heads, rows, size) = _transposed(transposed_key, [0, 1, 3, 2], op), op.dims(query)
    if {op.dims(each)[1] for each in (key, value)} != {heads} or op.dims(node.outputs[0])[1:3] != (heads, rows):
        raise Unknown("the query, the key, the value and the mask may differ in their heads or their rows")
    static([heads, size, op.dims(value)[3]])
    closed: Any = None if bias is None or _is_finite(bias, op) else "zeros" if is_guarded else "nan"
    bias = bias and _in_full(bias, [rows, op.dims(key)[2]], node, op)
    once = [_each_head_once(each, op) for each in (key, value)]
    key, value = once if op.dims(once[0])[1] == op.dims(once[1])[1] else (key, value)
    query, key, value = _with_one_batch([query, key, value], bias, node, op)
    first, second = (made_by(each, "Concat") for each in (key, value))
    if first and second and first is not second and _is_cache(first, node) and _is_cache(second, node):
        return Attention(query, inputs(first)[1], inputs(second)[1], scale, bias, (first, second), closed)
    return Attention(query, key, value, scale, bias, None, closed)


def _float_inputs_behind(value: ir.Value, op: Builder) -> set[ir.Value]:
    """The model's inputs from which a NaN could come. One that reaches the values too spoils the result anyway."""
    return {each for each in upstream([value]) if each.is_graph_input() and op.dtype(each).is_floating_point()}


def _with_one_batch(operands: list[ir.Value], bias: ir.Value | None, node: ir.Node, op: Builder) -> list[ir.Value]:
    """Expand the operands to one batch. A MatMul broadcasts a batch of 1, and a fused op does not."""
    batch = op.dims(node.outputs[0])[0]
    if all(op.dims(each)[0] == batch for each in operands):
        return operands
    sizes = SizeBuilder(node, op)
    batches = dict.fromkeys(op.dims(each)[0] for each in (*operands, bias) if each is not None)
    shape = op.Max(*(sizes.vector([each, 1, 1, 1]) for each in batches))

    def expanded(x: ir.Value) -> Any:
        if op.dims(x)[0] == batch:
            return x
        perm = HEADS_FIRST if is_split_into_heads(x, op) else sorted(HEADS_FIRST)
        return _transposed(op.Expand(_transposed(x, perm, op), shape), perm, op)

    return list(map(expanded, operands))


def _scores(value: ir.Value, op: Builder, reach: int) -> Scores:
    node = private_to(value, "Add", "Div", "MatMul", "Mul", "Where") if reach else None
    if node is None:
        raise Unknown("the Softmax does not read a scaled and masked product")
    if node.op_type == "MatMul":
        (query, first), (key, second) = (_unscaled(each, op) for each in inputs(node))
        return Scores(query, key, first * second)
    if node.op_type == "Where":
        condition, *sides = inputs(node)
        filled = next((at for at, side in enumerate(sides) if (uniform(side, op) or 0) < _SWALLOWS_SCORES), None)
        if filled is None:
            raise Unknown("its mask's fill is too small to swallow the scores")
        inner = _scores(sides[1 - filled], op, reach - 1)
        sides[1 - filled] = inner.bias or op.constant(0.0)
        return inner._replace(bias=op.Where(condition, *sides), hides_scores=True)
    for product, other in both_ways(node):
        if node.op_type == "Add" and _leads_to_product(product, reach - 1):
            inner = _scores(product, op, reach - 1)
            return inner._replace(bias=other if inner.bias is None else op.Add(inner.bias, other))
        if node.op_type != "Add" and (factor := scalar(other, op, beside=product)):
            inner, factor = _scores(product, op, reach - 1), factor if node.op_type == "Mul" else 1 / factor
            return inner._replace(scale=inner.scale * factor, bias=inner.bias and op.Mul(inner.bias, factor))
    raise Unknown("the Softmax does not read a scaled and masked product")


def _leads_to_product(value: ir.Value | None, reach: int) -> bool:
    node = private_to(value, "Add", "Div", "MatMul", "Mul", "Where") if reach else None
    return node is not None and (node.op_type == "MatMul" or any(_leads_to_product(v, reach - 1) for v in node.inputs))


def _unscaled(value: ir.Value, op: Builder) -> tuple[ir.Value, float]:
    if node := private_to(value, "Div", "Mul"):
        for x, other in both_ways(node):
            if (factor := scalar(other, op, beside=x)) and factor > 0:
                return x, factor if node.op_type == "Mul" else 1 / factor
    return value, 1.0


def _transposed(x: ir.Value, perm: Sequence[int], op: Builder) -> Any:
    if inner := made_by(x, "Transpose"):
        x, perm = inputs(inner)[0], [permutation(inner, op.facts)[axis] for axis in perm]
    return x if list(perm) == sorted(perm) else op.Transpose(x, perm=perm)


def _is_finite(bias: ir.Value, op: Builder) -> bool:
    """Whether it is certain to hold no -inf."""
    if not (memo := op.memo(_is_finite)):
        memo["bounds"] = Bounds(op.facts)
    if (maker := bias.producer()) and maker.op_type == "Where":
        return all(_is_finite(side, op) for side in inputs(maker)[1:])
    return bool(memo["bounds"][bias].peak <= float(np.finfo(np.float32).max))


def _in_full(bias: ir.Value, last: Sequence[Dim], node: ir.Node, op: Builder) -> Any:
    """Expand a bias to all rows and columns. onnxruntime broadcasts one only along the batch and the heads."""
    if len(op.dims(bias)) == 4 and op.dims(bias)[2:] == tuple(last):
        return bias
    return op.Expand(bias, SizeBuilder(node, op).vector([1, 1, *last]))


def _each_head_once(x: ir.Value, op: Builder) -> ir.Value:
    """The value before its heads were repeated, by a Gather or by an Unsqueeze, an Expand and a Reshape."""
    batch, _, length, size = op.dims(x)
    gather = made_by(x, "Gather")
    if gather and attribute(gather, "axis", 0) in (1, -3) and op.is_constant(gather.inputs[1]):
        source, picks = inputs(gather)[0], op.array(gather.inputs[1])
        count = op.dims(source)[1]
        if isinstance(count, int) and count and np.array_equal(picks, np.repeat(np.arange(count), picks.size // count)):
            return source  # type: ignore[no-any-return]
    expand = (reshape := made_by(x, "Reshape")) and made_by(reshape.inputs[0], "Expand")
    if expand and (spread := made_by(expand.inputs[0], "Reshape", "Unsqueeze")):
        source = inputs(spread)[0]
        if len(dims := op.dims(source)) == 4 and op.dims(expand.inputs[0]) == (batch, dims[1], 1, length, size):
            if dims == (batch, dims[1], length, size) and op.dims(expand.outputs[0])[1] == dims[1]:
                return source  # type: ignore[no-any-return]
    return x


def _is_cache(concat: ir.Node, node: ir.Node) -> bool:
    return len(concat.inputs) == 2 and attribute(concat, "axis") in (2, -2) and concat.graph is node.graph


def is_split_into_heads(x: ir.Value, op: Builder) -> bool:
    """Whether `packed` would only undo the nodes that made it."""
    return (maker := made_by(x, "Transpose")) is not None and permutation(maker, op.facts) == HEADS_FIRST


def packed(x: ir.Value, op: Builder) -> Any:
    """Merge the heads, which gives the axes batch, sequence and features."""
    _, heads, _, size = op.dims(x)
    return op.Reshape(_transposed(x, HEADS_FIRST, op), [0, 0, math.prod(static([heads, size]))])


def unpacked(x: ir.Value, heads: Dim, size: Dim, op: Builder) -> Any:
    """Split the features into heads, which gives the axes batch, heads, sequence and size."""
    return op.Transpose(op.Reshape(x, [0, 0, *static([heads, size])]), perm=HEADS_FIRST)


def with_caches(
    node: ir.Node, found: Attention, result: ir.Value, presents: Sequence[ir.Value]
) -> dict[ir.Value, ir.Value]:
    """What replaces the product and, if there are any, the Concats."""
    return {node.outputs[0]: result} | {old.outputs[0]: new for old, new in zip(found.caches or (), presents)}


class Rotary(NamedTuple):
    """x * cos + (-x₂, x₁) * sin, where x₁ and x₂ are the halves of the last axis."""

    x: ir.Value
    """With the axes batch, heads, sequence and size."""
    cos: ir.Value
    sin: ir.Value
    """Each with the axes batch or 1, sequence, and half the size."""


def match_rotary(node: ir.Node, op: Builder) -> Rotary:
    """Recognise a rotary embedding that ends in the sum `node`, or raise `Unknown`."""
    for straight, turned in both_ways(node):
        if not (first := private_to(straight, "Mul")) or not (second := private_to(turned, "Mul")):
            break
        for (rotated, sin), (x, cos) in itertools.product(both_ways(second), both_ways(first)):
            swap = private_to(rotated, "Concat")
            if swap and _swaps_halves(swap, x, op) and op.dims(node.outputs[0]) == op.dims(x):
                require_smooth_users(node, op)
                return Rotary(x, _half_table(cos, x, op), _half_table(sin, x, op))
    raise Unknown("it does not add a product to one with the halves swapped")


def _swaps_halves(concat: ir.Node, x: ir.Value, op: Builder) -> bool:
    negation = private_to(concat.inputs[0], "Neg")
    if not negation or len(concat.inputs) != 2 or len(op.dims(x)) != 4 or attribute(concat, "axis") not in (3, -1):
        return False
    (size,) = static(op.dims(x)[3:])
    parts = [_part_of(x, each, op) for each in (concat.inputs[1], negation.inputs[0])]
    return op.dtype(x) == ir.DataType.FLOAT and size % 2 == 0 and parts == [range(size // 2), range(size // 2, size)]


def _part_of(x: ir.Value, part: ir.Value | None, op: Builder) -> range | None:
    """The stretch of the last axis that a Slice or a Split takes."""
    if part is None or not (cut := made_by(part, "Slice", "Split")) or cut.inputs[0] is not x:
        return None
    if cut.op_type == "Slice":
        cuts = slices(cut, op.facts)
        return static_slice(*static([*cuts[3], op.dims(x)[3]])) if cuts.keys() == {3} else None
    lengths = static([op.dims(each)[3] for each in cut.outputs[: (part.index() or 0) + 1]])
    return range(sum(lengths[:-1]), sum(lengths)) if attribute(cut, "axis", 0) in (3, -1) else None


def _half_table(table: ir.Value, x: ir.Value, op: Builder) -> Any:
    """Take half of a table of angles, one for each pair. Its halves must be known to be equal."""
    batch, _, length, size = op.dims(x)
    dims, (half,) = (1,) * (4 - len(op.dims(table))) + op.dims(table), static([size])
    if dims not in ((1, 1, length, size), (batch, 1, length, size)) or not _has_equal_halves(table, half // 2, op):
        raise Unknown("its table differs between the heads or between the halves")
    first = op.Slice(table, starts=[0], ends=[half // 2], axes=[-1])
    rank = len(op.dims(table))
    if rank == 4:
        return op.Squeeze(first, axes=[1])
    return op.Unsqueeze(first, axes=list(range(3 - rank))) if rank < 3 else first


def _has_equal_halves(table: ir.Value | None, half: int, op: Builder) -> bool:
    if op.dims(table)[-1:] != (2 * half,):
        return False
    if op.is_constant(table):
        return np.array_equal(op.array(table)[..., :half], op.array(table)[..., half:])
    if (maker := made_by(table, "Concat")) and attribute(maker, "axis") in (-1, len(op.dims(table)) - 1):
        return len(maker.inputs) == 2 and maker.inputs[0] is maker.inputs[1]
    if maker := made_by(table, "Mul"):
        return any(scalar(b, op, beside=a) is not None and _has_equal_halves(a, half, op) for a, b in both_ways(maker))
    if maker := made_by(table, "Slice"):
        return len(op.dims(table)) - 1 not in slices(maker, op.facts) and _has_equal_halves(maker.inputs[0], half, op)
    maker = made_by(table, "Cast", "Cos", "Expand", "Gather", "Reshape", "Sin", "Squeeze", "Unsqueeze")
    if maker and maker.op_type == "Gather" and (attribute(maker, "axis", 0) + 1) % len(op.dims(maker.inputs[0])) == 0:
        return False  # it picks along the last axis
    return maker is not None and _has_equal_halves(maker.inputs[0], half, op)
