"""Attention and matrix products, in the plainer ops that most backends have."""

import math
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.graph.nodes import argument, layout, op_of, value_of
from passwright.fx.lowering.shapes import reshaped
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import lowering_rule


@lowering_rule("aten.matmul.default")
def matmul_as_bmm(node: Node, op: Builder) -> Any:
    """A product of two equal batches of matrices is a bmm, with the batch on one axis."""
    a, b = (value_of(each) for each in node.args)  # type: ignore[arg-type]
    if a is None or b is None or min(a.dim(), b.dim()) < 3 or layout(a.shape[:-2]) != layout(b.shape[:-2]):
        return None
    stacks = (reshaped(x, [math.prod(a.shape[:-2]), *v.shape[-2:]], op) for x, v in zip(node.args, (a, b)))
    return reshaped(op.bmm(*stacks), value_of(node).shape, op)


@lowering_rule("aten.scaled_dot_product_attention.default")
def attention_as_products(node: Node, op: Builder) -> Any:
    """attention(q, k, v) = softmax(scale * q @ k.T + mask) @ v, and zeros for a query that may see no key."""
    operands: Any = node.args[:3]
    query, key, value = map(value_of, operands)
    if query is None or query.dtype != torch.float32 or not behaviour_of(node).pure:
        return None
    size, lengths = query.shape[-1], (query.shape[-2], key.shape[-2])
    if not isinstance(size, int) or not query.dim() == key.dim() == value.dim() >= 3:
        return None
    mask, scale = argument(node, "attn_mask"), argument(node, "scale")
    if argument(node, "is_causal"):
        if not all(isinstance(each, int) for each in lengths):
            return None
        mask = op.constant(torch.ones(lengths, dtype=torch.bool, device=query.device).tril())

    def for_each_key_head(x: Node, columns: Any) -> Node:
        """The query heads that share a key become further rows of one head."""
        if not argument(node, "enable_gqa"):
            return x
        return reshaped(x, [*key.shape[:-2], query.shape[-3] // key.shape[-3] * lengths[0], columns], op)

    def for_each_query_head(x: Node, columns: Any) -> Node:
        return reshaped(x, [*query.shape[:-1], columns], op) if argument(node, "enable_gqa") else x

    scaled = op.mul.Tensor(operands[0], size**-0.5 if scale is None else scale)
    scores = op.matmul(for_each_key_head(scaled, size), op.permute(operands[1], [*range(key.dim() - 2), -1, -2]))
    scores, sees_any = for_each_query_head(scores, lengths[1]), None
    if mask is not None:
        bias, sees_any = _bias(mask, op)
        scores = op.add.Tensor(scores, bias)
    shares = for_each_key_head(op.softmax.int(scores, -1), lengths[1])
    result = for_each_query_head(op.matmul(shares, operands[2]), value.shape[-1])
    return _laid_out_like(result if sees_any is None else op.mul.Tensor(result, sees_any), value_of(node), op)


def _bias(mask: Node, op: Builder) -> tuple[Node, Node | None]:
    """What a mask adds to the scores, with its closed rows opened, and for each row 1 if it was open, else 0."""
    while op_of(mask) is torch.ops.aten.expand.default:  # the sum broadcasts by itself
        mask = mask.all_input_nodes[0]
    if (known := op.tensor(mask)) is None:
        is_bool = value_of(mask).dtype == torch.bool
        is_open = op.any.dim(mask if is_bool else op.ne.Scalar(mask, -math.inf), -1, True)
        zero, one, closed = (
            op.constant(torch.tensor(each, device=value_of(mask).device)) for each in (0.0, 1.0, -math.inf)
        )
        bias = op.where.self(mask, zero, closed) if is_bool else mask
        return op.where.self(is_open, bias, zero), op.where.self(is_open, one, zero)
    added = torch.where(known, 0.0, -math.inf) if known.dtype == torch.bool else known
    rows = (added != -math.inf).any(-1, keepdim=True)
    return op.constant(added.where(rows, 0)), None if rows.all() else op.constant(rows.float())


def _laid_out_like(result: Node, wanted: torch.Tensor, op: Builder) -> Node:
    """torch's kernel puts the heads inside the sequence in memory, and a later view may rely on that."""
    if wanted.dim() != 4 or wanted.is_contiguous() or not wanted.transpose(1, 2).is_contiguous():
        return result
    swap = [0, 2, 1, 3]
    batch, heads, rows, size = wanted.shape
    packed = reshaped(op.permute(result, swap), [batch, rows, heads * size], op)
    return op.permute(reshaped(packed, [batch, rows, heads, size], op), swap)  # type: ignore[no-any-return]
