"""Telling whether a model is quantised, and which of its nodes only convert its inputs and outputs."""

import math

import onnx_ir as ir

from passwright.onnx.graph.walk import all_graphs, is_standard

CONVERSIONS = ("Cast", "DequantizeLinear", "QuantizeLinear")
_ON_GRIDS = ("QGemm", "QLinear", "QuantizeLinear")
_ON_INTEGERS = ("DequantizeLinear", "Integer", "MatMulNBits", "Quantize", *_ON_GRIDS)
"""Parts of the names of ops, in the standard and among onnxruntime's own."""
_NEARLY_ALL = 0.9


def quantised_node(model: ir.Model) -> ir.Node | None:
    """Find a node that shows the model to be quantised in any way, if only in its weights."""
    nodes = (node for graph in all_graphs(model) for node in graph)
    return next((node for node in nodes if any(part in node.op_type for part in _ON_INTEGERS)), None)


def has_grids(model: ir.Model) -> bool:
    """Whether it is quantised statically: it rounds its values to integers, at scales that were fixed ahead."""
    return any(node.op_type.startswith(_ON_GRIDS) for graph in all_graphs(model) for node in graph)


def converts_at_edge(node: ir.Node) -> bool:
    """Whether nothing but conversions lie between this conversion and an input or an output of the model."""
    return _converts_an_input(node) or _converts_an_output(node)


def _converts_an_input(node: ir.Node) -> bool:
    if not is_standard(node, *CONVERSIONS) or (source := node.inputs[0]) is None:
        return False
    return (maker := source.producer()) is None or _converts_an_input(maker)


def _converts_an_output(node: ir.Node) -> bool:
    if not is_standard(node, *CONVERSIONS):
        return False
    return node.outputs[0].is_graph_output() or any(map(_converts_an_output, node.successors()))


def is_mostly_in_floats(model: ir.Model) -> bool:
    """Whether nothing is quantised, or nearly all numbers in its matrices and kernels are still floats."""
    weights = _matrices_and_kernels(model)
    in_floats = sum(each.size for each in weights if each.dtype.is_floating_point())
    return quantised_node(model) is None or in_floats > _NEARLY_ALL * sum(each.size for each in weights)


def bits_of_weights(model: ir.Model) -> float:
    """How many bits a number in its matrices and kernels has, on average. NaN if it has none."""
    weights = _matrices_and_kernels(model)
    return 8 * sum(each.nbytes for each in weights) / (sum(each.size for each in weights) or math.nan)


def _matrices_and_kernels(model: ir.Model) -> list[ir.TensorProtocol]:
    values = [value for graph in all_graphs(model) for value in graph.initializers.values() if value.uses()]
    return [each for value in values if (each := value.const_value) is not None and len(each.shape) > 1]
