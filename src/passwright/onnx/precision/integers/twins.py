"""A node as it would be once it is quantised, for a backend to look at."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Fact
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph import weights
from passwright.onnx.precision.integers.grids import Grid
from passwright.onnx.precision.integers.layers import Layer
from passwright.onnx.precision.integers.operands import Role, float_outputs, keeps_grid, roles
from passwright.onnx.precision.integers.widths import Widths
from passwright.onnx.rewriting.builder import Builder


def between_dq_and_q(op: OnnxOp, integers: Widths) -> OnnxOp:
    """A loose node like this one in Q/DQ form, with made-up numbers."""
    node, facts, build = op.node, op.facts, Builder(op.facts)
    found = roles(node, facts)

    def like(value: ir.Value, dtype: ir.DataType | None = None) -> ir.Value:
        fact, tensor = facts[value], facts.tensor(value)
        if tensor is not None and dtype is not None:
            shape = tensor.shape.numpy()
            tensor = weights.derived(lambda _: np.ones(shape, np.int8), [tensor], dtype, shape)
        facts.assume(made := ir.Value(const_value=tensor), fact if dtype is None else Fact(dtype, fact.dims))
        return made

    operands: list[ir.Value | None] = []
    attributes: Mapping[str, int]
    shape: Sequence[int]
    scale_shape: Sequence[int] = ()
    for position, value in enumerate(node.inputs):
        if value is None or position not in found:
            operands.append(value and like(value))
            continue
        dtype, attributes = integers.type_for(found[position]).dtype, {}
        if found[position] is Role.WEIGHT and (tensor := facts.tensor(value)):
            layer = Layer((node,), tensor, facts)
            attributes = integers.weight_attributes(layer)
            shape = scale_shape = [layer.shape[layer.output_axis]] if integers.is_per_channel(layer) else []
            if block := integers.block:
                shape = [size if axis == layer.output_axis else size // block for axis, size in enumerate(layer.shape)]
        elif found[position] is Role.BIAS:
            shape, attributes = scale_shape, {"axis": 0}
        else:
            shape = ()
        scale = np.full(shape, 2.0**-16 if found[position] is Role.BIAS else 2.0**-8, np.float32)
        operands.append(build.DequantizeLinear(like(value, dtype), scale, np.zeros(shape, dtype.numpy()), **attributes))
        facts.assume(build.built[-1].outputs[0], Fact(ir.DataType.FLOAT, facts[value].dims))
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    twin = ir.Node("", node.op_type, operands, node.attributes.values(), outputs=outputs, name=node.name)
    result = integers.type_for(Role.TABLE if Role.TABLE in found.values() else Role.DATA).dtype
    grid = Grid(2.0**-8 if keeps_grid(node, integers.scheme) else 2.0**-7, 0, result)
    for old, new in zip(node.outputs, outputs):
        facts.assume(new, facts[old])
        if old in float_outputs(node, facts):
            facts.assume(build.QuantizeLinear(new, *grid.operands), Fact(result, facts[old].dims))
    return OnnxOp(twin, facts)
