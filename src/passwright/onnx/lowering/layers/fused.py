"""The fused ops of onnxruntime's own domain, as its optimisers write them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import static
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import use_count
from passwright.onnx.lowering.arithmetic import gelu_formula
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.layers.norms import normalised
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs
from passwright.passes.errors import Unknown

_MASK_FILL = -10000.0


def _in_domain(*op_types: str) -> list[str]:
    return [f"com.microsoft:{op_type}" for op_type in op_types]


def _plus(x: ir.Value, bias: ir.Value | None, op: Builder) -> Any:
    return x if bias is None else op.Add(x, bias)


@lowering_rule(*_in_domain("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), rounds=True)
def fused_gelu_as_formula(node: ir.Node, op: Builder) -> Replacement:
    """BiasGelu and FastGelu are an Add and a Gelu, and QuickGelu(x) = x * Sigmoid(alpha * x)."""
    x = _plus(operands(node, op, FLOAT32)[0], optional_input(node, 1), op)
    if node.op_type == "QuickGelu":
        return op.Mul(x, op.Sigmoid(op.Mul(x, attribute(node, "alpha", 1.702))))
    if node.op_type == "BiasGelu" and op.opset < 20:
        return op.Gelu(x, domain=node.domain)
    if op.opset >= 20:
        return op.Gelu(x, approximate="tanh" if node.op_type == "FastGelu" else None)
    return gelu_formula(x, op, by_tanh=node.op_type == "FastGelu")


def _layer_norm(x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float, op: Builder) -> Any:
    if op.opset >= 17:
        return op.LayerNormalization(x, scale, bias, epsilon=epsilon)
    return _plus(op.Mul(normalised(x, [len(op.dims(x)) - 1], epsilon, op), scale), bias, op)


@lowering_rule(*_in_domain("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), rounds=True)
def skip_norm_as_add_and_norm(node: ir.Node, op: Builder) -> Replacement:
    """SkipLayerNormalization, also the simplified one, is an Add and a normalisation."""
    x, skip, scale, *_ = operands(node, op, FLOAT32)
    epsilon, is_centred = attribute(node, "epsilon", 1e-12), node.op_type == "SkipLayerNormalization"
    total = _plus(op.Add(x, skip), optional_input(node, 4 if is_centred else 3), op)
    if any(map(use_count, node.outputs[1:3])) or op.dims(total) != op.dims(x):
        return None
    if is_centred:
        normal = _layer_norm(total, scale, optional_input(node, 3), epsilon, op)
    else:
        normal = op.Mul(normalised(total, [len(op.dims(x)) - 1], epsilon, op, centred=False), scale)
    return [normal, None, None, total][: len(node.outputs)]


@lowering_rule(*_in_domain("EmbedLayerNormalization"), rounds=True)
def embed_norm_as_gathers(node: ir.Node, op: Builder) -> Replacement:
    """EmbedLayerNormalization is the normalised sum of its tables' rows. It also counts the open positions."""
    ids, segment_ids, words, positions, segments, scale, bias, *_ = inputs(node)
    (batch, length), mask = op.dims(ids), optional_input(node, 7)
    if op.dtype(words) not in FLOAT32:
        return None
    position_ids = optional_input(node, 8) or np.arange(static([length])[0])
    total = op.Add(op.Gather(words, ids), op.Gather(positions, position_ids))
    total = _plus(total, segment_ids and op.Gather(segments, segment_ids), op)
    counts = op.ReduceSum(mask, axes=[1], keepdims=0) if mask else op.constant(np.zeros(static([batch]), np.int32))
    normal = _layer_norm(total, scale, bias, attribute(node, "epsilon", 1e-12), op)
    return [normal, counts, total][: len(node.outputs)]


def rotated(x: ir.Value, cos: ir.Value, sin: ir.Value, op: Builder, *, is_interleaved: bool) -> Any:
    """Pairs of channels, each turned by its angle. They are neighbours, or else one from each half of those turned."""
    size, half = static([op.dims(x)[-1], op.dims(cos)[-1]])
    pairs = np.arange(2 * half).reshape(half, 2).T if is_interleaved else np.arange(2 * half).reshape(2, half)
    if is_interleaved:
        first, second = (op.Gather(x, each, axis=-1) for each in pairs)
    else:
        first, second = (op.Slice(x, starts=[at], ends=[at + half], axes=[3]) for at in (0, half))
    parts = [op.Sub(op.Mul(first, cos), op.Mul(second, sin)), op.Add(op.Mul(second, cos), op.Mul(first, sin))]
    if size > 2 * half:
        parts.append(op.Slice(x, starts=[2 * half], ends=[size], axes=[3]))
    turned = op.Concat(*parts, axis=3)
    return op.Gather(turned, np.argsort([*pairs.flat, *range(2 * half, size)]), axis=3) if is_interleaved else turned


@lowering_rule(*_in_domain("RotaryEmbedding"), rounds=True)
def fused_rotary_as_products(node: ir.Node, op: Builder) -> Replacement:
    """RotaryEmbedding is (x₁ cos - x₂ sin, x₂ cos + x₁ sin) for each head, with the tables' rows at its positions."""
    operands(node, op, FLOAT32)
    return rotary_products(node, op)


def rotary_products(node: ir.Node, op: Builder) -> Replacement:
    """Build onnxruntime's RotaryEmbedding from plain ops, for any float dtype."""
    x, positions, *tables = inputs(node)
    dims, heads = op.dims(x), attribute(node, "num_heads", 0)
    turned = attribute(node, "rotary_embedding_dim", 0) or 2 * static(op.dims(tables[0])[1:])[0]
    if len(op.dims(positions)) != 2 or attribute(node, "is_packed_batching", 0) or turned != 2 * op.dims(tables[0])[1]:
        return None
    if len(dims) == 3:
        size = static(dims[2:])[0] // heads if heads else turned
        x = reshape_to(x, [*dims[:2], static(dims[2:])[0] // size, size], node, op)
    cos, sin = (op.Unsqueeze(op.Gather(table, positions), axes=[2 if len(dims) == 3 else 1]) for table in tables)
    result = rotated(x, cos, sin, op, is_interleaved=bool(attribute(node, "interleaved", 0)))
    return reshape_to(result, dims, node, op) if len(dims) == 3 else result


@lowering_rule(*_in_domain("FusedMatMul"), rounds=True)
def fused_matmul_as_matmul(node: ir.Node, op: Builder) -> Replacement:
    """FusedMatMul(a, b) = alpha * MatMul(a, b), after its Transposes."""

    def transposed(value: ir.Value, side: str) -> Any:
        order = list(range(len(op.dims(value))))
        if len(order) > 2 and attribute(node, f"transBatch{side}", 0):
            order = [*order[1:-1], 0, order[-1]]
        if len(order) > 1 and attribute(node, f"trans{side}", 0):
            order[-2:] = order[-1], order[-2]
        return value if order == sorted(order) else op.Transpose(value, perm=order)

    product = op.MatMul(*map(transposed, operands(node, op, FLOAT32), "AB"))
    return op.Mul(product, attribute(node, "alpha", 1.0))


@lowering_rule(*_in_domain("FusedConv", "FusedGemm"), rounds=True, spreads_nans=True)
def fused_activation_as_two_ops(node: ir.Node, op: Builder) -> Replacement:
    """FusedConv and FusedGemm are a Conv or a Gemm, and an activation."""
    activation = attribute(node, "activation")
    own: dict[str, Any] = {name: each for name, each in node.attributes.items() if not name.startswith("activation")}
    linear = op.build(node.op_type.removeprefix("Fused"), *operands(node, op, FLOAT32)[:3], **own)
    settings = attribute(node, "activation_params") or [attribute(node, f"activation_{n}") for n in ("alpha", "beta")]
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    if activation not in ("Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"):
        return None
    return op.build(activation, _plus(linear, optional_input(node, 3), op), **dict(zip(names, settings)))


@lowering_rule(*_in_domain("Attention", "MultiHeadAttention"), rounds=True, spreads_nans=True)
def fused_attention_as_matmuls(node: ir.Node, op: Builder) -> Replacement:
    """Attention and MultiHeadAttention, without a cache, are Softmax(scale * Q Kᵀ + masks) V for each head."""
    is_packed, heads = node.op_type == "Attention", attribute(node, "num_heads")
    mask, past, bias = (optional_input(node, at) for at in ((3, 4, 5) if is_packed else (4, 6, 5)))
    if past or attribute(node, "do_rotary", 0) or any(map(use_count, node.outputs[1:])):
        return None

    def by_head(value: ir.Value, perm: Sequence[int]) -> Any:
        batch, length, width = op.dims(value)
        return op.Transpose(reshape_to(value, [batch, length, heads, static([width])[0] // heads], node, op), perm=perm)

    query, key, value = _projected(node, op) if is_packed else _with_biases(node, op)
    scale = attribute(node, "scale") or math.sqrt(heads / static(op.dims(query)[2:])[0])
    scores = _plus(op.Mul(op.MatMul(by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1])), scale), bias, op)
    if mask is not None:
        fill = attribute(node, "mask_filter_value", _MASK_FILL)
        scores = op.Add(scores, op.Where(_open_keys(mask, op.dims(key), op), np.float32(0), np.float32(fill)))
    if attribute(node, "unidirectional", 0):
        earlier = np.tri(*static([op.dims(query)[1], op.dims(key)[1]]), dtype=np.bool_)
        scores = op.Where(earlier, scores, np.finfo(np.float32).min)
    mixed = op.Transpose(op.MatMul(op.Softmax(scores, axis=3), by_head(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return reshape_to(mixed, [*op.dims(query)[:2], op.dims(value)[2]], node, op)


def _projected(node: ir.Node, op: Builder) -> list[ir.Value]:
    x, weight, *_ = operands(node, op, FLOAT32)
    widths = attribute(node, "qkv_hidden_sizes") or [static(op.dims(weight))[1] // 3] * 3
    packed = _plus(op.MatMul(x, weight), optional_input(node, 2), op)
    return list(op.Split(packed, split=list(widths), axis=2, outputs=3))


def _with_biases(node: ir.Node, op: Builder) -> list[ir.Value]:
    parts, bias = list(operands(node, op, FLOAT32)[:3]), optional_input(node, 3)
    if len(parts) < 3 or any(len(op.dims(part)) != 3 for part in parts):
        raise Unknown("its operands are packed, or split into heads")
    ends = list(itertools.accumulate(static([op.dims(part)[2] for part in parts])))
    return parts if bias is None else list(map(op.Add, parts, np.split(op.array(bias), ends[:2])))


def _open_keys(mask: ir.Value, key_dims: Sequence[Dim], op: Builder) -> Any:
    """Which keys each query may see, from a mask of lengths, of keys, or of both queries and keys."""
    dims = op.dims(mask)
    if dims == (key_dims[0],):
        return op.Greater(op.Unsqueeze(mask, axes=[1, 2, 3]), np.arange(static(key_dims[1:2])[0], dtype=np.int32))
    if len(dims) not in (2, 3):
        raise Unknown("its mask holds where each sequence starts")
    return op.Greater(op.Unsqueeze(mask, axes=[1, 2] if len(dims) == 2 else [1]), 0)
