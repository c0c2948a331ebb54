"""Constant folding, and folding BatchNorm into a convolution."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.analysis.inference import run_call
from passwright.fx.graph.nodes import argument, attribute_of, names_of, unpacks, value_of
from passwright.fx.graph.torch_internals import pytree
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import rule
from passwright.passes.rules import Rule

_CONVOLUTIONS = frozenset(
    {"aten.convolution", *(f"aten.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
)
_CONVOLUTION_MODULES = {
    torch.nn.BatchNorm1d: (torch.nn.Conv1d, torch.nn.ConvTranspose1d),
    torch.nn.BatchNorm2d: (torch.nn.Conv2d, torch.nn.ConvTranspose2d),
    torch.nn.BatchNorm3d: (torch.nn.Conv3d, torch.nn.ConvTranspose3d),
}


@dataclass(frozen=True)
class FoldConstants(Rule):
    """Compute calls on constants ahead of time, unless that adds more than `max_growth` bytes to the weights."""

    max_growth: int = 65536

    ir = "fx"

    def apply(self, node: Node, op: Builder) -> Any:
        values = {each: op.tensor(each) for each in node.all_input_nodes}
        if any(value is None for value in values.values()) or node.op == "call_module":
            return None
        kind = names_of(node)[0]
        if not behaviour_of(node).pure or "quantize" in kind or "empty" in kind:
            return None
        allowed = self.max_growth + _size([value for each, value in values.items() if len(each.users) == 1])
        if _size(value_of(node)) > allowed:
            return None
        try:
            result = run_call(node, map_arg(node.args, values.__getitem__), map_arg(node.kwargs, values.__getitem__))
        except Exception:
            return None  # it is for the program to fail, when it runs
        parts = result if isinstance(result, tuple | list) else [result]
        if not all(map(_is_plain_tensor, parts)) or _size(result) > allowed:
            return None
        constants = [op.constant(part.clone()) for part in parts]
        return constants if parts is result else constants[0]


def _size(value: Any) -> int:
    tensors = [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]
    return sum(count * each.element_size() for each in tensors if isinstance(count := each.numel(), int))


def _is_plain_tensor(value: Any) -> bool:
    """Whether it is a dense tensor, and no broadcast view, which costs nothing as it is."""
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return all(stride or size <= 1 for stride, size in zip(value.stride(), value.shape))


@rule("aten.batch_norm", "aten.native_batch_norm", "aten._native_batch_norm_legit_no_training", *_CONVOLUTION_MODULES)
def fold_batch_norm(node: Node, op: Builder) -> Any:
    """BatchNorm in eval mode scales and shifts each channel, which the convolution before it can do as well."""
    conv = node.args[0] if node.args else None
    if not isinstance(conv, Node) or len(conv.users) != 1 or conv.op not in ("call_module", "call_function"):
        return None
    several = isinstance(value_of(node), tuple | list)
    if several and not all(unpacks(user) and user.args[1] == 0 for user in node.users):
        return None
    if not (behaviour_of(node).pure and behaviour_of(conv).pure and _is_batched_convolution(conv, node)):
        return None
    if (folded := _folded_weights(conv, node, op)) is None:
        return None
    if conv.op == "call_module":
        module = copy.deepcopy(attribute_of(conv))
        module.weight, module.bias = (torch.nn.Parameter(each, module.weight.requires_grad) for each in folded)
        return op(module, *conv.args, **conv.kwargs)
    options = {name: value for name, value in conv.kwargs.items() if name not in ("weight", "bias")}
    fused = op(conv.target, conv.args[0], *folded, *conv.args[3:], **options)
    return (fused,) if several else fused


def _is_batched_convolution(conv: Node, norm: Node) -> bool:
    """Whether it is a convolution with a batch axis. Without one, BatchNorm's channels are another axis."""
    if conv.op == "call_module":
        known = _CONVOLUTION_MODULES.get(type(attribute_of(norm)), ()) if norm.op == "call_module" else ()
        result = value_of(conv)
        return type(attribute_of(conv)) in known and (result is None or result.dim() == attribute_of(conv).weight.dim())
    weight = argument(conv, "weight")
    if _CONVOLUTIONS.isdisjoint(names_of(conv)[1]) or not conv.args or not isinstance(weight, Node):
        return False
    result, filters = value_of(conv), value_of(weight)
    return result is not None and filters is not None and result.dim() == filters.dim()


def _folded_weights(conv: Node, norm: Node, op: Builder) -> tuple[torch.Tensor, torch.Tensor] | None:
    given = [argument(conv, name) for name in ("weight", "bias")]
    given += [argument(norm, name) for name in ("running_mean", "running_var", "weight", "bias")]
    known = [op.tensor(each) for each in given]
    if any(value is None and each is not None for value, each in zip(known, given)):
        return None
    weight, bias, mean, variance, gain, shift = (None if each is None else each.double() for each in known)
    if known[0] is None or weight is None or mean is None or variance is None or not known[0].is_floating_point():
        return None
    scale = (1 if gain is None else gain) / torch.sqrt(variance + argument(norm, "eps"))
    transposed = argument(conv, "transposed") or "transpose" in names_of(conv)[0].lower()
    groups = argument(conv, "groups") if transposed else 1
    if scale.numel() != (weight.shape[1] * groups if transposed else weight.shape[0]):
        return None
    # A transposed convolution keeps its weights as [groups * inputs of a group, outputs of a group, ...].
    factors = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0) if transposed else scale.view(-1, 1)
    scaled = (weight * factors.view(*factors.shape, *[1] * (weight.dim() - 2))).to(known[0].dtype)
    shifted = (((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)).to(known[0].dtype)
    return (scaled, shifted) if scaled.isfinite().all() and shifted.isfinite().all() else None
