"""Scaling the channels of a value for free, through the constants that it is computed from."""

import functools

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RESHAPES, attribute, optional_input
from passwright.onnx.graph.walk import is_standard, use_count
from passwright.onnx.precision.integers.layers import OperandPlace, weight_position
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.errors import Unknown

NORMS = ("LayerNormalization", "RMSNormalization")

_Scaled = list[tuple[OperandPlace, int]]
"""Constants, each with the axis along which it follows a value's channels, counted from the end."""


def multiply(operand: OperandPlace, factors: np.ndarray, axis: int, editor: Editor) -> None:
    """Multiply a constant by factors whose last axis lies along this one of its axes, counted from the end."""
    spread, tensor = factors.reshape(*factors.shape, *[1] * (-axis - 1)), editor.facts.tensor(operand.value)
    assert tensor is not None and operand.value is not None
    shape = np.broadcast_shapes(tensor.shape.numpy(), spread.shape)
    scaled = weights.derived(functools.partial(np.multiply, spread), [tensor], tensor.dtype, shape)
    editor.set_input(*operand, editor.store(editor.op.constant(scaled), str(operand.value.name)))


def absorbers(value: ir.Value, axis: int, editor: Editor) -> _Scaled | None:
    """The constants that scale each channel of the value when they are scaled. None if there are no such."""
    node, facts = value.producer(), editor.facts
    if node is None or node.domain or any(map(use_count, node.outputs[1:])):
        return None
    constants = [at for at, each in enumerate(node.inputs) if facts.tensor(each) is not None]

    def through(position: int) -> _Scaled | None:
        source = inputs(node)[position]
        return absorbers(source, axis, editor) if use_count(source) == 1 else None

    try:
        channels = facts.dims(value)[axis]
        if is_standard(node, "LeakyRelu", "Relu") or (node.op_type == "MaxPool" and axis == 1 - len(facts.dims(value))):
            return through(0)
        if node.op_type in RESHAPES:
            return through(0) if axis == -1 and facts.dims(node.inputs[0])[-1:] == (channels,) else None
        if node.op_type == "Mul" and constants:
            return [(OperandPlace(node, constants[0]), axis)]
        if node.op_type == "Add" and len(constants) == 1:
            rest = through(1 - constants[0]) if facts.dims(node.inputs[1 - constants[0]])[axis] == channels else None
            return rest and [(OperandPlace(node, constants[0]), axis), *rest]
    except (IndexError, Unknown):
        return None
    has_bias = optional_input(node, 2) is not None
    if 1 not in constants or (has_bias and 2 not in constants):
        return None
    bias = [(OperandPlace(node, 2), -1)] if has_bias else []
    if node.op_type in NORMS:
        return [(OperandPlace(node, 1), -1), *bias] if axis == -1 else None
    if node.op_type == "Conv" and axis == 1 - len(facts.dims(value)):
        return [(OperandPlace(node, 1), axis - 1), *bias]
    if node.op_type in ("Gemm", "MatMul") and axis == -1 and weight_position(node, facts):
        return [(OperandPlace(node, 1), -2 if attribute(node, "transB", 0) else -1), *bias]
    return None
