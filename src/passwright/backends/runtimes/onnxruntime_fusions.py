"""Fusions into onnxruntime's own ops, and others that are faster only on some models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import reduced_axes
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph import weights
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by, uniform
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.rounding import require_smooth_users
from passwright.onnx.rewriting.size_builder import SizeBuilder
from passwright.onnx.rules.attention_match import (
    Attention,
    match_attention,
    match_rotary,
    packed,
    unpacked,
    with_caches,
)
from passwright.passes.rules import Rule

_OWN = "com.microsoft"
_INT32 = ir.DataType.INT32
_SWAPS_GROUPS = [0, 1, 3, 2, 4]


@rule("MatMul")
def native_attention(node: ir.Node, op: Builder) -> Replacement:
    """Attention is MultiHeadAttention, or GroupQueryAttention where query heads share a key and that takes them."""
    found, sizes = match_attention(node, op), SizeBuilder(node, op)
    fuse = _grouped_query if _suits_grouped_kernel(found, op) else _multi_head
    result, *presents = fuse(found, sizes, op)
    if found.closed_rows == "zeros":
        result = op.Where(op.IsNaN(result), 0, result)
    return with_caches(node, found, unpacked(result, op.dims(found.query)[1], op.dims(found.value)[3], op), presents)


def _suits_grouped_kernel(found: Attention, op: Builder) -> bool:
    """Whether GroupQueryAttention fits: self-attention, a head size that 8 divides, one row or token after a past."""
    query, key, value = map(op.dims, found[:3])
    fits = query[1] != key[1] and query[2:] == key[2:] == value[2:] and static(query[3:])[0] % 8 == 0
    return fits and (not found.caches or 1 in (query[0], query[2]))


def _grouped_query(found: Attention, sizes: SizeBuilder, op: Builder) -> Any:
    """Build GroupQueryAttention with every position visible, so that only the graph's own mask hides any."""
    (batch, heads, _, _), key_heads = op.dims(found.query), op.dims(found.key)[1]
    total = op.Cast(sizes.vector([op.dims(found.caches[0].outputs[0] if found.caches else found.key)[2]]), to=_INT32)
    lengths = op.Expand(op.Sub(total, 1), sizes.vector([batch])), op.Squeeze(total, axes=[0])
    operands = [*(packed(each, op) for each in found[:3]), *_pasts(found), *lengths, None, None, None, found.bias]
    options = {"num_heads": heads, "kv_num_heads": key_heads, "scale": found.scale, "causal": 0}
    return op.GroupQueryAttention(*operands, outputs=3, domain=_OWN, **options)


def _multi_head(found: Attention, sizes: SizeBuilder, op: Builder) -> Any:
    """Build MultiHeadAttention. Query heads that share a key become rows of one head, so no key is copied."""
    (heads, size), (key_heads, value_size) = (static(op.dims(each)[1::2]) for each in (found.query, found.value))
    (query, key, value), bias, group = (packed(each, op) for each in found[:3]), found.bias, heads // key_heads
    rows = op.dims(found.query)[2]
    if group > 1:
        query = op.Transpose(op.Reshape(query, [0, 0, key_heads, group, size]), perm=_SWAPS_GROUPS)
        query = op.Reshape(query, [0, -1, key_heads * size])
    if group > 1 and bias is not None:
        bias_heads, columns = op.dims(bias)[1::2]
        if bias_heads == 1:
            bias = op.Expand(op.Unsqueeze(bias, axes=[3]), [group, 1])
        else:
            bias = op.Reshape(bias, sizes.vector([0, key_heads, group, rows, columns]))
            bias = op.Transpose(bias, perm=_SWAPS_GROUPS)
        bias = op.Reshape(bias, sizes.vector([0, 0, -1, columns]))
    operands = query, key, value, None, None, bias, *_pasts(found)
    count = 3 if found.caches else 1
    op.MultiHeadAttention(*operands, outputs=count, num_heads=key_heads, scale=found.scale, domain=_OWN)
    result, *presents = op.built[-1].outputs
    if group > 1:
        result = op.Reshape(result, sizes.vector([0, rows, group, key_heads, value_size]))
        result = op.Reshape(op.Transpose(result, perm=_SWAPS_GROUPS), [0, 0, heads * value_size])
    return result, *presents


def _pasts(found: Attention) -> list[ir.Value | None]:
    return [cache.inputs[0] for cache in found.caches] if found.caches else [None, None]


@rule("Add")
def native_rotary_embedding(node: ir.Node, op: Builder) -> Replacement:
    """A rotary embedding is RotaryEmbedding, with the graph's tables as its cache and their rows as its positions."""
    x, *tables = match_rotary(node, op)
    (_, heads, length, size), rows = op.dims(x), op.dims(tables[0])[0]
    if op.dims(tables[1])[0] != rows:
        return None
    positions, sizes = op.constant([0]), SizeBuilder(node, op)
    if rows != 1:
        count = op.Squeeze(sizes.vector([rows * length]), axes=[0])
        positions = op.Reshape(op.Range(op.constant(0), count, op.constant(1)), sizes.vector([rows, length]))
    caches = (op.Flatten(table, axis=2) for table in tables)
    turned = op.RotaryEmbedding(packed(x, op), positions, *caches, num_heads=heads, domain=_OWN)
    return unpacked(turned, heads, size, op)


@rule("Div(x, Sqrt(Add(mean := ReduceMean(square, ..., keepdims=1), epsilon := number)))")
def native_rms_norm(
    node: ir.Node, op: Builder, x: ir.Value, mean: ir.Node, square: ir.Value, epsilon: float
) -> Replacement:
    """x / Sqrt(mean(x²) + ε) along the last axis is SimplifiedLayerNormalization.

    onnxruntime fuses this by itself only where a weight follows, so such a norm is left to it.
    """
    if not (power := made_by(square, "Mul", "Pow")) or power.inputs[0] is not x:
        return None
    if not (power.inputs[1] is x if power.op_type == "Mul" else uniform(power.inputs[1], op) == 2):
        return None
    products = (user for user in node.outputs[0].consumers() if is_standard(user, "Mul"))
    is_weighted, dims = any(op.is_constant(each) for user in products for each in user.inputs), op.dims(x)
    if is_weighted or op.dtype(x) != ir.DataType.FLOAT or reduced_axes(mean, op.facts) != [len(dims) - 1]:
        return None
    require_smooth_users(node, op)
    ones = np.ones(static(dims[-1:]), np.float32)
    return op.SimplifiedLayerNormalization(x, ones, axis=-1, epsilon=float(epsilon))


@rule("MatMul")
def merge_projections(node: ir.Node, op: Builder) -> Replacement:
    """MatMuls of one input by constant matrices are one MatMul and a Split."""
    x = inputs(node)[0]
    products = (user for user in x.consumers() if is_standard(user, "MatMul") and user.graph is node.graph)
    siblings = [user for user in products if op.is_constant(user.inputs[1]) and len(op.dims(user.inputs[1])) == 2]
    is_first = node in siblings and all(user is node or op.precedes(node.outputs[0], user) for user in siblings)
    if not is_first or len(siblings) < 2:
        return None
    require_smooth_users(node, op)
    matrices = [tensor for user in siblings if (tensor := op.facts.tensor(user.inputs[1]))]
    widths = [each.shape.numpy()[1] for each in matrices]
    shape = matrices[0].shape.numpy()[0], sum(widths)
    joined = weights.derived(lambda *arrays: np.hstack(arrays), matrices, matrices[0].dtype, shape)
    parts = op.Split(op.MatMul(x, op.constant(joined)), split=widths, axis=-1, outputs=len(siblings))
    return {user.outputs[0]: part for user, part in zip(siblings, parts)}


@rule("Add")
def sum_before_norm(node: ir.Node, op: Builder) -> Replacement:
    """a + b, of one shape and read by a LayerNormalization, is Sum(a, b).

    onnxruntime would make the Add and the norm a SkipLayerNormalization, which on the CPU is several times slower.
    """
    a, b = inputs(node)
    is_normalised = any(is_standard(user, "LayerNormalization") for user in node.outputs[0].consumers())
    if not is_normalised or op.dtype(a) != ir.DataType.FLOAT or op.dims(a) != op.dims(b):
        return None
    return op.Sum(a, b)


native_attention.is_fusion = native_rotary_embedding.is_fusion = True
native_attention.needs_elements = native_rotary_embedding.needs_elements = True

KINDS: Mapping[str, Sequence[Rule]] = {
    "attention": [native_rotary_embedding, native_attention],
    "norms": [native_rms_norm],
    "merged projections": [merge_projections],
    "sums before norms": [sum_before_norm],
}
