"""Nodes that do nothing."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import pad_amounts, permutation, slices
from passwright.onnx.graph.operators import RESHAPES, attribute, optional_input
from passwright.onnx.graph.walk import use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import both_ways, feeds, inputs, keeps_shape, made_by, scalar, uniform
from passwright.onnx.rewriting.patterns import rule

_NEUTRAL = {"Add": 0, "And": 1, "Div": 1, "Mul": 1, "Or": 0, "Pow": 1, "Sub": 0}


@rule("Identity", "Concat", "Max", "Mean", "Min", "Split", "Sum")
def drop_identity(node: ir.Node, op: Builder) -> Replacement:
    """Identity(x) = x, and so is a Concat, Max, Mean, Min or Sum of one input, or a Split into one part."""
    return node.inputs[0] if len(node.outputs if node.op_type == "Split" else node.inputs) == 1 else None


@rule("Dropout")
def drop_dropout(node: ir.Node, op: Builder) -> Replacement:
    """Dropout(x) = x outside training, if nothing reads its mask."""
    training = optional_input(node, 2)
    if op.opset < 7 or (training is not None and op.array(training).any()) or any(map(use_count, node.outputs[1:])):
        return None
    return node.inputs[0]


@rule("Cast", "CastLike")
def drop_cast(node: ir.Node, op: Builder) -> Replacement:
    """A cast to the dtype that x has is x."""
    wanted = attribute(node, "to") if node.op_type == "Cast" else op.dtype(node.inputs[1])
    return node.inputs[0] if op.dtype(node.inputs[0]) == wanted else None


@rule(*RESHAPES, "Expand", "Tile")
def drop_reshape(node: ir.Node, op: Builder) -> Replacement:
    """A Reshape, Flatten, Squeeze, Expand or Tile to the shape that x has is x."""
    return node.inputs[0] if keeps_shape(node, node.inputs[0], op) else None


@rule("Transpose")
def drop_transpose(node: ir.Node, op: Builder) -> Replacement:
    """A Transpose that moves no axis is x."""
    perm = permutation(node, op.facts)
    return node.inputs[0] if perm == sorted(perm) else None


@rule("Slice")
def drop_slice(node: ir.Node, op: Builder) -> Replacement:
    """A forward Slice that keeps the shape is x."""
    forward = all(step > 0 for _, _, step in slices(node, op.facts).values())
    return node.inputs[0] if forward and keeps_shape(node, node.inputs[0], op) else None


@rule("Gather")
def drop_gather(node: ir.Node, op: Builder) -> Replacement:
    """A Gather of 0, 1, ... along a whole axis is x."""
    x, indices = node.inputs
    if op.is_constant(indices) and keeps_shape(node, x, op) and op.array(indices).ndim == 1:
        return x if np.array_equal(op.array(indices), np.arange(op.array(indices).size)) else None
    return None


@rule("Pad")
def drop_pad(node: ir.Node, op: Builder) -> Replacement:
    """A Pad by nothing is x."""
    return node.inputs[0] if all(amount == (0, 0) for amount in pad_amounts(node, op.facts)) else None


@rule(*_NEUTRAL)
def drop_neutral_operand(node: ir.Node, op: Builder) -> Replacement:
    """x + 0, x - 0, x * 1, x / 1, x ** 1, x and true, x or false are x, unless the constant widens x.

    -0.0 + 0.0 is 0.0, so an addition stays where a division nearby would show the sign of a zero.
    """
    for x, other in both_ways(node):
        if (fill := uniform(other, op)) is not None and fill == _NEUTRAL[node.op_type]:
            if node.op_type in ("Add", "Sub") and op.dtype(x).is_floating_point() and feeds(node, _divides_by):
                return None
            if scalar(other, op, beside=x) is not None or keeps_shape(node, x, op):
                return x
    return None


def _divides_by(user: ir.Node, position: int) -> bool:
    if user.op_type == "Pow" and (exponent := inputs(user)[1].const_value) is not None and exponent.size == 1:
        return bool(exponent.numpy().item() < 0)
    return (user.op_type, position) in (("Div", 1), ("Pow", 0), ("Reciprocal", 0))


@rule("Where")
def drop_where(node: ir.Node, op: Builder) -> Replacement:
    """Where(true, a, b) = a and Where(false, a, b) = b, unless the others widen it."""
    condition, a, b = node.inputs
    if (fill := uniform(condition, op)) is None:
        return None
    return chosen if keeps_shape(node, chosen := a if fill else b, op) else None


@rule("Abs", "Ceil", "Floor", "Neg", "Not", "Relu", "Round")
def drop_repeat(node: ir.Node, op: Builder) -> Replacement:
    """Neg and Not undo themselves; Abs, Ceil, Floor, Relu and Round do nothing the second time."""
    if inner := made_by(node.inputs[0], node.op_type):
        return inner.inputs[0] if node.op_type in ("Neg", "Not") else inner.outputs[0]
    return None
