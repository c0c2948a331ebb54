"""Attention and rotary embeddings as the standard ops of opset 23."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.facts import NON_EMPTY
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.size_builder import SizeBuilder
from passwright.onnx.rules.attention_match import (
    is_split_into_heads,
    match_attention,
    match_rotary,
    packed,
    unpacked,
    with_caches,
)
from passwright.passes.errors import Unknown

_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


@rule("MatMul")
def fuse_attention(node: ir.Node, op: Builder) -> Replacement:
    """Softmax(scale * Q Kᵀ + masks and biases) V = Attention(Q, K, V), with head groups and a cache, from opset 23."""
    if op.opset < 23:
        return None
    found = match_attention(node, op)
    may_be_empty = any(sizes.least(dim) < 1 for each in found[:3] for dim in op.dims(each))
    if may_be_empty and not op.facts.model.meta.get(NON_EMPTY):
        raise Unknown("onnxruntime's Attention refuses an empty batch or sequence; fix the sizes, or pass --non-empty")
    operands, heads = found[:3], [op.dims(each)[1] for each in found[:2]]
    # onnxruntime reads the lowest float as -inf, and gives zeros for a row of it where the graph gave a mean.
    bias = found.bias and op.Mul(found.bias, _JUST_BELOW_ONE)
    rest = [bias, *(inputs(cache)[0] for cache in found.caches or ())]
    options: dict[str, object] = {"scale": found.scale, "outputs": 3 if found.caches else 1}
    if is_packed := all(is_split_into_heads(each, op) for each in operands):
        operands = tuple(packed(each, op) for each in operands)
        options |= {"q_num_heads": heads[0], "kv_num_heads": heads[1]}
    op.Attention(*operands, *rest, **options)
    result, *presents = op.built[-1].outputs
    result = unpacked(result, heads[0], op.dims(found.value)[3], op) if is_packed else result
    if found.closed_rows == "nan":  # the op gives zeros there, and -inf * 0 brings the NaN back
        result = op.Add(result, op.Mul(op.ReduceMax(found.bias, axes=[-1]), 0))
    return with_caches(node, found, result, presents)


fuse_attention.is_fusion = fuse_attention.needs_elements = True


@rule("Add")
def fuse_rotary_embedding(node: ir.Node, op: Builder) -> Replacement:
    """x * cos + (-x₂, x₁) * sin = RotaryEmbedding(x), where x₁ and x₂ are the halves of each head, from opset 23."""
    if op.opset < 23:
        return None
    x, *tables = match_rotary(node, op)
    batch, heads, _, size = op.dims(x)
    tables = [
        t if op.dims(t)[0] == batch else op.Expand(t, SizeBuilder(node, op).vector([batch, 1, 1])) for t in tables
    ]
    if not is_split_into_heads(x, op):
        return op.RotaryEmbedding(x, *tables)
    return unpacked(op.RotaryEmbedding(packed(x, op), *tables, num_heads=heads), heads, size, op)


fuse_rotary_embedding.is_fusion = True
