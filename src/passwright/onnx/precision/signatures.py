"""Which of a node's inputs and outputs can have a narrower dtype, and what the node then looks like."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RANDOM_OPS, attribute, schema
from passwright.onnx.graph.walk import subgraphs
from passwright.onnx.precision.bodies import CONTROL_FLOW

Narrower = Mapping[ir.DataType, ir.DataType]
"""For each dtype that is to go, the one that stands in for it."""

_QUANTISING = ("DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear")
_ALWAYS_WIDE = ("Constant", "EyeLike", "MelWeightMatrix", "Range", *_QUANTISING, *(RANDOM_OPS - {"Dropout"}))


class Signature(NamedTuple):
    """The new dtypes of a node's inputs and outputs, by position. Those that stay are left out."""

    inputs: dict[int, ir.DataType]
    outputs: dict[int, ir.DataType]


def narrow_signature(node: ir.Node, facts: Facts, narrower: Narrower) -> Signature:
    """Operands that the op ties to one dtype change together, and only if one of them is no constant."""
    signature, found = Signature({}, {}), schema(node.op_type, node.domain, facts.opset)
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name != ""]
    if found is None or node.domain or node.op_type in _ALWAYS_WIDE:
        return signature
    if any(facts[value].dtype is None for value in values):
        return signature
    if subgraphs(node):
        return _control_flow_signature(node, facts, narrower) if node.op_type in CONTROL_FLOW else signature
    tied: dict[str, list[tuple[dict[int, ir.DataType], int, ir.Value]]] = {}
    allowed = {each.type_str: each.types for each in (*found.inputs, *found.outputs)}
    for side, formal, actual in zip(signature, (found.inputs, found.outputs), (node.inputs, node.outputs)):
        for position, value in enumerate(actual):
            if value is not None and value.name != "":
                tied.setdefault(formal[min(position, len(formal) - 1)].type_str, []).append((side, position, value))
    for variable, members in tied.items():
        dtype = narrower.get(facts.dtype(members[0][2]))
        varies = any(facts.tensor(value) is None for _, _, value in members)
        # onnxruntime's norms want their weights in the dtype of their input, although the standard does not.
        if (
            dtype
            and (varies or node.op_type.endswith("Normalization"))
            and f"tensor({dtype.name.lower()})" in allowed[variable]
        ):
            for side, position, _ in members:
                side[position] = dtype
    return signature


def _control_flow_signature(node: ir.Node, facts: Facts, narrower: Narrower) -> Signature:
    """All its floats change, and its bodies with them. Its integers stay, as nothing bounds those inside."""

    def floats(values: Sequence[ir.Value | None]) -> dict[int, ir.DataType]:
        dtypes = {at: facts.dtype(value) for at, value in enumerate(values) if value is not None and value.name != ""}
        return {at: narrower[dtype] for at, dtype in dtypes.items() if dtype in narrower and dtype.is_floating_point()}

    return Signature(floats(node.inputs), floats(node.outputs))


def narrow_array(dtype: ir.DataType, array: np.ndarray) -> np.ndarray:
    """Finite numbers that the dtype can't hold become its largest, which is right for a bound."""
    if dtype.is_integer():
        return np.asarray(np.clip(array, dtype.min, dtype.max), dtype.numpy())
    with np.errstate(over="ignore"):
        narrow = np.array(array, dtype.numpy())
    narrow[np.isinf(narrow) & np.isfinite(array)] = dtype.max
    return np.asarray(np.copysign(narrow, array, out=narrow, casting="same_kind"))


def narrow_attributes(node: ir.Node, signature: Signature) -> list[ir.Attr]:
    """The attributes that decide the dtype of the result, as they must then be."""
    if (dtype := signature.outputs.get(0)) is None:
        return []
    if node.op_type == "ConstantOfShape":
        fill = np.zeros(1, np.float32) if (held := attribute(node, "value")) is None else held.numpy()
        return [ir.AttrTensor("value", weights.from_array(narrow_array(dtype, fill)))]
    return [ir.AttrInt64(name, dtype) for name in ("to", "output_datatype") if name in node.attributes] or (
        [ir.AttrInt64("output_datatype", dtype)] if node.op_type.endswith("Window") else []
    )


def narrow_twin(node: ir.Node, facts: Facts, signature: Signature) -> OnnxOp:
    """A loose node like this one in the narrower dtypes, for a backend to look at."""

    def like(
        value: ir.Value | None, dtype: ir.DataType | None, tensor: ir.TensorProtocol | None = None
    ) -> ir.Value | None:
        if value is None:
            return None
        if tensor is not None and dtype is not None:
            tensor = weights.derived(functools.partial(narrow_array, dtype), [tensor], dtype, tensor.shape.numpy())
        made = ir.Value(name=value.name, const_value=tensor)
        facts.assume(made, facts[value]._replace(dtype=dtype or facts[value].dtype))
        return made

    made = {v: like(v, signature.inputs.get(at), facts.tensor(v)) for at, v in enumerate(node.inputs)}
    outputs = [each for at, value in enumerate(node.outputs) if (each := like(value, signature.outputs.get(at)))]
    attributes = dict(node.attributes) | {each.name: each for each in narrow_attributes(node, signature)}
    inputs = [made[value] for value in node.inputs]
    return OnnxOp(ir.Node("", node.op_type, inputs, attributes.values(), outputs=outputs, name=node.name), facts)
