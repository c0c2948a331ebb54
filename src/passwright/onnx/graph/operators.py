"""What the ONNX standard says of its operators: their families, and their arguments in every opset."""

import functools
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.graph.walk import op_name
from passwright.onnx.graph.weights import from_array, is_readable, is_sparse
from passwright.passes.errors import Unknown

INT64_MAX = 2**63 - 1

UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu""".split()  # noqa: SIM905
)
"""Element-wise, with one input, whose dtype the output has."""
COMPARISONS = frozenset(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"))
BROADCASTING = COMPARISONS | frozenset(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor".split()  # noqa: SIM905
)
"""Element-wise, with inputs that broadcast against each other."""
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
RESHAPES = frozenset(("Flatten", "Reshape", "Squeeze", "Unsqueeze"))
"""These keep the elements and their order."""

_SELECT_FROM_FIRST = RESHAPES | frozenset(
    """Compress DepthToSpace Expand Gather GatherElements GatherND GlobalMaxPool Identity MaxPool ReduceMax ReduceMin
    ReverseSequence Slice SpaceToDepth Split Tile Transpose Trilu""".split()  # noqa: SIM905
)
_SELECT_FROM = {"Pad": (0, 2), "ScatterElements": (0, 2), "ScatterND": (0, 2), "Where": (1, 2)}

RANDOM_OPS = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)

COMMUTATIVE = frozenset(("Add", "And", "Equal", "Mul", "Or", "Xor"))

ARRAY_DTYPES = frozenset(
    kind for kind in ir.DataType if kind and kind.numpy().kind in "biufO" and kind.numpy().isbuiltin == 1
)
"""The dtypes that onnxruntime takes and gives as NumPy arrays."""

# Arguments that were attributes until some opset, and are inputs since: name -> (position, that opset).
MOVED_TO_INPUT: dict[str, dict[str, tuple[int, int]]] = {
    "Clip": {"min": (1, 11), "max": (2, 11)},
    "Pad": {"pads": (1, 11), "value": (2, 11), "axes": (3, 11)},
    "Slice": {"starts": (1, 10), "ends": (2, 10), "axes": (3, 10), "steps": (4, 10)},
    "Split": {"split": (1, 13)},
    "Squeeze": {"axes": (1, 13)},
    "Unsqueeze": {"axes": (1, 13)},
    **{name: {"axes": (1, 13 if name == "ReduceSum" else 18)} for name in REDUCTIONS},
}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    if found is None:
        return default
    if found.ref_attr_name is not None:
        raise Unknown
    return found.value


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def selected_inputs(node: ir.Node) -> list[int]:
    """For an op that only moves or picks elements, the positions of the inputs that they come from. Else empty.

    Pad and Trilu may also put zeros among them.
    """
    is_filled = op_name(node) == "Pad" and attribute(node, "value")
    if node.domain or attribute(node, "reduction", "none") != "none" or is_filled:
        return []
    if node.op_type in ("Clip", "Concat", "Max", "Min"):
        positions: Iterable[int] = range(len(node.inputs))
    else:
        positions = (0,) if node.op_type in _SELECT_FROM_FIRST else _SELECT_FROM.get(node.op_type, ())
    return [position for position in positions if optional_input(node, position) is not None]


def stored_tensor(value: ir.Value, ir_version: int) -> ir.TensorProtocol | None:
    """The tensor that an initializer or a Constant node holds. An input's default is no constant.

    Nor is a sparse tensor, which a fold would make dense.
    """
    producer = value.producer()
    if producer is None:
        tensor = None if value.is_graph_input() and ir_version >= 4 else value.const_value
    elif producer.op_type == "Constant" and not producer.domain and len(producer.attributes.data) == 1:
        tensor = _constant_tensor(*producer.attributes.data.values())
    else:
        return None
    return tensor if tensor is not None and is_readable(tensor) and not is_sparse(tensor) else None


def _constant_tensor(held: ir.Attr) -> ir.TensorProtocol | None:
    if held.ref_attr_name is not None or held.name == "sparse_value":
        return None
    if held.name == "value":
        return cast(ir.TensorProtocol, held.value)  # `as_tensor` checks the protocol, which is slow
    dtype = np.float32 if "float" in held.name else np.int64 if "int" in held.name else object
    return from_array(np.array(held.value, dtype))


@functools.cache
def schema(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def attribute_kinds(found: onnx.defs.OpSchema) -> dict[str, ir.AttributeType]:
    return {name: ir.AttributeType(each.type) for name, each in found.attributes.items()}  # type: ignore[arg-type]
