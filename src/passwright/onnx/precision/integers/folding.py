"""A quantised model as the reference runs it in the place of a device."""

import functools

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor

MADE_UP_FOR = "passwright.made_up_for"
"""The key, in the metadata of a bias, of what was added to it because the device's kernel loses that much."""

_LARGE = 2**16


def with_weights_in_floats(model: ir.Model) -> ir.Model:
    """A copy with its large weights dequantised ahead, which would take the reference longer than the rest of a run.

    Its biases don't make up for the device, as the reference loses nothing.
    """
    editor = Editor(copy := copy_model(model))
    facts, folded = editor.facts, dict[tuple[ir.Value | None, ...], ir.Value]()
    for node in editor.nodes:
        operands = [facts.tensor(value) for value in node.inputs] if is_standard(node, "DequantizeLinear") else [None]
        levels, result = operands[0], node.outputs[0]
        if levels is None or None in operands or facts[result].dtype != ir.DataType.FLOAT:
            continue
        if not (excess := int(inputs(node)[0].metadata_props.get(MADE_UP_FOR, 0))) and levels.size < _LARGE:
            continue
        if (key := tuple(node.inputs)) not in folded:
            zero = 0 if optional_input(node, 2) is None else _spread(node, facts.array(node.inputs[2]), levels)
            compute = functools.partial(_dequantised, _spread(node, facts.array(node.inputs[1]), levels), zero + excess)
            tensor = weights.derived(compute, [levels], ir.DataType.FLOAT, levels.shape.numpy())
            folded[key] = editor.store(editor.op.constant(tensor), f"{result.name}_folded")
        for reader, position in result.uses():
            editor.set_input(reader, position, folded[key])
    editor.finish()
    return copy


def _spread(node: ir.Node, array: np.ndarray, levels: ir.TensorProtocol) -> np.ndarray:
    """A scale or a zero point, as floats that broadcast against the integers."""
    axis, shape, numbers = attribute(node, "axis", 1), levels.shape.numpy(), array.astype(np.float32)
    if block := attribute(node, "block_size", 0):
        return np.repeat(numbers, block, axis).take(range(shape[axis]), axis)
    return numbers.reshape([-1 if at == axis % len(shape) else 1 for at in range(len(shape))])


def _dequantised(scale: np.ndarray, zero: np.ndarray | int, levels: np.ndarray) -> np.ndarray:
    numbers = levels.astype(np.float32)
    numbers -= zero
    numbers *= scale
    return numbers
