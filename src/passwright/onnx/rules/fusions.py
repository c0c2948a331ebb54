"""Patterns that the model's opset has one standard op for."""

import math

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import permutation, reduced_axes
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import (
    WIDE_FLOATS,
    both_ways,
    inputs,
    keeps_shape,
    made_by,
    private_to,
    scalar,
)
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.rounding import require_smooth_users
from passwright.passes.errors import Unknown

_FUSED_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The fused ops compute in float32, which would lose the precision of a double."""
_MOST_FACTORS = 8


def _product(node: ir.Node, op: Builder) -> tuple[float, list[ir.Value]]:
    """A tree of multiplications, as one number times its other factors."""
    number, factors, pending = 1.0, [], [node]
    while pending:
        each = pending.pop()
        a, b = inputs(each)
        operands = [a, b]
        if each.op_type != "Mul":
            given = scalar(b, op, beside=a)
            if each.op_type == "Div" and given:
                number, operands = number / given, [a]
            elif each.op_type == "Pow" and given in (2, 3):
                operands = [a] * int(given)
            else:
                factors.append(each.outputs[0])
                continue
        for value, other in zip(operands, [b, a, a]):
            has_room = len(factors) + len(pending) < _MOST_FACTORS
            if (given := scalar(value, op, beside=other)) is not None:
                number *= given
            elif each.op_type != "Pow" and has_room and (inner := private_to(value, "Div", "Mul", "Pow")):
                pending.append(inner)
            else:
                factors.append(value)
    return number, factors


def _product_of(value: ir.Value | None, op: Builder) -> tuple[float, list[ir.Value]]:
    inner = private_to(value, "Div", "Mul", "Pow")
    return _product(inner, op) if inner else (1.0, [value] if value else [])


def _is(number: float, exact: float, dtype: ir.DataType) -> bool:
    """Whether a constant is a mathematical one, as nearly as its dtype can say."""
    return math.isclose(number, exact, rel_tol=2 * float(np.finfo(dtype.numpy()).eps))


@rule("Mul", "Div")
def fuse_gelu(node: ir.Node, op: Builder) -> Replacement:
    """x / 2 * (1 + Erf(x / √2)) = Gelu(x), and likewise its form with Tanh, from opset 20."""
    if op.opset < 20 or (dtype := op.dtype(node.inputs[0])) not in _FUSED_DTYPES:
        return None
    half, factors = _product(node, op)
    if half != 0.5 or len(factors) != 2:
        return None
    x, gate = factors if _curve_in(factors[1], op) else reversed(factors)
    if not (curve := _curve_in(gate, op)):
        return None
    require_smooth_users(node, op)
    slope, argument = _product_of(curve.inputs[0], op)
    if curve.op_type == "Erf":
        return op.Gelu(x) if argument == [x] and _is(slope, math.sqrt(0.5), dtype) else None
    if not _is(slope, math.sqrt(2 / math.pi), dtype) or not _is_cubic(argument, x, op):
        return None
    return op.Gelu(x, approximate="tanh")


def _curve_in(gate: ir.Value, op: Builder) -> ir.Node | None:
    """The Erf or Tanh in `curve + 1`."""
    if not (add := private_to(gate, "Add")):
        return None
    return next((private_to(a, "Erf", "Tanh") for a, b in both_ways(add) if scalar(b, op, beside=a) == 1), None)


def _is_cubic(factors: list[ir.Value], x: ir.Value, op: Builder) -> bool:
    """Whether the factors make x + 0.044715 x³, as a sum or as x times a sum."""
    rest = [factor for factor in factors if factor is not x]
    if len(rest) != 1 or len(factors) > 2 or not (add := private_to(rest[0], "Add")):
        return False
    for first, second in both_ways(add):
        if first is x if len(factors) == 1 else scalar(first, op, beside=x) == 1:
            weight, powers = _product_of(second, op)
            return powers == [x] * (4 - len(factors)) and _is(weight, 0.044715, op.dtype(x))
    return False


@rule("Mul(x, gate := HardSigmoid(x, beta=0.5))")
def fuse_hard_swish(node: ir.Node, op: Builder, x: ir.Value, gate: ir.Node) -> Replacement:
    """x * HardSigmoid(x) with alpha 1/6 and beta 1/2 = HardSwish(x), from opset 14."""
    if op.opset < 14 or op.dtype(x) not in _FUSED_DTYPES:
        return None
    return op.HardSwish(x) if _is(attribute(gate, "alpha", 0.2), 1 / 6, ir.DataType.FLOAT) else None


@rule("Div(x, Sqrt(Add(mean := ReduceMean(square, ...), epsilon := number)))")
def fuse_normalization(
    node: ir.Node, op: Builder, x: ir.Value, mean: ir.Node, square: ir.Value, epsilon: float
) -> Replacement:
    """x / Sqrt(mean(x²) + ε) over the last axes = RMSNormalization(x), from opset 23.

    Where x is y - mean(y), it is LayerNormalization(y), from opset 17.
    """
    if op.opset < 17 or op.dtype(x) not in _FUSED_DTYPES or _product_of(square, op) != (1, [x, x]):
        return None
    require_smooth_users(node, op)
    axis = _first_of_last_axes(mean, op)
    ones = np.ones(static(op.dims(x)[axis:]), op.dtype(x).numpy())
    if ones.size > 2**16:
        return None
    if (centring := made_by(x, "Sub")) and (centre := private_to(centring.inputs[1], "ReduceMean")):
        alone = len(x.consumers()) == 2 and not x.is_graph_output()
        if alone and centre.inputs[0] is centring.inputs[0] and _first_of_last_axes(centre, op) == axis:
            return op.LayerNormalization(centring.inputs[0], ones, axis=axis, epsilon=epsilon)
    return op.RMSNormalization(x, ones, axis=axis, epsilon=epsilon) if op.opset >= 23 else None


def _first_of_last_axes(mean: ir.Node, op: Builder) -> int:
    axes, rank = reduced_axes(mean, op.facts), len(op.dims(mean.inputs[0]))
    if not axes or axes != list(range(axes[0], rank)) or not attribute(mean, "keepdims", 1):
        raise Unknown("the mean is not over the last axes, or does not keep them")
    return axes[0] - rank


@rule("Div(e := Exp(Sub(x, peak := ReduceMax(x, ..., keepdims=1))), total := ReduceSum(e, ..., keepdims=1))")
def fuse_softmax(node: ir.Node, op: Builder, x: ir.Value, peak: ir.Node, total: ir.Node) -> Replacement:
    """e / sum(e), where e = Exp(x - max(x)) along one axis, = Softmax(x). Before opset 13 it must be the last."""
    axes = reduced_axes(total, op.facts)
    if len(axes) != 1 or reduced_axes(peak, op.facts) != axes or (op.opset < 13 and axes != [len(op.dims(x)) - 1]):
        return None
    require_smooth_users(node, op)
    return op.Softmax(x, axis=axes[0])


@rule("Add(product := (Gemm | MatMul)(a, b), c)")
def fuse_gemm(node: ir.Node, op: Builder, product: ir.Node, a: ir.Value, b: ir.Value, c: ir.Value) -> Replacement:
    """MatMul(a, b) + c = Gemm(a, b, c) for float matrices, unless c widens the product."""
    if op.dtype(c) not in (*WIDE_FLOATS, ir.DataType.FLOAT16) or (len(op.dims(a)), len(op.dims(b))) != (2, 2):
        return None
    # Runtimes look for a quantised MatMul by its neighbours.
    is_quantised = made_by(a, "DequantizeLinear") or made_by(b, "DequantizeLinear")
    if is_quantised or not keeps_shape(node, product.outputs[0], op):
        return None
    require_smooth_users(node, op)  # a long sum then starts from c
    return op.Gemm(a, b, c, **(dict(product.attributes) | {"beta": None}))


@rule("Gemm", "MatMul")
def transpose_inside_gemm(node: ir.Node, op: Builder) -> Replacement:
    """A Gemm, or a MatMul of float matrices, reads a transposed operand through transA or transB."""
    for position, flag in enumerate(("transA", "transB")):
        if (swap := private_to(node.inputs[position], "Transpose")) and permutation(swap, op.facts) == [1, 0]:
            if op.dtype(node.outputs[0]) not in WIDE_FLOATS or len(op.dims(node.inputs[1 - position])) != 2:
                return None
            if node.op_type == "MatMul" and (op.opset < 11 or made_by(swap.inputs[0], "DequantizeLinear")):
                return None
            operands = [swap.inputs[0] if at == position else value for at, value in enumerate(node.inputs)]
            return op.Gemm(*operands, **(dict(node.attributes) | {flag: 1 - attribute(node, flag, 0)}))
    return None
