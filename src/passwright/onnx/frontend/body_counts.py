"""Making a model count how often it enters each branch of an If and each body of a Loop or a Scan."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import Names
from passwright.onnx.graph.walk import all_graphs, is_standard, label, nested_graphs, remove_unused, subgraphs
from passwright.onnx.rules.control import inline_functions

_CONTROL_FLOW = ("If", "Loop", "Scan")

_Path = Sequence[tuple[ir.Node, ir.Graph]]
"""The nodes that lead from the main graph to a body, each with the graph of its own that leads on."""


def has_control_flow(model: ir.Model) -> bool:
    return any(is_standard(node, *_CONTROL_FLOW) for graph in all_graphs(model) for node in graph)


def counting_entries(model: ir.Model) -> tuple[ir.Model, dict[str, str]]:
    """Make a copy whose outputs are the counts. Also returns a description of each output's body."""
    inline_functions(model := copy_model(model))
    graph, cutter, names = model.graph, Cutter(facts_about(model)), Names.of_values(nested_graphs(model.graph))
    paths = [path for path in _paths(graph) if not _is_settled(path[-1][0], cutter)]
    results, described = list(graph.outputs), {}
    graph.outputs.clear()
    for path in paths:
        owner, body = path[-1]
        count = _number(1, body, names)
        for node, inner in reversed(path):
            count = _handed_out(count, node, inner, names)
        graph.outputs.append(count)
        what = "a branch" if owner.op_type == "If" else "the body"
        described[str(count.name)] = f"{what} of the {owner.op_type} '{label(owner)}'"
    remove_unused(results)
    return model, described


def _paths(graph: ir.Graph) -> Iterator[_Path]:
    for node in graph:
        if is_standard(node, *_CONTROL_FLOW):
            for body in subgraphs(node):
                yield [(node, body)]
                yield from ([(node, body), *rest] for rest in _paths(body))


def _is_settled(node: ir.Node, cutter: Cutter) -> bool:
    """Whether it is an If that no input can turn, so that its other branch is dead and not untested."""
    return node.op_type == "If" and node.inputs[0] is not None and cutter.constant(node.inputs[0]) is not None


def _handed_out(count: ir.Value, node: ir.Node, body: ir.Graph, names: Names) -> ir.Value:
    """Make a body's count a last output of its node. A loop stacks one for each round, and those are summed."""
    for each in subgraphs(node):
        each.outputs.append(count if each is body else _number(0, each, names))
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].value, 0])
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = names.claim("entries")
    assert node.graph is not None
    return _appended(node.graph, "ReduceSum", node.outputs[-1:], {"keepdims": 0}, names)


def _number(number: int, graph: ir.Graph, names: Names) -> ir.Value:
    return _appended(graph, "Constant", [], {"value": ir.tensor(np.array(number, np.float32))}, names)


def _appended(
    graph: ir.Graph, op_type: str, inputs: Sequence[ir.Value], attributes: dict[str, Any], names: Names
) -> ir.Value:
    scalar = ir.val(names.claim("entries"), ir.DataType.FLOAT, [])
    graph.append(ir.node(op_type, inputs, attributes, outputs=[scalar], name=scalar.name))
    return scalar
