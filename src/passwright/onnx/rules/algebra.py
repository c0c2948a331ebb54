"""Small identities of arithmetic, logic and casts."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.builder import Builder, Replacement, rule
from passwright.onnx.operators import attribute, optional_input
from passwright.onnx.rules.matching import WIDE_FLOATS, both_ways, made_by, private_to, require_smooth_users, scalar

_KIND = ir.DataType
_PLAIN = (_KIND.BOOL, _KIND.FLOAT16, *WIDE_FLOATS, _KIND.INT8, _KIND.INT16, _KIND.INT32, _KIND.INT64, _KIND.UINT8)
_OPPOSITE = {"Greater": "LessOrEqual", "GreaterOrEqual": "Less", "Less": "GreaterOrEqual", "LessOrEqual": "Greater"}


@rule("CastLike")
def cast_to_known_dtype(node: ir.Node, op: Builder) -> Replacement:
    """CastLike(x, y) = Cast(x) to the dtype of y."""
    return op.Cast(node.inputs[0], to=op.dtype(node.inputs[1]), **node.attributes)


@rule("Cast")
def merge_casts(node: ir.Node, op: Builder) -> Replacement:
    """Cast(Cast(x)) = Cast(x), if the first loses nothing."""
    if not (inner := made_by(node.inputs[0], "Cast")):
        return None
    x = inner.inputs[0]
    source, middle, wanted = op.dtype(x), op.dtype(node.inputs[0]), attribute(node, "to")
    if not all(kind in _PLAIN for kind in (source, middle, wanted)) or not np.can_cast(source.numpy(), middle.numpy()):
        return None
    # NumPy calls int64 to float64 safe; and a float saturates where an integer wraps around.
    if source.is_integer() and middle.is_floating_point() and (source == _KIND.INT64 or wanted != source):
        return None
    return x if wanted == source else op.copy(node, x)


@rule("Mul")
def divide_instead_of_reciprocal(node: ir.Node, op: Builder) -> Replacement:
    """x * Reciprocal(y) = x / y, and so is x * (1 / y)."""
    for x, other in both_ways(node):
        if (inverse := private_to(other, "Div", "Reciprocal")) and op.dtype(x) in WIDE_FLOATS:
            y = inverse.inputs[-1]
            if y is not None and (inverse.op_type == "Reciprocal" or scalar(inverse.inputs[0], op, beside=y) == 1):
                require_smooth_users(node, op)
                return op.Div(x, y)
    return None


@rule("Add", "Sub")
def absorb_negation(node: ir.Node, op: Builder) -> Replacement:
    """x + Neg(y) = x - y, and x - Neg(y) = x + y."""
    for x, other in both_ways(node):
        if negation := private_to(other, "Neg"):
            return (op.Sub if node.op_type == "Add" else op.Add)(x, negation.inputs[0])
    return None


@rule("Add", "Mul")
def merge_integer_constants(node: ir.Node, op: Builder) -> Replacement:
    """(x + a) + b = x + (a + b) and (x * a) * b = x * (a * b), for integers."""
    for value, b in both_ways(node):
        if op.is_constant(b) and op.dtype(b).is_integer() and (inner := private_to(value, node.op_type)):
            for x, a in both_ways(inner):
                if op.is_constant(a) and 1 in (op.array(a).size, op.array(b).size):
                    with np.errstate(all="ignore"):
                        combined = (np.add if node.op_type == "Add" else np.multiply)(op.array(a), op.array(b))
                    return op.copy(node, x, combined)
    return None


@rule("Where")
def swap_negated_where(node: ir.Node, op: Builder) -> Replacement:
    """Where(Not(c), a, b) = Where(c, b, a)."""
    condition, a, b = node.inputs
    return op.copy(node, negation.inputs[0], b, a) if (negation := made_by(condition, "Not")) else None


@rule("Not")
def invert_integer_comparison(node: ir.Node, op: Builder) -> Replacement:
    """Not(a < b) = a >= b and the like, for integers, which are never NaN."""
    comparison = private_to(node.inputs[0], *_OPPOSITE)
    if op.opset < 12 or not comparison or op.dtype(comparison.inputs[0]) not in (_KIND.INT32, _KIND.INT64):
        return None
    return op._build(_OPPOSITE[comparison.op_type], *comparison.inputs)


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
