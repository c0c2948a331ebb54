"""Lowerings that are not exact. They are made only on request, and their error is measured."""

import math

import onnx_ir as ir

from passwright.onnx.lowering.conditions import lowering_rule, operands
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs


@lowering_rule("Erf")
def erf_by_quintic(node: ir.Node, op: Builder) -> Replacement:
    """Erf(x) ≈ Tanh(1.12814 x + 0.10408 x³ - 0.0017865 x⁵) for x clipped to ±4, within 4e-5."""
    x = op.Clip(*operands(node, op), min=-4.0, max=4.0)  # further out the polynomial turns back
    square = op.Mul(x, x)
    return op.Tanh(op.Mul(x, op.Add(op.Mul(square, op.Add(op.Mul(square, -0.00178647), 0.10408119)), 1.12814338)))


@lowering_rule("Erf")
def erf_by_tanh(node: ir.Node, op: Builder) -> Replacement:
    """Erf(x) ≈ Tanh(2 / √π * (x + 0.08943 x³)), within 4e-4."""
    (x,) = operands(node, op)
    slope = 2 / math.sqrt(math.pi)
    return op.Tanh(op.Mul(x, op.Add(op.Mul(op.Mul(x, x), 0.08943 * slope), slope)))


@lowering_rule("Tanh")
def tanh_by_sigmoid(node: ir.Node, op: Builder) -> Replacement:
    """Tanh(x) = 2 Sigmoid(2x) - 1, which loses the digits of a small result."""
    return op.Sub(op.Mul(op.Sigmoid(op.Mul(*operands(node, op), 2)), 2), 1)


@lowering_rule("Sigmoid")
def sigmoid_by_tanh(node: ir.Node, op: Builder) -> Replacement:
    """Sigmoid(x) = (Tanh(x / 2) + 1) / 2, which loses the digits of a small result."""
    return op.Mul(op.Add(op.Tanh(op.Mul(*operands(node, op), 0.5)), 1), 0.5)


@lowering_rule("Where")
def where_by_blending(node: ir.Node, op: Builder) -> Replacement:
    """Where(c, a, b) = c * a + (1 - c) * b, but for a NaN or an infinity on the side not chosen."""
    condition, a, b = inputs(node)
    peaks = (abs(op.array(side)).max(initial=0) for side in (a, b) if op.is_constant(side))
    if not op.dtype(a).is_floating_point() or any(map(math.isinf, peaks)):
        return None
    chosen = op.Cast(condition, to=op.dtype(a))
    return op.Add(op.Mul(chosen, a), op.Mul(op.Sub(1, chosen), b))
