"""Which inputs of a node are quantised, and to what."""

import enum

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import RANDOM_OPS, attribute, selected_inputs
from passwright.onnx.graph.walk import is_standard, subgraphs
from passwright.onnx.precision.integers.layers import weight_position
from passwright.planning.chips import IntScheme

_WITH_SETTINGS = ("Clip", "NonMaxSuppression", "Pad", "Resize", "Upsample")
"""Their bounds, fills and scales stay floats."""
_NORMS = ("InstanceNormalization", "LayerNormalization", "RMSNormalization")
_NEVER = (
    "CastLike",
    "Constant",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QuantizeLinear",
    "Range",
    "Shape",
    "Size",
)


class Role(enum.Enum):
    DATA = "an activation, or a constant that is treated as one"
    WEIGHT = "a layer's, with a scale for each channel or block"
    TABLE = "a layer's whose rows are looked up"
    FACTOR = "the second of two activations that a MatMul multiplies"
    GAIN = "a norm's scale"
    BIAS = "in int32, at the scale of the products that it is added to"


def is_quantisable(node: ir.Node, facts: Facts) -> bool:
    if node.domain or subgraphs(node) or node.op_type in _NEVER or node.op_type in RANDOM_OPS:
        return False
    if node.op_type.startswith("QLinear") or any(value and facts[value].dtype is None for value in node.inputs):
        return False
    return bool(roles(node, facts) or float_outputs(node, facts))


def roles(node: ir.Node, facts: Facts) -> dict[int, Role]:
    """By position, for the float inputs that are no settings."""
    given = node.inputs[:1] if node.op_type in _WITH_SETTINGS else node.inputs
    found = {at: Role.DATA for at, value in enumerate(given) if value and facts[value].dtype == ir.DataType.FLOAT}
    if (position := weight_position(node, facts)) is not None:
        found[position] = Role.WEIGHT if position else Role.TABLE
    elif 1 in found and is_standard(node, *_NORMS) and facts.tensor(node.inputs[1]):
        found[1] = Role.GAIN
    elif 1 in found and is_standard(node, "Gemm", "MatMul"):
        found[1] = Role.FACTOR
    if 2 in found and found.get(1) in (Role.WEIGHT, Role.GAIN) and (bias := facts.tensor(node.inputs[2])):
        channels = facts.dims(node.inputs[1]) if found[1] is Role.GAIN else (facts[node.outputs[0]].dims or ())[1:2]
        found[2] = Role.BIAS if tuple(bias.shape.numpy()) == channels else Role.DATA
    return found


def float_outputs(node: ir.Node, facts: Facts) -> list[ir.Value]:
    return [value for value in node.outputs if value.name != "" and facts[value].dtype == ir.DataType.FLOAT]


def keeps_grid(node: ir.Node, scheme: IntScheme) -> bool:
    """Whether its results are elements of its first input, or lie between them. Some kernels allow no other grid."""
    if node.op_type == "Resize":
        return bool(attribute(node, "mode") != "cubic" and not attribute(node, "extrapolation_value"))
    return node.op_type in ("TopK", *scheme.keep_grids) or (selected_inputs(node) == [0] and node.op_type != "Clip")
