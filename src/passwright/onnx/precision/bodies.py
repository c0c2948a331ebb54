"""Observing the values inside If, Loop and Scan nodes, which a runtime shows to nobody."""

import itertools

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.walk import inner_nodes, is_standard, subgraphs
from passwright.onnx.rewriting.editor import Editor

CONTROL_FLOW = ("If", "Loop", "Scan")


def inside(node: ir.Node) -> list[str]:
    """The names under which `with_peaks_inside` shows the node's bodies, and those within them."""
    count = sum(len(subgraphs(each)) for each in (node, *inner_nodes(node)))
    return [f"{node.name} (body {number})" for number in range(count)]


def with_peaks_inside(model: ir.Model) -> ir.Model:
    """The model or a copy, in which those nodes also give the greatest magnitude among the floats of each body.

    It is 0 for a branch that is not taken.
    """
    if not any(is_standard(node, *CONTROL_FLOW) for node in model.graph):
        return model
    editor = Editor(copy := copy_model(model))
    for node in editor.nodes:
        for name, peaks in zip(inside(node), _shown(node, editor)):
            peaks.name = name
    return copy


def _shown(node: ir.Node, editor: Editor) -> list[ir.Value]:
    """Give the node a further output for each body. That of a loop holds a peak for each round."""
    if not is_standard(node, *CONTROL_FLOW) or editor.op.opset < 11:
        return []
    op, groups = editor.op, list[tuple[ir.Graph, list[ir.Value]]]()
    for body in subgraphs(node):
        inner = [each for each in body if not is_standard(each, "Constant")]
        floats = [v for each in inner for v in each.outputs if v.name and editor.facts[v].dtype == ir.DataType.FLOAT]
        groups += [(body, floats), *((body, [peaks]) for each in inner for peaks in _shown(each, editor))]
    for body, (owner, values) in itertools.product(subgraphs(node), groups):
        greatest = (op.ReduceMax(op.Abs(value), keepdims=0) for value in values if owner is body)
        peak = op.Max(op.constant(np.float32(0)), *greatest)
        peak.type, peak.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
        editor.insert_built(body, f"{node.name}_peak")
        body.outputs.append(peak)
    for name in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].value, *[0] * len(groups)])
    node.resize_outputs(len(node.outputs) + len(groups))
    made = list(node.outputs[-len(groups) :])
    for value in made:
        value.name, value.type = editor.new_name(f"{node.name}_peaks"), ir.TensorType(ir.DataType.FLOAT)
    return made
