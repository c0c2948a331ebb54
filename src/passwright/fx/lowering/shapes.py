"""Lowerings for dynamic sizes, which backends take in tensors sooner than in arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.graph.nodes import argument, names_of, nodes_in, op_of, value_of
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import lowering_rule
from passwright.fx.rewriting.sizes import size_from_inputs
from passwright.passes.errors import Unknown

_RESHAPES = ("aten._unsafe_view.default", "aten.reshape.default", "aten.view.default")
_PRODUCTS = ("aten.addmm", "aten.linear", "aten.matmul", "aten.mm")
_KEEP_FINITE = frozenset(
    f"aten.{name}"
    for name in "_unsafe_view clone contiguous layer_norm mul permute reshape slice transpose view".split()  # noqa: SIM905
)
_WIDEST_PICKED = 256


def reshaped(x: Any, shape: Sequence[Any], op: Builder) -> Node:
    """Build a reshape. One dynamic size is left to be inferred, and several are computed from the inputs."""
    if any(isinstance(size, int) and not size for size in shape):
        raise Unknown("its shape is empty")
    is_inferred = sum(not isinstance(size, int) for size in shape) == 1
    sizes = [-1 if is_inferred and not isinstance(size, int) else size_from_inputs(size, op) for size in shape]
    if -1 in sizes and not value_of(x).is_contiguous():  # a reshape that copies would get its size spelled out
        x = op.clone(x, memory_format=torch.contiguous_format)
    return op.reshape(x, sizes)  # type: ignore[no-any-return]


@lowering_rule(*_RESHAPES)
def reshape_with_inferred_size(node: Node, op: Builder) -> Any:
    """The one dynamic size of a reshape is -1."""
    if not isinstance(result := value_of(node), torch.Tensor) or not nodes_in(node.args[1]):
        return None
    has_one = sum(not isinstance(size, int) for size in result.shape) <= 1
    return reshaped(node.args[0], result.shape, op) if has_one else None


@lowering_rule("aten.slice.Tensor")
def slice_into_weights(node: Node, op: Builder) -> Any:
    """Some columns of a linear layer's result are those of a layer with only their weights."""
    columns, layer = _columns(node), node.all_input_nodes[0]
    while (
        str(op_of(layer)) in _RESHAPES and value_of(layer).shape[-1:] == value_of(layer.all_input_nodes[0]).shape[-1:]
    ):
        layer = layer.all_input_nodes[0]
    if op_of(layer) is torch.ops.aten.linear.default:
        x, weight, bias = layer.args[0], op.tensor(argument(layer, "weight")), argument(layer, "bias")
    elif op_of(layer) is torch.ops.aten.addmm.default and not layer.kwargs:
        bias, x, stored = layer.args
        weight = None if (matrix := op.tensor(stored)) is None else matrix.t()
    else:
        return None
    shifts = op.tensor(bias)
    if weight is None or weight.dim() != 2:
        return None
    if bias is not None and (shifts is None or shifts.shape != weight.shape[:1]):
        return None
    taken = (each[columns] for each in (weight, shifts) if each is not None)
    parts = (each.clone(memory_format=torch.contiguous_format) for each in taken)
    return reshaped(op.linear(x, *parts), value_of(node).shape, op)


@lowering_rule("aten.slice.Tensor")
def slice_as_linear(node: Node, op: Builder) -> Any:
    """Some of a few columns are picked by a product with 0s and 1s, where they hold no infinite fill."""
    columns, x = _columns(node), node.all_input_nodes[0]
    if (width := value_of(x).shape[-1]) > _WIDEST_PICKED or not _comes_from_a_product(x):
        return None
    return op.linear(x, torch.eye(width, device=value_of(x).device)[columns].clone())


def _columns(node: Node) -> slice:
    """The fixed part of the last axis that a slice takes, of a float32 tensor with a dynamic size elsewhere."""
    x, bounds = value_of(node.all_input_nodes[0]), [argument(node, name) for name in ("start", "end", "step")]
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float32 or argument(node, "dim") not in (-1, x.dim() - 1):
        raise Unknown("it does not slice the last axis of floats")
    if nodes_in(bounds) or not isinstance(x.shape[-1], int) or isinstance(x.numel(), int):
        raise Unknown("its columns are dynamic, or nothing else is")
    return slice(*bounds)


def _comes_from_a_product(x: Node, reach: int = 8) -> bool:
    if not reach or not op_of(x):
        return False
    names, operands = names_of(x)[1], (each for each in x.all_input_nodes if isinstance(value_of(each), torch.Tensor))
    if not set(_PRODUCTS).isdisjoint(names):
        return True
    return not _KEEP_FINITE.isdisjoint(names) and any(_comes_from_a_product(each, reach - 1) for each in operands)
