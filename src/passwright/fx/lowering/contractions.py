"""Attention and matrix products, in the plainer ops that most backends have."""

import math
from typing import Any, cast

import torch
from torch.fx import Node

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.graph.nodes import argument, layout, op_of, value_of
from passwright.fx.lowering.shapes import reshaped
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import lowering_rule
from passwright.fx.rewriting.sizes import size_from_inputs
from passwright.passes.errors import Unknown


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
    query, key, value = _attention_operands(node)
    size, lengths, mask = query.shape[-1], (query.shape[-2], key.shape[-2]), _mask_of(node, op)

    def for_each_key_head(x: Node, columns: Any) -> Node:
        """The query heads that share a key become further rows of one head."""
        if not argument(node, "enable_gqa"):
            return x
        return reshaped(x, [*key.shape[:-2], query.shape[-3] // key.shape[-3] * lengths[0], columns], op)

    def for_each_query_head(x: Node, columns: Any) -> Node:
        return reshaped(x, [*query.shape[:-1], columns], op) if argument(node, "enable_gqa") else x

    scaled = _scaled_query(node, op)
    scores = op.matmul(for_each_key_head(scaled, size), op.permute(operands[1], [*range(key.dim() - 2), -1, -2]))
    scores, sees_any = for_each_query_head(scores, lengths[1]), None
    if mask is not None:
        bias, sees_any = _bias(mask, op)
        scores = op.add.Tensor(scores, bias)
    shares = for_each_key_head(op.softmax.int(scores, -1), lengths[1])
    result = for_each_query_head(op.matmul(shares, operands[2]), value.shape[-1])
    return _laid_out_like(result if sees_any is None else op.mul.Tensor(result, sees_any), value_of(node), op)


@lowering_rule("aten.scaled_dot_product_attention.default")
def attention_as_bmm(node: Node, op: Builder) -> Any:
    """The same with the batch and the heads on one axis, so that scores with two dynamic sizes need no reshape."""
    query, key, _ = _attention_operands(node)
    batch, heads = query.shape[:2]
    if query.dim() != 4 or layout(batch) != layout(key.shape[0]) or not isinstance(heads, int):
        return None

    def stacked(x: Any) -> Node:
        _, groups, rows, size = value_of(x).shape
        if groups != heads:
            x = op.expand(reshaped(x, [batch * groups, 1, rows * size], op), [-1, heads // groups, -1])
        return reshaped(x, [batch * heads, rows, size], op)

    def for_each_head(x: Node) -> Node:
        shape = value_of(x).shape
        if all(isinstance(size, int) and size == 1 for size in shape[:-2]):
            return op.squeeze.dims(x, list(range(len(shape) - 2))) if len(shape) > 2 else x
        return reshaped(op.expand(x, [size_from_inputs(batch, op), heads, -1, -1]), [batch * heads, *shape[-2:]], op)

    scores = op.bmm(stacked(_scaled_query(node, op)), op.permute(stacked(node.args[1]), [0, 2, 1]))
    bias, sees_any = (None, None) if (mask := _mask_of(node, op)) is None else _bias(mask, op)
    scores = scores if bias is None else op.add.Tensor(scores, for_each_head(bias))
    result = op.bmm(op.softmax.int(scores, -1), stacked(node.args[2]))
    result = result if sees_any is None else op.mul.Tensor(result, for_each_head(sees_any))
    return _laid_out_like(reshaped(result, value_of(node).shape, op), value_of(node), op)


def _attention_operands(node: Node) -> list[torch.Tensor]:
    query, key, value = operands = [value_of(each) for each in cast(list[Node], node.args[:3])]
    if query is None or query.dtype != torch.float32 or not behaviour_of(node).pure:
        raise Unknown("it is not in float32, or has dropout")
    if not isinstance(query.shape[-1], int) or not query.dim() == key.dim() == value.dim() >= 3:
        raise Unknown("its heads have a dynamic size, or its operands other ranks")
    return operands


def _scaled_query(node: Node, op: Builder) -> Any:
    scale, size = argument(node, "scale"), value_of(node.all_input_nodes[0]).shape[-1]
    return op.mul.Tensor(node.args[0], size**-0.5 if scale is None else scale)


def _mask_of(node: Node, op: Builder) -> Any:
    if not argument(node, "is_causal"):
        return argument(node, "attn_mask")
    query, key, _ = _attention_operands(node)
    lengths = [size_from_inputs(each.shape[-2], op) for each in (query, key)]
    if all(isinstance(each, int) for each in lengths):
        return op.constant(torch.ones(lengths, dtype=torch.bool, device=query.device).tril())
    rows, columns = (op.arange.default(each, device=query.device) for each in lengths)
    return op.ge.Tensor(op.unsqueeze(rows, 1), columns)


def _bias(mask: Node, op: Builder) -> tuple[Node, Node | None]:
    """What a mask adds to the scores, with its closed rows opened, and for each row 1 if it was open, else 0."""
    while op_of(mask) is torch.ops.aten.expand.default:  # the sum broadcasts by itself
        mask = mask.all_input_nodes[0]
    if (known := op.tensor(mask)) is None:
        is_bool = value_of(mask).dtype == torch.bool
        is_open = op.any.dim(mask if is_bool else op.ne.Scalar(mask, -math.inf), -1, True)
        device = value_of(mask).device
        zero, one, closed = (op.constant(torch.tensor(each, device=device)) for each in (0.0, 1.0, -math.inf))
        bias = op.where.self(mask, zero, closed) if is_bool else mask
        return op.where.self(is_open, bias, zero), op.where.self(is_open, one, zero)
    added = torch.where(known, 0.0, -math.inf) if known.dtype == torch.bool else known
    rows = (added != -math.inf).any(-1, keepdim=True)
    return op.constant(added.where(rows, 0)), None if rows.all() else op.constant(rows.float())


def _laid_out_like(result: Node, wanted: torch.Tensor, op: Builder) -> Node:
    """Put the heads inside the sequence in memory if torch's kernel does, as a later view may rely on that."""
    if wanted.dim() != 4 or wanted.is_contiguous() or not wanted.transpose(1, 2).is_contiguous():
        return result
    swap = [0, 2, 1, 3]
    batch, heads, rows, size = wanted.shape
    packed = reshaped(op.permute(result, swap), [batch, rows, heads * size], op)
    return op.permute(reshaped(packed, [batch, rows, heads, size], op), swap)  # type: ignore[no-any-return]
