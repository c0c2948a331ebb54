"""Computing a node's outputs from constant inputs.

NumPy does the ops that only move elements, and arithmetic that IEEE 754 defines to the bit. onnxruntime does
the rest, so that a folded value is the very one that the model would have computed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.analysis.arguments import permutation, slice_index
from passwright.onnx.analysis.facts import Facts, static
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RESHAPES, attribute
from passwright.onnx.graph.walk import is_standard, lone_proto
from passwright.onnx.io.reference_session import session_from
from passwright.passes.errors import Unknown

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_EXACT = (*_FLOATS, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_ARITHMETIC: dict[str, Any] = {
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Sub": np.subtract,
    "Where": np.where,
}
_FLOAT_ARITHMETIC: dict[str, Any] = {"Div": np.divide, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt}


def evaluate(node: ir.Node, facts: Facts) -> list[ir.TensorProtocol]:
    """The outputs of a node whose inputs are all constant. Large ones are computed only when they are read."""
    inputs, output = [each for value in node.inputs if (each := facts.tensor(value)) is not None], node.outputs[0]
    if node.op_type in ("Shape", "Size"):  # these need not read a weight
        sizes = np.array(static(facts.elements(output)), np.int64)
        return [weights.from_array(sizes.reshape(static(facts.dims(output))))]
    try:
        compute = numpy_kernel(node, facts)
        if facts.dtype(output) != ir.DataType.STRING:
            return [weights.derived(compute, inputs, facts.dtype(output), static(facts.dims(output)))]
    except Unknown:
        pass
    except (ValueError, IndexError):
        raise Unknown from None  # the node is not valid, which is for the runtime to say
    if node.op_type in ("Div", "Mod") and inputs[0].dtype.is_integer():
        top, bottom = map(facts.array, node.inputs)
        if not bottom.all() or ((bottom == -1).any() and (top == inputs[0].dtype.min).any()):
            raise Unknown  # the processor traps on these, and the node may be in a branch that never runs
    return evaluate_on_runtime(node, facts)


def numpy_kernel(node: ir.Node, facts: Facts) -> Callable[..., Any]:
    """A NumPy function of the node's inputs that keeps no hold on the graph."""
    kind, x = node.op_type, node.inputs[0]
    if kind == "Transpose":
        perm = permutation(node, facts)
        return lambda data: data.transpose(perm)
    if kind == "Slice":
        index = slice_index(node, facts)
        return lambda data, *_: data[index]
    if kind == "Concat":
        axis = attribute(node, "axis")
        return lambda *parts: np.concatenate(parts, axis)
    shape, dtype = static(facts.dims(node.outputs[0])), facts.dtype(node.outputs[0])
    if kind in RESHAPES and math.prod(shape) == math.prod(static(facts.dims(x))):
        return lambda data, *_: data.reshape(shape)
    if kind == "Expand":
        return lambda data, _: np.broadcast_to(data, shape)
    if kind == "ConstantOfShape":
        fill = 0 if (value := attribute(node, "value")) is None else value.numpy().reshape(())
        return lambda _: np.full(shape, fill, dtype.numpy())
    if kind == "Gather" and facts.array(node.inputs[1]).size <= weights.SMALL:
        axis = attribute(node, "axis", 0)
        np.take(np.arange(static(facts.dims(x))[axis]), facts.array(node.inputs[1]))  # fail now, if ever
        return lambda data, indices: np.take(data, indices, axis)
    if facts.opset >= 7 and all(facts.dtype(value) in _EXACT for value in (*node.inputs, *node.outputs)):
        if kind == "Cast" and (dtype in _FLOATS or facts.dtype(x) not in _FLOATS or _fits_any_integer(x, facts)):
            return lambda data: data.astype(dtype.numpy())
        if found := _ARITHMETIC.get(kind) or (dtype in _FLOATS and _FLOAT_ARITHMETIC.get(kind)):
            return found  # type: ignore[no-any-return]
    raise Unknown


def _fits_any_integer(value: ir.Value | None, facts: Facts) -> bool:
    """Whether a small constant is in int32's range. What others cast to depends on the processor."""
    return math.prod(static(facts.dims(value))) <= weights.SMALL and bool((abs(facts.array(value)) < 2**31).all())


def evaluate_on_runtime(node: ir.Node, facts: Facts) -> list[ir.TensorProtocol]:
    """The outputs that onnxruntime gives for a node whose inputs are all constant."""
    proto = lone_proto(node)
    proto.output[:] = [f"out{at}" for at in range(len(node.outputs))]  # those that the node leaves out, too
    graph = onnx.GraphProto(name="fold", output=[onnx.ValueInfoProto(name=name) for name in proto.output])
    for name, value in zip(proto.input, node.inputs):
        if (tensor := facts.tensor(value)) is not None:
            graph.initializer.append(ir.serde.serialize_tensor(tensor))
            graph.initializer[-1].name = name
    graph.node.append(proto)
    version = max(4, facts.model.ir_version)
    model = onnx.ModelProto(ir_version=version, graph=graph, opset_import=[onnx.helper.make_opsetid("", facts.opset)])
    try:
        results: Sequence[Any] = session_from(model.SerializeToString(), threads=1).run(None, {})
        tensors = [weights.from_array(result) for result in results if isinstance(result, np.ndarray)]
    except Exception:
        raise Unknown from None
    # Narrow floats come back as bytes, and sequences as lists.
    if [tensor.dtype for tensor in tensors] != [facts.dtype(value) for value in node.outputs]:
        raise Unknown
    return tensors


def move_of(node: ir.Node, facts: Facts) -> Callable[[np.ndarray], Sequence[np.ndarray]] | None:
    """What the node does to an array, if it only picks or moves elements, and always the same ones."""
    try:
        if node.graph is facts.model.graph and is_standard(node, "Split"):
            axis = attribute(node, "axis", 0)
            ends = np.cumsum([static(facts.dims(each))[axis] for each in node.outputs])
            return functools.partial(np.split, indices_or_sections=ends[:-1], axis=axis)
        if node.graph is not facts.model.graph or not is_standard(node, "Gather", "Slice", "Transpose", *RESHAPES):
            return None
        kernel = numpy_kernel(node, facts)
        others: list[Any] = [facts.array(node.inputs[1])] if node.op_type == "Gather" else []
    except (IndexError, Unknown):
        return None
    return lambda array: [np.asarray(kernel(array, *others))]


def contents_of(value: ir.Value | None, facts: Facts) -> np.ndarray:
    """The numbers in a constant, or in a value that simple nodes make of constants, but that is too large to fold."""
    node = None if value is None or facts.tensor(value) is not None else value.producer()
    if node is None or node.domain:
        return facts.array(value)
    kernel = numpy_kernel(node, facts)
    return np.asarray(kernel(*(contents_of(each, facts) for each in node.inputs if each is not None)))
