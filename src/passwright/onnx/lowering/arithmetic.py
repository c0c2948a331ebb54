"""Arithmetic and activations, in terms of each other."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.conditions import FLOATS, INTEGERS, NUMBERS, lowering_rule, operands, require_non_negative
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import scalar


@lowering_rule("Neg")
def neg_as_mul(node: ir.Node, op: Builder) -> Replacement:
    """-x = x * -1."""
    return op.Mul(operands(node, op, NUMBERS)[0], -1)


@lowering_rule("Neg")
def neg_as_sub(node: ir.Node, op: Builder) -> Replacement:
    """-x = -0 - x."""
    return op.Sub(-0.0, operands(node, op, NUMBERS)[0])


@lowering_rule("Neg")
def neg_as_div(node: ir.Node, op: Builder) -> Replacement:
    """-x = x / -1, for floats."""
    return op.Div(operands(node, op)[0], -1)


@lowering_rule("Add", "Sub")
def add_the_opposite(node: ir.Node, op: Builder) -> Replacement:
    """a - b = a + -b, and a + b = a - -b."""
    a, b = operands(node, op, NUMBERS)
    return (op.Add if node.op_type == "Sub" else op.Sub)(a, op.Neg(b))


@lowering_rule("Add")
def add_as_sum(node: ir.Node, op: Builder) -> Replacement:
    """a + b = Sum(a, b), from opset 8."""
    return op.Sum(*operands(node, op)) if op.opset >= 8 else None


@lowering_rule("Mean", "Sum", rounds=True)
def sum_as_adds(node: ir.Node, op: Builder) -> Replacement:
    """Sum(a, b, ...) = a + b + ..., and Mean is that over their number."""
    total = functools.reduce(op.Add, operands(node, op))
    return total if node.op_type == "Sum" else op.Div(total, len(node.inputs))


@lowering_rule("Reciprocal")
def reciprocal_as_div(node: ir.Node, op: Builder) -> Replacement:
    """Reciprocal(x) = 1 / x."""
    return op.Div(1, *operands(node, op))


@lowering_rule("Reciprocal", rounds=True)
def reciprocal_as_pow(node: ir.Node, op: Builder) -> Replacement:
    """Reciprocal(x) = x ** -1."""
    (x,) = operands(node, op)
    return op.Pow(x, op.constant(-1, op.dtype(x)))


@lowering_rule("Div", rounds=True)
def div_as_mul(node: ir.Node, op: Builder) -> Replacement:
    """a / b = a * Reciprocal(b), for float32."""
    a, b = operands(node, op, (ir.DataType.FLOAT,))
    return op.Mul(a, op.Reciprocal(b))


@lowering_rule("Mul")
def square_as_pow(node: ir.Node, op: Builder) -> Replacement:
    """x * x = x ** 2."""
    a, b = operands(node, op)
    return op.Pow(a, op.constant(2, op.dtype(a))) if a is b else None


@lowering_rule("Pow", rounds=True)
def pow_as_product(node: ir.Node, op: Builder) -> Replacement:
    """x ** n is a product for n = 2, 3 or 4, and its reciprocal for n = -1 or -2."""
    x, power = operands(node, op)
    if (exponent := scalar(power, op, beside=x)) not in (-2, -1, 2, 3, 4) or exponent is None:
        return None
    product = functools.reduce(op.Mul, [x] * int(abs(exponent)))
    return product if exponent > 0 else op.Reciprocal(product)


@lowering_rule("Pow", rounds=True)
def pow_as_sqrt(node: ir.Node, op: Builder) -> Replacement:
    """x ** 0.5 = Sqrt(x) and x ** -0.5 is its reciprocal, where x is never negative: they differ at -inf."""
    x, power = operands(node, op)
    if (exponent := scalar(power, op, beside=x)) not in (0.5, -0.5):
        return None
    require_non_negative(x, op)
    return op.Sqrt(x) if exponent == 0.5 else op.Reciprocal(op.Sqrt(x))


@lowering_rule("Sqrt", rounds=True)
def sqrt_as_pow(node: ir.Node, op: Builder) -> Replacement:
    """Sqrt(x) = x ** 0.5, where x is never negative."""
    (x,) = operands(node, op)
    require_non_negative(x, op)
    return op.Pow(x, op.constant(0.5, op.dtype(x)))


@lowering_rule("Mod")
def mod_as_div(node: ir.Node, op: Builder) -> Replacement:
    """For integers, fmod(a, b) = a - a / b * b. For a constant b > 0, a mod b = fmod(fmod(a, b) + b, b)."""
    a, b = operands(node, op, INTEGERS)

    def remainder(top: ir.Value) -> Replacement:
        return op.Sub(top, op.Mul(op.Div(top, b), b))

    if attribute(node, "fmod", 0):
        return remainder(a)
    return remainder(op.Add(remainder(a), b)) if ((op.array(b) > 0) & (op.array(b) < 2**30)).all() else None


@lowering_rule("Abs")
def abs_as_max(node: ir.Node, op: Builder) -> Replacement:
    """|x| = Max(x, -x)."""
    (x,) = operands(node, op, NUMBERS)
    return op.Max(x, op.Neg(x))


@lowering_rule("Abs")
def abs_as_relus(node: ir.Node, op: Builder) -> Replacement:
    """|x| = Relu(x) + Relu(-x)."""
    (x,) = operands(node, op)
    return op.Add(op.Relu(x), op.Relu(op.Neg(x)))


@lowering_rule("Ceil", "Floor", "Max", "Min")
def mirror(node: ir.Node, op: Builder) -> Replacement:
    """Min(a, b) = -Max(-a, -b) and Floor(x) = -Ceil(-x), and the other way round. Integers mirror as -1 - x."""
    other = {"Ceil": "Floor", "Floor": "Ceil", "Max": "Min", "Min": "Max"}[node.op_type]
    flip = op.Neg if op.dtype(node.inputs[0]) in FLOATS else functools.partial(op.Sub, -1)
    return flip(op.build(other, *map(flip, operands(node, op, NUMBERS))))


@lowering_rule("Max", "Min")
def extreme_as_clip(node: ir.Node, op: Builder) -> Replacement:
    """Max(x, c) and Min(x, c), for a number c, are a Clip."""
    for x, bound in _with_a_number(node, op):
        if not math.isnan(bound):
            low, high = (bound, math.inf) if node.op_type == "Max" else (-math.inf, bound)
            return op.Clip(x, min=low, max=high)
    return None


def _with_a_number(node: ir.Node, op: Builder) -> Iterator[tuple[ir.Value, float]]:
    """For a node with two float operands, each one whose partner is a constant number, with that number."""
    if len(given := operands(node, op)) == 2:
        for x, other in (given, given[::-1]):
            if (number := scalar(other, op, beside=x)) is not None:
                yield x, number


@lowering_rule("Max")
def max_as_relu(node: ir.Node, op: Builder) -> Replacement:
    """Max(x, 0) = Relu(x)."""
    zeros = [x for x, number in _with_a_number(node, op) if number == 0]
    return op.Relu(zeros[0]) if zeros else None


@lowering_rule("Relu")
def relu_as_max(node: ir.Node, op: Builder) -> Replacement:
    """Relu(x) = Max(x, 0), from opset 8."""
    return op.Max(*operands(node, op, NUMBERS), 0) if op.opset >= 8 else None


@lowering_rule("Clip")
def clip_as_extremes(node: ir.Node, op: Builder) -> Replacement:
    """Clip(x, low, high) = Min(Max(x, low), high), from opset 8. A missing bound is the dtype's own.

    Clip ignores a bound of NaN and Max does not, so a float's bounds must be constants.
    """
    x = operands(node, op, NUMBERS)[0]
    for position, name, extreme, limit in ((1, "min", op.Max, -1), (2, "max", op.Min, 1)):
        bound = optional_input(node, position) or attribute(node, name)
        if isinstance(bound, ir.Value) and op.dims(bound):
            return None
        if isinstance(bound, ir.Value) and op.dtype(x) in FLOATS and np.isnan(op.array(bound)):
            return None
        if bound is None and op.dtype(x) == ir.DataType.FLOAT:
            bound = limit * ir.DataType.FLOAT.max
        x = x if bound is None else extreme(x, bound)
    return x if op.opset >= 8 else None


@lowering_rule("LeakyRelu")
def leaky_relu_as_prelu(node: ir.Node, op: Builder) -> Replacement:
    """LeakyRelu(x) = PRelu(x, alpha)."""
    return op.PRelu(*operands(node, op), attribute(node, "alpha", 0.01))


@lowering_rule("LeakyRelu", "PRelu")
def leaky_relu_as_relus(node: ir.Node, op: Builder) -> Replacement:
    """LeakyRelu(x) = Relu(x) - alpha * Relu(-x), and PRelu likewise."""
    x, *slope = operands(node, op)
    if slope and not np.isfinite(op.array(slope[0])).all():
        return None
    return op.Sub(op.Relu(x), op.Mul(op.Relu(op.Neg(x)), slope[0] if slope else attribute(node, "alpha", 0.01)))


@lowering_rule("Elu", rounds=True)
def elu_as_exp(node: ir.Node, op: Builder) -> Replacement:
    """Elu(x) = Relu(x) + alpha * (Exp(-Relu(-x)) - 1)."""
    (x,) = operands(node, op)
    below = op.Sub(op.Exp(op.Neg(op.Relu(op.Neg(x)))), 1)
    return op.Add(op.Relu(x), op.Mul(below, attribute(node, "alpha", 1.0)))


@lowering_rule("HardSigmoid", rounds=True)
def hard_sigmoid_as_clip(node: ir.Node, op: Builder) -> Replacement:
    """HardSigmoid(x) = Clip(alpha * x + beta, 0, 1)."""
    line = op.Add(op.Mul(*operands(node, op), attribute(node, "alpha", 0.2)), attribute(node, "beta", 0.5))
    return op.Clip(line, min=0.0, max=1.0)


@lowering_rule("HardSwish", rounds=True)
def hard_swish_as_gate(node: ir.Node, op: Builder) -> Replacement:
    """HardSwish(x) = x * HardSigmoid(x) with alpha 1/6."""
    (x,) = operands(node, op)
    return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))


@lowering_rule("Sigmoid", rounds=True)
def sigmoid_as_exp(node: ir.Node, op: Builder) -> Replacement:
    """Sigmoid(x) = 1 / (1 + Exp(-x))."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(*operands(node, op))), 1))


@lowering_rule("Sigmoid", rounds=True)
def sigmoid_by_small_exps(node: ir.Node, op: Builder) -> Replacement:
    """Sigmoid(x) = Exp(Min(x, 0)) / (1 + Exp(-|x|)). No Exp overflows, and a small result keeps its digits."""
    (x,) = operands(node, op)
    return op.Div(op.Exp(op.Neg(op.Relu(op.Neg(x)))), op.Add(op.Exp(op.Neg(op.Abs(x))), 1))


@lowering_rule("Softplus", rounds=True)
def softplus_as_log(node: ir.Node, op: Builder) -> Replacement:
    """Softplus(x) = Relu(x) + Log(1 + e) with e = Exp(-|x|), plus the part of e that 1 + e rounds away."""
    (x,) = operands(node, op)
    small = op.Exp(op.Neg(op.Abs(x)))
    total = op.Add(small, 1)
    return op.Add(op.Relu(x), op.Add(op.Log(total), op.Sub(small, op.Sub(total, 1))))


@lowering_rule("Cos", rounds=True)
def cos_as_sin(node: ir.Node, op: Builder) -> Replacement:
    """Cos(x) = 1 - 2 Sin(x / 2)². Adding π/2 to a large angle would lose its low bits."""
    half = op.Sin(op.Mul(*operands(node, op, (ir.DataType.FLOAT,)), 0.5))
    return op.Add(op.Mul(op.Mul(half, half), -2), 1)


@lowering_rule("Tan", rounds=True)
def tan_as_ratio(node: ir.Node, op: Builder) -> Replacement:
    """Tan(x) = Sin(x) / Cos(x)."""
    (x,) = operands(node, op)
    return op.Div(op.Sin(x), op.Cos(x))


@lowering_rule("Gelu", rounds=True)
def gelu_as_formula(node: ir.Node, op: Builder) -> Replacement:
    """Gelu(x) is its definition, with Erf or with Tanh."""
    (x,) = operands(node, op)
    return gelu_formula(x, op, by_tanh=attribute(node, "approximate", "none") == "tanh")


def gelu_formula(x: ir.Value, op: Builder, *, by_tanh: bool) -> Any:
    if by_tanh:
        cubic = op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), 0.044715))
        curve = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1))
