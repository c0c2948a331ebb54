"""Rules that remove calls which return what they were given, or what is known already."""

import math

import torch
from torch.fx import Node

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.graph.nodes import argument, is_specialised, layout, names_of, value_of
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import rule
from passwright.fx.rewriting.sizes import size_from_inputs

_RESHAPES = ("_unsafe_view", "alias", "expand", "expand_as", "flatten", "repeat", "reshape", "slice", "view")
_EDGE_RESHAPES = ("alias_copy", "expand_copy", "slice_copy", "view_copy")
_COPIES = ("_to_copy", "clone", "to", "type_as")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def _same_as_first_argument(node: Node) -> Node | None:
    """The first argument, if it has the shape, dtype and strides of the result on every run."""
    source = node.args[0] if node.args else None
    if not (isinstance(source, Node) and is_specialised(node) and isinstance(value_of(node), torch.Tensor)):
        return None
    if layout(value_of(source)) != layout(value_of(node)) or not behaviour_of(node).pure:
        return None
    # Nothing checks the strides of an input, and a view of its copy may work where a view of the input would not.
    if source.op == "placeholder" and not behaviour_of(node).views and any(map(_may_view, node.users)):
        return None
    return source


def _may_view(node: Node) -> bool:
    return node.op != "output" and bool(behaviour_of(node).views)


@rule(*(f"aten.{name}" for name in (*_RESHAPES, *_EDGE_RESHAPES)))
def no_op_reshape(node: Node, op: Builder) -> Node | None:
    """A reshape, expand or slice to the shape that its input has is that input."""
    return _same_as_first_argument(node)


@rule(*(f"aten.{name}" for name in _COPIES), "Tensor.float")
def no_op_copy(node: Node, op: Builder) -> Node | None:
    """A cast to the same dtype, or a copy that is never written to, is its input."""
    if argument(node, "memory_format") not in (None, torch.preserve_format) or any(a is True for a in node.args):
        return None
    return None if node.kwargs.get("copy") or node.kwargs.get("pin_memory") else _same_as_first_argument(node)


@rule("aten.add", "aten.sub", "aten.mul", "aten.div", "aten.pow")
def no_op_arithmetic(node: Node, op: Builder) -> Node | None:
    """x * 1, x / 1, x ** 1 and x - 0 are x. So is x + 0 for integers; for floats it turns -0.0 into 0.0."""
    operand = node.args[1] if len(node.args) == 2 and not node.kwargs else None
    if not isinstance(operand, int | float) or (source := _same_as_first_argument(node)) is None:
        return None
    names, dtype = names_of(node)[1], value_of(node).dtype
    if dtype.is_complex:
        return None
    if "aten.add" not in names and "aten.sub" not in names:
        return source if operand == 1 else None
    adds_negative_zero = (math.copysign(1, operand) < 0) == ("aten.add" in names)
    return source if operand == 0 and (adds_negative_zero or not dtype.is_floating_point) else None


@rule(
    "nn.Identity",
    "aten.feature_dropout",
    *(f"{package}.{name}" for package in ("aten", "nn.functional") for name in _DROPOUTS),
    *(f"nn.{name.replace('_', '')}" for name in _DROPOUTS),
)
def no_op_dropout(node: Node, op: Builder) -> Node | None:
    """Dropout in eval mode, or with a rate of 0, is its input, as is `nn.Identity`."""
    source = node.args[0] if node.args else None
    return source if isinstance(source, Node) and behaviour_of(node).pure else None


@rule("aten._assert_tensor_metadata")
def proven_assertion(node: Node, op: Builder) -> tuple[()] | None:
    """Export checks a dtype before each cast. Only a check of an input can fail; the others follow from it."""
    source = node.args[0]
    if not isinstance(source, Node) or (source.op == "placeholder" and op.tensor(source) is None):
        return None
    value = value_of(source)
    if not isinstance(value, torch.Tensor) or argument(node, "size") or argument(node, "stride"):
        return None
    holds = all(argument(node, name) in (None, getattr(value, name)) for name in ("dtype", "device", "layout"))
    return () if holds else None


@rule("aten.sym_size.int")
def size_of_an_input(node: Node, op: Builder) -> Node | None:
    """The size of a computed tensor is computed from the sizes of the inputs, so that no partition must end for it."""
    if node.all_input_nodes[0].op == "placeholder" or not isinstance(size := value_of(node), torch.SymInt):
        return None
    found = size_from_inputs(size, op)
    return found if isinstance(found, Node) else None
