"""Small identities of arithmetic, logic and casts."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import WIDE_FLOATS, private_to
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.rounding import require_smooth_users

_KIND = ir.DataType
_PLAIN = (_KIND.BOOL, _KIND.FLOAT16, *WIDE_FLOATS, _KIND.INT8, _KIND.INT16, _KIND.INT32, _KIND.INT64, _KIND.UINT8)
_OPPOSITE = {"Greater": "LessOrEqual", "GreaterOrEqual": "Less", "Less": "GreaterOrEqual", "LessOrEqual": "Greater"}


@rule("CastLike")
def cast_to_known_dtype(node: ir.Node, op: Builder) -> Replacement:
    """CastLike(x, y) = Cast(x) to the dtype of y."""
    return op.Cast(node.inputs[0], to=op.dtype(node.inputs[1]), **node.attributes)


@rule("Cast(shared(Cast(x)))")
def merge_casts(node: ir.Node, op: Builder, x: ir.Value) -> Replacement:
    """Cast(Cast(x)) = Cast(x), if the first loses nothing."""
    source, middle, wanted = op.dtype(x), op.dtype(node.inputs[0]), attribute(node, "to")
    if not all(kind in _PLAIN for kind in (source, middle, wanted)) or not np.can_cast(source.numpy(), middle.numpy()):
        return None
    # NumPy calls int64 to float64 safe; and a float saturates where an integer wraps around.
    if source.is_integer() and middle.is_floating_point() and (source == _KIND.INT64 or wanted != source):
        return None
    return x if wanted == source else op.copy(node, x)


@rule("Mul(x, Reciprocal(y) | Div(1, y))")
def divide_instead_of_reciprocal(node: ir.Node, op: Builder, x: ir.Value, y: ir.Value) -> Replacement:
    """x * Reciprocal(y) = x / y, and so is x * (1 / y)."""
    if op.dtype(x) not in WIDE_FLOATS:
        return None
    require_smooth_users(node, op)
    return op.Div(x, y)


@rule("(Add | Sub)(x, Neg(y))")
def absorb_negation(node: ir.Node, op: Builder, x: ir.Value, y: ir.Value) -> Replacement:
    """x + Neg(y) = x - y, and x - Neg(y) = x + y."""
    return (op.Sub if node.op_type == "Add" else op.Add)(x, y)


@rule("Add(Add(x, a := constant), b := constant) | Mul(Mul(x, a := constant), b := constant)")
def merge_integer_constants(node: ir.Node, op: Builder, x: ir.Value, a: ir.Value, b: ir.Value) -> Replacement:
    """(x + a) + b = x + (a + b) and (x * a) * b = x * (a * b), for integers."""
    if not op.dtype(b).is_integer() or 1 not in (op.array(a).size, op.array(b).size):
        return None
    with np.errstate(all="ignore"):
        return op.copy(node, x, (np.add if node.op_type == "Add" else np.multiply)(op.array(a), op.array(b)))


@rule("Where(shared(Not(c)), a, b)")
def swap_negated_where(node: ir.Node, op: Builder, c: ir.Value, a: ir.Value, b: ir.Value) -> Replacement:
    """Where(Not(c), a, b) = Where(c, b, a)."""
    return op.copy(node, c, b, a)


@rule("Not(comparison := (Greater | GreaterOrEqual | Less | LessOrEqual)(a, b))")
def invert_integer_comparison(node: ir.Node, op: Builder, comparison: ir.Node, a: ir.Value, b: ir.Value) -> Replacement:
    """Not(a < b) = a >= b and the like, for integers, which are never NaN."""
    if op.opset < 12 or op.dtype(a) not in (_KIND.INT32, _KIND.INT64):
        return None
    return op.build(_OPPOSITE[comparison.op_type], a, b)


@rule("Clip", "Relu")
def merge_clips(node: ir.Node, op: Builder) -> Replacement:
    """A Clip or Relu of another is one Clip, whose bounds are the first's as the second clips them."""
    inner = private_to(node.inputs[0], "Clip", "Relu")
    if not inner or op.dtype(node.inputs[0]) != _KIND.FLOAT:
        return None

    def bounds(clip: ir.Node) -> tuple[float, float]:
        if clip.op_type == "Relu":
            return 0.0, np.inf
        most = float(np.finfo(np.float32).max)  # a bound that is left out still stops an infinity
        low, high = (optional_input(clip, position) for position in (1, 2))
        return (
            attribute(clip, "min", -most) if low is None else op.array(low).item(),
            attribute(clip, "max", most) if high is None else op.array(high).item(),
        )

    (low, high), (outer_low, outer_high) = bounds(inner), bounds(node)
    if not (low <= high and outer_low <= outer_high):
        return None
    low, high = (min(max(bound, outer_low), outer_high) for bound in (low, high))
    return op.Clip(inner.inputs[0], min=float(low), max=float(high))
