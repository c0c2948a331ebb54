"""Random small graphs that end in a given op, for fuzzing a rule that comes with no example."""

import random
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import schema
from passwright.onnx.rules.annotation import InferShapes

_OPSET, _SIDE = 18, 3
_CONSTANT_SHAPES = ((), (), (_SIDE,), (_SIDE, _SIDE), (1, 1, 1), (2, 1, _SIDE))
_COMMON = ("Abs", "Add", "Cast", "Div", "Exp", "MatMul", "Mul", "Neg", "Relu", "Reshape", "Sqrt", "Sub", "Transpose")
_INTEGER_INPUTS: dict[str, list[list[Any]]] = {
    "Expand": [[[2, _SIDE, _SIDE], [1, 1]]],
    "Gather": [[0, [2, 0], [0, 1, 2]]],
    "Pad": [[[0, 0, 0, 0], [1, 0, 0, 1]]],
    "Reshape": [[[-1, _SIDE], [0, -1], [1, _SIDE, -1]]],
    "Slice": [[[0], [1]], [[2], [9]]],
    "Tile": [[[1, 1], [2, 1]]],
    "Unsqueeze": [[[0], [-1]]],
}
_ATTRIBUTES: dict[str, dict[str, Any]] = {"Cast": {"to": 1}, "Concat": {"axis": 0}, "Transpose": {"perm": [1, 0]}}


def graph_around(op_type: str, rng: random.Random) -> ir.Model:
    """Draw a graph that ends in the op. Each operand is an input, a constant, or another op's result."""
    inputs = [ir.val(name, ir.DataType.FLOAT, [_SIDE, _SIDE]) for name in "xv"]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": _OPSET}, name="example")

    def constant(array: np.ndarray) -> ir.Value:
        value = ir.val(f"c{len(graph.initializers)}", const_value=weights.from_array(array))
        graph.initializers.add(value)
        return value

    def operand(position: int, depth: int) -> ir.Value:
        draw = rng.random()
        if position and draw < 0.5:
            return constant(np.full(rng.choice(_CONSTANT_SHAPES), rng.choice([0, 1, -1, 2, 0.5]), "f"))
        if depth and rng.random() < 0.6:
            return result_of(op_type if rng.random() < 0.5 else rng.choice(_COMMON), depth - 1)
        return rng.choice(inputs)

    def result_of(kind: str, depth: int) -> ir.Value:
        found = schema(kind, "", _OPSET)
        integers = [constant(np.array(rng.choice(choices))) for choices in _INTEGER_INPUTS.get(kind, ())]
        count = 1 if found is None or integers else found.min_input + (found.max_input > 9)
        operands = [operand(position, depth) for position in range(count)]
        if kind == "Where":
            operands[0] = result_of("Less", 0)
        graph.append(ir.node(kind, [*operands, *integers], _ATTRIBUTES.get(kind)))
        return graph[-1].outputs[0]

    result = result_of(op_type, 2)
    if rng.random() < 0.5:  # a user can show what the value alone hides, as Log does a lost epsilon
        graph.append(ir.node(rng.choice(("Log", "Neg")), [result]))
        result = graph[-1].outputs[0]
    graph.outputs.append(result)
    model = ir.Model(graph, ir_version=8)
    InferShapes().run(model)
    return model
