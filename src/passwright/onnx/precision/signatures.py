"""Which of a node's inputs and outputs can have a narrower dtype, and whether a backend would then take the node."""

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
from passwright.onnx.precision.float16 import LARGEST
from passwright.planning.support import Combination, Support, Verdict
from passwright.planning.view import Op

_KIND = ir.DataType
Narrower = Mapping[ir.DataType, ir.DataType]
TO_FLOAT16: Narrower = {_KIND.FLOAT: _KIND.FLOAT16}
TO_INT32: Narrower = {_KIND.INT64: _KIND.INT32}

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
    if found is None or node.domain or node.op_type in _ALWAYS_WIDE or subgraphs(node):
        return signature
    if any(facts[value].dtype is None for value in values):
        return signature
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


def narrow_array(dtype: ir.DataType, array: np.ndarray) -> np.ndarray:
    """Finite numbers that the dtype can't hold become its largest, which is right for a bound."""
    if dtype.is_integer():
        return np.asarray(np.clip(array, dtype.min, dtype.max), dtype.numpy())
    with np.errstate(over="ignore"):
        narrow = np.array(array, dtype.numpy())
    narrow[np.isinf(narrow) & np.isfinite(array)] = LARGEST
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


def narrowing_for(backend: Support, op: OnnxOp, choices: Sequence[Narrower]) -> Narrower | None:
    """The first of the choices with which the backend takes the node. The backend must be bound to the model."""
    for narrower in choices:
        signature = narrow_signature(op.node, op.facts, narrower)
        if any(signature) and backend.check(_twin(op.node, op.facts, signature)):
            return narrower
    return None


def _twin(node: ir.Node, facts: Facts, signature: Signature) -> OnnxOp:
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


NARROWINGS = (TO_INT32, TO_FLOAT16, {**TO_INT32, **TO_FLOAT16})


class OnceNarrowed(Combination):
    """A backend as it will answer once dtypes are narrowed. Exact lowerings come first, and aim at this."""

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, OnnxOp)
        verdict = self.parts[0].check(op)
        if verdict or narrowing_for(self.parts[0], op, NARROWINGS) is None:
            return verdict
        return Verdict(True, f"{op.type} is taken in narrower dtypes")
