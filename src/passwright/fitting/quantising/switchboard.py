"""A model in which a further input picks layers to be computed in one format. It shows what each choice costs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from passwright.onnx.graph.copying import copy_model
from passwright.onnx.precision.integers.calibration import Calibration
from passwright.onnx.precision.integers.layers import Layer, layers_of
from passwright.onnx.precision.integers.operands import Role
from passwright.onnx.precision.integers.widths import Widths
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor

CHOICE = "passwright.choice"
"""The name of that input. It holds a place in the list of choices, or -1 for none."""

_Build = Callable[[ir.Node], Any]


def switchboard(model: ir.Model, choices: Sequence[Sequence[tuple[str, Widths]]], calibration: Calibration) -> ir.Model:
    """Build the model. Each choice names some layers, with a format for each. Activations of 16 bits stay floats."""
    editor = Editor(copy := copy_model(model))
    layers = {layer.name: layer for layer in layers_of(editor.facts)}
    copy.graph.inputs.append(picked := ir.val(CHOICE, ir.DataType.INT64, []))
    for number, name, integers in ((number, *pair) for number, pairs in enumerate(choices) for pair in pairs):
        layer = layers[name]
        build = (_table if layer.is_table else _product)(layer, integers, calibration, editor)
        for node in layer.nodes:
            condition = editor.insert(node, "Equal", picked, number)
            editor.put_after(node.outputs[0], functools.partial(_switch, node, condition, build, editor))
    return copy


def _switch(node: ir.Node, condition: ir.Value, build: _Build, editor: Editor) -> ir.Value:
    chosen = _branch(build(node), editor, node)
    plain = _branch(editor.op.Identity(node.outputs[0]), editor, node)
    return editor.insert(None, "If", condition, then_branch=chosen, else_branch=plain)


def _branch(result: ir.Value, editor: Editor, node: ir.Node) -> ir.Graph:
    editor.insert_built(body := ir.Graph([], [], nodes=[], name="choice"), node.name)
    result.type = ir.TensorType(ir.DataType.FLOAT)
    body.outputs.append(result)
    return body


def _table(layer: Layer, integers: Widths, calibration: Calibration, editor: Editor) -> _Build:
    op, grid = editor.op, integers.type_for(Role.TABLE).holding(layer.weight.numpy())
    levels = editor.derived(inputs(layer.nodes[0])[0], grid.levels, grid.dtype)
    return lambda node: op.DequantizeLinear(op.Gather(levels, node.inputs[1]), *grid.operands)


def _product(layer: Layer, integers: Widths, calibration: Calibration, editor: Editor) -> _Build:
    op, rounded = editor.op, calibration.rounded(layer.name, integers)
    compute, prepared = integers.layer_in_floats(layer, rounded, op), calibration.layers[layer.name]

    def at_8_bits(value: ir.Value, like: ir.Value) -> Any:
        if integers.activation_bits != 8 or editor.facts.tensor(value) is not None:
            return value
        operands = calibration.grid(like.name, 8).operands
        return op.DequantizeLinear(op.QuantizeLinear(value, *operands), *operands)

    def build(node: ir.Node) -> Any:
        original = prepared.nodes[layer.nodes.index(node)]
        result = compute(node, at_8_bits(inputs(node)[0], inputs(original)[0]))
        if rounded.shift is not None:
            result = op.Add(result, rounded.shift.reshape(-1, *[1] * (0 if layer.is_matrix else len(layer.shape) - 2)))
        return at_8_bits(result, original.outputs[0])

    return build
