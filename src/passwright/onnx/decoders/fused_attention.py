"""Attention ops as plain ones, so that their cache, their positions and their Softmax can be seen."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import use_count
from passwright.onnx.io.runtime_traits import window_counts_own_token
from passwright.onnx.lowering.layers.fused import rotary_products, rotated
from passwright.onnx.lowering.spec_bodies import function_body
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import made_by
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rules.attention_match import HEADS_FIRST, unpacked

_UNOPENED_INPUTS = {
    **dict.fromkeys((12, 13), "a quantised cache"),
    **dict.fromkeys((14, 15), "norms inside the op"),
    16: "a count of new tokens for each row",
}


@rule("Attention")
def open_standard_attention(node: ir.Node, op: Builder) -> Replacement:
    """Attention is the body that the standard gives it."""
    return function_body(node, op)


@rule("RotaryEmbedding", "com.microsoft:RotaryEmbedding")
def open_rotary_with_chosen_tables(node: ir.Node, op: Builder) -> Replacement:
    """A rotary embedding whose tables an If picks is products with their rows, which follow the position alone."""
    if not any(made_by(value, "If") for value in node.inputs[1:]):
        return None
    return rotary_products(node, op) if node.domain else function_body(node, op)


@rule("com.microsoft:GroupQueryAttention")
def open_grouped_attention(node: ir.Node, op: Builder) -> Replacement:
    """GroupQueryAttention, where no row is padded, is causal attention on Concat(past, new)."""
    query, key, value, past_key, past_value = (optional_input(node, at) for at in range(5))
    if obstacle_to_opening(node) or past_key is None or past_value is None:
        return None
    heads, groups = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    size = static(op.dims(query)[2:])[0] // (heads if key else heads + 2 * groups)
    if key is None:
        query, key, value = op.Split(query, split=[size * n for n in (heads, groups, groups)], axis=2, outputs=3)
    slots, is_open = _slots(past_key, query, _window(node), op)
    query, key, value = (_by_head(each, size, op) for each in (query, key, value))
    if attribute(node, "do_rotary", 0):
        positions = slots if (given := optional_input(node, 9)) is None else op.Unsqueeze(given, axes=[1])
        cos, sin = (op.Gather(table, positions) for table in node.inputs[7:9])
        is_interleaved = bool(attribute(node, "rotary_interleaved", 0))
        query, key = (rotated(each, cos, sin, op, is_interleaved=is_interleaved) for each in (query, key))
    keys, values = op.Concat(past_key, key, axis=2), op.Concat(past_value, value, axis=2)
    group_of_head = np.arange(heads) * groups // heads
    shared = [each if heads == groups else op.Gather(each, group_of_head, axis=1) for each in (keys, values)]
    scores = _scores(query, shared[0], size, node, op)
    if cap := attribute(node, "softcap", 0):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    if (bias := optional_input(node, 10)) is not None:
        scores = op.Add(scores, bias)
    if attribute(node, "causal", 1):
        scores = op.Add(scores, closing(is_open, op.dtype(query), op))
    shares = _shares_beside_sinks(scores, query, node, op)
    return [_mixed(shares, shared[1], heads * size, op), keys, values, None][: len(node.outputs)]


@rule("com.microsoft:MultiHeadAttention")
def open_multi_head_attention(node: ir.Node, op: Builder) -> Replacement:
    """MultiHeadAttention with a past is attention on Concat(past, new)."""
    query, key, value, bias, mask, added, past_key, past_value, length = (optional_input(node, at) for at in range(9))
    if not (key and value and past_key and past_value) or bias or length or _shows_scores(node):
        return None
    if len(op.dims(key)) != 3 or (mask is not None and len(op.dims(mask)) != 2):
        return None
    size, value_size = (static(op.dims(each)[2:])[0] // attribute(node, "num_heads") for each in (query, value))
    keys = op.Concat(past_key, _by_head(key, size, op), axis=2)
    values = op.Concat(past_value, _by_head(value, value_size, op), axis=2)
    scores = _scores(_by_head(query, size, op), keys, size, node, op)
    if added is not None:
        scores = op.Add(scores, added)
    if mask is not None:
        scores = op.Add(scores, closing(op.Greater(op.Unsqueeze(mask, axes=[1, 2]), 0), op.dtype(query), op))
    if attribute(node, "unidirectional", 0):
        scores = op.Add(scores, closing(_slots(past_key, query, -1, op)[1], op.dtype(query), op))
    shares = op.Softmax(scores, axis=3)
    return [_mixed(shares, values, static(op.dims(value)[2:])[0], op), keys, values, None][: len(node.outputs)]


def obstacle_to_opening(grouped: ir.Node) -> str | None:
    """Say what a GroupQueryAttention does that the plain ops here don't."""
    if attribute(grouped, "sliding_window_cache", 0):
        return (
            "keeps only a window of its cache; give onnxruntime's model builder --extra_options windowed_kv_cache=false"
        )
    for position, feature in _UNOPENED_INPUTS.items():
        if optional_input(grouped, position) is not None:
            return f"has {feature}; export the model without that"
    if any(grouped.inputs[max(_UNOPENED_INPUTS) + 1 :]):
        return "has an input that passwright does not know"
    return "gives out its scores; export the model without that" if _shows_scores(grouped) else None


def closing(is_open: Any, dtype: ir.DataType, op: Builder) -> Any:
    """What to add to scores so that only the open ones count. Several such terms still have a finite sum."""
    return op.Where(is_open, op.constant(0, dtype), op.constant(dtype.min / 4, dtype))


def _shows_scores(node: ir.Node) -> bool:
    return any(map(use_count, node.outputs[3:]))


def _by_head(value: Any, size: int, op: Builder) -> Any:
    return unpacked(value, static(op.dims(value)[2:])[0] // size, size, op)


def _window(node: ir.Node) -> int:
    """Count the entries that a token sees on the installed onnxruntime, with its own. It is not positive for all."""
    size: int = attribute(node, "local_window_size", -1)
    return size + 1 if size > 0 and not window_counts_own_token() else size


def _slots(past: ir.Value, query: Any, window: int, op: Builder) -> tuple[Any, Any]:
    """The places of the new tokens in the cache, and which entries each of them may see."""
    start = op.Gather(op.Shape(past), op.constant(2))
    end = op.Add(start, op.Gather(op.Shape(query), op.constant(1)))
    slots = op.Range(start, end, 1)
    distance = op.Sub(op.Unsqueeze(slots, axes=[1]), op.Range(0, end, 1))
    is_earlier = op.Greater(distance, -1)
    return slots, op.And(is_earlier, op.Less(distance, window)) if window > 0 else is_earlier


def _scores(query: Any, keys: Any, size: int, node: ir.Node, op: Builder) -> Any:
    scale = attribute(node, "scale") or 1 / math.sqrt(size)
    return op.MatMul(op.Mul(query, scale), op.Transpose(keys, perm=[0, 1, 3, 2]))


def _shares_beside_sinks(scores: Any, query: Any, node: ir.Node, op: Builder) -> Any:
    """Build the Softmax. A head's sink is one more score, whose share goes to no value. A smooth Softmax's is 0."""
    sinks = optional_input(node, 11)
    if sinks is None and attribute(node, "smooth_softmax", 0) != 1:
        return op.Softmax(scores, axis=3)
    sinks = op.constant(0, op.dtype(query)) if sinks is None else op.Reshape(sinks, [-1, 1, 1])
    one_column = op.Concat(op.Slice(op.Shape(query), starts=[0], ends=[3]), [1], axis=0)
    shares = op.Softmax(op.Concat(scores, op.Expand(sinks, one_column), axis=3), axis=3)
    return op.Slice(shares, starts=[0], ends=[-1], axes=[3])


def _mixed(shares: Any, values: Any, width: int, op: Builder) -> Any:
    return op.Reshape(op.Transpose(op.MatMul(shares, values), perm=HEADS_FIRST), [0, 0, width])
