"""The function bodies by which the ONNX standard defines some ops."""

from typing import Any

import onnx_ir as ir

import onnx
from passwright.onnx.graph.operators import RANDOM_OPS, attribute_kinds, schema
from passwright.onnx.graph.walk import lone_proto
from passwright.onnx.lowering.conditions import NUMBERS, lowering_rule
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rules.control import expand

_UNSTABLE = (
    *("GroupNormalization", "LayerNormalization", "MeanVarianceNormalization", "ReduceLogSumExp", "Softplus"),
    *("BlackmanWindow", "HammingWindow", "HannWindow"),
)
"""Their bodies overflow, or subtract nearly equal numbers as in E[x²] - E[x]², where a runtime's kernel does not."""
_SAFE_IN_FLOAT16 = ("CastLike", "Clip", "GreaterOrEqual", "LeakyRelu", "LessOrEqual", "PRelu", "Relu", "Softsign")
"""A kernel keeps its inner values in float32. Those of other bodies may leave float16's range."""


@lowering_rule(rounds=True)
def standard_function_body(node: ir.Node, op: Builder) -> Replacement:
    """An op that the standard defines as a function is that function's body."""
    found = schema(node.op_type, node.domain, op.opset)
    if found is None or node.op_type in RANDOM_OPS or node.op_type in _UNSTABLE or "Quantize" in node.op_type:
        return None
    if not node.inputs or op.dtype(node.inputs[0]) not in NUMBERS:
        return None
    if op.dtype(node.inputs[0]) == ir.DataType.FLOAT16 and node.op_type not in _SAFE_IN_FLOAT16:
        return None
    if op.dtype(node.inputs[0]).is_integer() and ir.AttributeType.FLOAT in attribute_kinds(found).values():
        return None  # the body would cast such an attribute to an integer
    return function_body(node, op)


def function_body(node: ir.Node, op: Builder) -> Replacement:
    """A copy of the body that the standard gives the node's op, or None."""
    found = schema(node.op_type, node.domain, op.opset)
    if found is None or not (body := _body(found, node, op)):
        return None
    proto = onnx.FunctionProto.FromString(body)
    # A body declares optional outputs that it does not make, unless the call asks for them.
    made = {name for inner in proto.node for name in inner.output}
    if not made.issuperset(proto.output[: len(node.outputs)]):
        return None
    del proto.output[len(node.outputs) :]
    function = ir.serde.deserialize_function(proto)
    defaults = (each.default_value for each in found.attributes.values() if each.default_value.name)
    function.attributes.update({default.name: ir.serde.deserialize_attribute(default) for default in defaults})
    # Bodies are written for the opset that brought their op, and ops have mostly gained only dtypes since.
    if all(_takes_the_same(inner.op_type, function.opset_imports.get("", 1), op.opset) for inner in function):
        function.opset_imports[""] = op.opset
    return expand(function, node, op)


def _takes_the_same(op_type: str, written_for: int, opset: int) -> bool:
    then, now = schema(op_type, "", written_for), schema(op_type, "", opset)
    if then is None or now is None or op_type in ("Hardmax", "LogSoftmax", "Softmax", "Split"):
        return then is not None and now is not None and then.since_version == now.since_version
    return set(then.attributes) <= set(now.attributes) and len(then.inputs) <= len(now.inputs)


def _body(found: Any, node: ir.Node, op: Builder) -> Any:
    """As bytes, and empty if there is none."""

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= op.opset), default=min(versions))

    if found.function_opset_versions:
        return found.get_function_with_opset_version(nearest(found.function_opset_versions))
    if not found.context_dependent_function_opset_versions:
        return b""
    types = [b"" if value is None else _type(value, op).SerializeToString() for value in node.inputs]
    version = nearest(found.context_dependent_function_opset_versions)
    return found.get_context_dependent_function_with_opset_version(version, lone_proto(node).SerializeToString(), types)


def _type(value: ir.Value, op: Builder) -> onnx.TypeProto:
    shape = [dim if isinstance(dim, int) else None for dim in op.dims(value)]
    return onnx.helper.make_tensor_type_proto(op.dtype(value), shape)
