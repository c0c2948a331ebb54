"""Small changes to a model, each aimed at something that rules forget. A mutant need not be valid."""

import math
import random
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.graph import weights
from passwright.onnx.graph.names import Names
from passwright.onnx.graph.operators import attribute_kinds, schema
from passwright.onnx.graph.walk import defined
from passwright.onnx.io import reader
from passwright.onnx.rules.annotation import InferShapes
from passwright.onnx.rules.cleanup import LiftConstants

SPECIAL_FLOATS = (0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan)

_OPSETS = (7, 9, 10, 11, 12, 13, 14, 17, 18, 20, 21, 23)
_DTYPES = (ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64)
_WORDS = {
    "approximate": ("none", "tanh"),
    "auto_pad": ("SAME_LOWER", "SAME_UPPER", "VALID"),
    "mode": ("constant", "edge", "reflect", "CRD", "DCR"),
    "reduction": ("add", "mul", "none"),
}

Mutation = Callable[[ir.Model, random.Random], ir.Model | None]


def mutate(model: ir.Model, rng: random.Random) -> ir.Model:
    """Change the model in one way. Its outputs are then declared afresh."""
    LiftConstants().run(model)
    model = rng.choice(_MUTATIONS)(model, rng) or model
    for node in model.graph:
        for value in node.outputs:
            value.type = value.shape = None
    InferShapes().run(model)
    for value in model.graph.outputs:
        value.shape = None if value.producer() else value.shape
    return model


def _leaves(model: ir.Model) -> list[ir.Value]:
    return [value for value in defined(model.graph) if value.producer() is None and value.shape is not None]


def _set_array(value: ir.Value, array: np.ndarray) -> None:
    value.const_value = tensor = weights.from_array(array)
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)


def _set_dims(value: ir.Value, dims: list[int | ir.SymbolicDim]) -> None:
    if value.const_value is None:
        value.shape = ir.Shape(dims)
    elif all(isinstance(dim, int) for dim in dims):
        _set_array(value, np.resize(value.const_value.numpy(), ir.Shape(dims).numpy()))


def _resize(model: ir.Model, rng: random.Random) -> None:
    """One size becomes another, or becomes dynamic, wherever it appears."""
    if not (present := [dim for value in model.graph.inputs for dim in value.shape or ()]):
        return
    old = rng.choice(present)
    sizes: list[int | ir.SymbolicDim] = [1, 1, 2, 3, 5, ir.SymbolicDim(f"size_{old}"), ir.SymbolicDim(None)]
    new = rng.choice(sizes)
    for value in _leaves(model):
        array = None if value.const_value is None else value.const_value.numpy()
        if array is not None and array.dtype == np.int64 and isinstance(old, int) and isinstance(new, int):
            _set_array(value, np.where(array == old, new, array))
        else:
            _set_dims(value, [new if dim == old else dim for dim in value.shape or ()])


def _change_rank(model: ir.Model, rng: random.Random) -> None:
    leaves, size = _leaves(model), rng.choice([1, 1, 2, 3])
    for value in list(model.graph.inputs) if rng.random() < 0.5 else rng.sample(leaves, min(1, len(leaves))):
        dims = list(value.shape or ())
        _set_dims(value, rng.choice([[size, *dims], [size, *dims], [*dims, 1], [1, 1, 1, *dims], dims[1:]]))


def _broadcast(model: ir.Model, rng: random.Random) -> None:
    if shaped := [value for value in _leaves(model) if value.shape]:
        value = rng.choice(shaped)
        dims = list(value.shape or ())
        dims[rng.randrange(len(dims))] = 1
        _set_dims(value, dims)


def _change_dtype(model: ir.Model, rng: random.Random) -> None:
    dtype = rng.choice(_DTYPES)
    for value in _leaves(model):
        if value.dtype == ir.DataType.FLOAT:
            value.type = ir.TensorType(dtype)
            if value.const_value is not None:
                with np.errstate(all="ignore"):
                    _set_array(value, value.const_value.numpy().astype(dtype.numpy()))


def _change_opset(model: ir.Model, rng: random.Random) -> ir.Model | None:
    """Convert the model or, where that can't be done, just declare the other opset."""
    version = rng.choice(_OPSETS)
    try:
        return reader.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), version))
    except Exception:
        model.opset_imports[""] = version
        return None


def _add_user(model: ir.Model, rng: random.Random) -> None:
    graph = model.graph
    if inner := [value for value in defined(graph) if value.name and value.uses() and not value.is_graph_output()]:
        value = rng.choice(inner)
        if value.producer() is None or rng.random() < 0.5:
            graph.append(ir.node("Identity", [value], outputs=[ir.val(Names.of_values([graph]).claim("second"))]))
            value = graph[-1].outputs[0]
        graph.outputs.append(value)


def _change_constant(model: ir.Model, rng: random.Random) -> None:
    held = [value for value in _leaves(model) if value.const_value is not None and value.const_value.size]
    if not held or (tensor := (value := rng.choice(held)).const_value) is None:
        return
    array = tensor.numpy().copy()
    at = rng.randrange(array.size)
    old = array.flat[at].item()
    if array.dtype.kind == "f":
        array.flat[at] = rng.choice([*SPECIAL_FLOATS, -old, old * 1.02, old + 1e-9, 2, 0.5])
    elif array.dtype.kind in "ib" and abs(old) < 100:
        array.flat[at] = rng.choice([0, 1, -1, -old, old - 1, old + 1]) if array.dtype.kind == "i" else not old
    _set_array(value, array)


def _change_attribute(model: ir.Model, rng: random.Random) -> None:
    node = rng.choice(list(model.graph))
    found = schema(node.op_type, node.domain, model.opset_imports.get(node.domain, 1))
    if found is None or not found.attributes:
        return
    name = rng.choice(sorted(found.attributes))
    kind, held = attribute_kinds(found)[name], node.attributes.get(name)
    value: object = None
    if name == "to":
        value = rng.choice([*_DTYPES, ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.UINT8])
    elif kind is ir.AttributeType.INT:
        value = rng.choice([0, 1, 2, -1, -2] if name in ("axis", "end", "start") else [0, 1])
    elif kind is ir.AttributeType.FLOAT:
        value = rng.choice([0.25, 0.5, 2.0])
    elif kind is ir.AttributeType.STRING and name in _WORDS:
        value = rng.choice(_WORDS[name])
    elif kind is ir.AttributeType.INTS and held and held.value:
        old = held.value
        value = rng.sample(old, len(old)) if name == "perm" else [each + rng.randint(0, 1) for each in old]
    if value is not None:
        node.attributes[name] = ir.Attr(name, kind, value)
    elif kind is not ir.AttributeType.GRAPH:
        node.attributes.pop(name, None)


def _swap_operands(model: ir.Model, rng: random.Random) -> None:
    if pairs := [node for node in model.graph if len(node.inputs) == 2]:
        node = rng.choice(pairs)
        for position, value in enumerate(node.inputs[::-1]):
            node.replace_input_with(position, value)


def _make_overridable(model: ir.Model, rng: random.Random) -> None:
    floats = [v for v in model.graph.initializers.values() if v.dtype == ir.DataType.FLOAT and not v.is_graph_input()]
    model.graph.inputs.extend(rng.sample(floats, min(1, len(floats))))


_MUTATIONS: list[Mutation] = [_resize, _change_rank, _broadcast, _change_dtype, _change_opset, _add_user]
_MUTATIONS += [_swap_operands, _make_overridable, *[_change_constant, _change_attribute] * 2]
