"""Comparisons, truth values and selection, for backends that have only arithmetic."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.operators import attribute
from passwright.onnx.lowering.conditions import INTEGERS, lowering_rule, operands
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs

_BOOL, _INT32 = ir.DataType.BOOL, ir.DataType.INT32
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_SWAPPED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual", "Less": "Greater", "LessOrEqual": "GreaterOrEqual"}


@lowering_rule(*_SWAPPED)
def swap_comparison(node: ir.Node, op: Builder) -> Replacement:
    """a < b is b > a, and so on."""
    return op.build(_SWAPPED[node.op_type], *reversed(node.inputs))


@lowering_rule("Greater", "Less")
def compare_by_max(node: ir.Node, op: Builder) -> Replacement:
    """For integers, a < b where Max(a, b) - a is not 0."""
    a, b = operands(node, op, INTEGERS)
    return op.Cast(op.Sub(op.Max(a, b), a if node.op_type == "Less" else b), to=_BOOL)


@lowering_rule("GreaterOrEqual", "LessOrEqual")
def compare_by_opposite(node: ir.Node, op: Builder) -> Replacement:
    """For integers, a <= b is Not(a > b)."""
    return op.Not((op.Greater if node.op_type == "LessOrEqual" else op.Less)(*operands(node, op, INTEGERS)))


@lowering_rule("Equal")
def equal_by_difference(node: ir.Node, op: Builder) -> Replacement:
    """a == b where a - b is 0, for integers, and for float32 if b is a finite constant."""
    a, b = operands(node, op, (*INTEGERS, ir.DataType.FLOAT))
    if op.dtype(a) not in INTEGERS and not np.isfinite(op.array(b)).all():
        return None
    return op.Not(op.Cast(op.Sub(a, b), to=_BOOL))


@lowering_rule("IsNaN")
def nan_as_unequal(node: ir.Node, op: Builder) -> Replacement:
    """IsNaN(x) = Not(x == x)."""
    (x,) = operands(node, op)
    return op.Not(op.Equal(x, x))


@lowering_rule("And", "Not", "Or", "Xor")
def logic_as_arithmetic(node: ir.Node, op: Builder) -> Replacement:
    """On 0 and 1, And is a product, Or a sum, Xor a difference, and Not is 1 - x."""
    numbers = [op.Cast(value, to=_INT32) for value in node.inputs]
    if node.op_type == "Not":
        return op.Cast(op.Sub(1, *numbers), to=_BOOL)
    combine = {"And": op.Mul, "Or": op.Add, "Xor": op.Sub}[node.op_type]
    return op.Cast(combine(*numbers), to=_BOOL)


@lowering_rule("Where")
def where_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """Where(c, a, b), for single constants a and b, = Gather([b, a], c)."""
    condition, a, b = inputs(node)
    if op.dims(condition) != op.dims(node.outputs[0]) or any(set(op.dims(each)) - {1} for each in (a, b)):
        return None
    choices = np.concatenate([op.array(b).ravel(), op.array(a).ravel()])
    return op.Gather(choices, op.Cast(condition, to=ir.DataType.INT64))


@lowering_rule("Where")
def where_as_arithmetic(node: ir.Node, op: Builder) -> Replacement:
    """For integers, Where(c, a, b) = b + c * (a - b). A float's NaN or infinity would leak through."""
    condition, a, b = inputs(node)
    if op.dtype(a) not in INTEGERS:
        return None
    return op.Add(b, op.Mul(op.Cast(condition, to=op.dtype(a)), op.Sub(a, b)))


@lowering_rule("Max", "Min")
def extreme_as_where(node: ir.Node, op: Builder) -> Replacement:
    """For integers, Max(a, b) = Where(a > b, a, b)."""
    if len(node.inputs) != 2:
        return None
    a, b = operands(node, op, INTEGERS)
    return op.Where((op.Greater if node.op_type == "Max" else op.Less)(a, b), a, b)


@lowering_rule("Cast")
def cast_as_dequantize(node: ir.Node, op: Builder) -> Replacement:
    """A Cast of 8-bit integers to float32 is a DequantizeLinear with a scale of 1."""
    (x,) = operands(node, op, _BYTES)
    if op.dtype(node.outputs[0]) != ir.DataType.FLOAT:
        return None
    return op.DequantizeLinear(x, np.float32(1), np.zeros((), op.dtype(x).numpy()))


@lowering_rule("Cast")
def cast_through_int32(node: ir.Node, op: Builder) -> Replacement:
    """A Cast of booleans or small integers is a Cast to int32, and one from there."""
    (x,) = operands(node, op, (_BOOL, *_BYTES, ir.DataType.INT16, ir.DataType.UINT16))
    if op.dtype(node.outputs[0]) == _INT32:
        return None
    return op.Cast(op.Cast(x, to=_INT32), to=attribute(node, "to"))


@lowering_rule("Sign")
def sign_as_extremes(node: ir.Node, op: Builder) -> Replacement:
    """For integers, Sign(x) = Clip(x, -1, 1)."""
    (x,) = operands(node, op, INTEGERS)
    return op.Min(op.Max(x, -1), 1)
