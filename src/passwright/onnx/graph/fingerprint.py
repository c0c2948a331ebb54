"""Telling cheaply whether a model has changed."""

from collections.abc import Hashable
from typing import Any

import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.walk import all_graphs, defined
from passwright.passes.dialect import Fingerprint

_KIND = ir.AttributeType


def fingerprint(model: ir.Model) -> Fingerprint:
    structure: list[Any] = [tuple(model.functions), tuple(model.opset_imports.items())]
    details: list[Any] = [model.ir_version, model.doc_string, model.producer_name, *model.metadata_props.items()]
    numbers: dict[ir.Value | None, Hashable] = {None: None}
    for graph in all_graphs(model):
        details += (graph.name, graph.doc_string, *graph.metadata_props.items())
        count = len(numbers)
        for value in defined(graph):
            if value.is_initializer() and not value.is_graph_input() and value.const_value is not None:
                numbers[value] = weights.identity(value.const_value)  # the order of weights means nothing
            else:
                numbers[value] = count = count + 1
            shape = value.shape
            details += (value.name, value.dtype, None if shape is None else shape.dims, *value.metadata_props.items())
        structure += [weights.identity(value.const_value) for value in graph.inputs if value.const_value is not None]
        for node in graph:
            inputs = tuple([numbers.get(value) for value in node.inputs])
            structure += (node.domain, node.op_type, inputs, len(node.outputs), attribute_key(node))
            details += (node.name, node.doc_string, *node.metadata_props.items())
        structure += (len(graph.inputs), len(graph.initializers), tuple(map(numbers.get, graph.outputs)))
    return Fingerprint(hash(tuple(structure)), hash(tuple(details)))


def attribute_key(node: ir.Node) -> Hashable:
    """Equal for equal attributes, subgraphs aside."""
    attributes = node.attributes.data
    return tuple([(name, _value_key(attributes[name])) for name in sorted(attributes)]) if attributes else ()


def _value_key(attribute: ir.Attr) -> Hashable:
    if attribute.ref_attr_name is not None:
        return "@", attribute.ref_attr_name
    if attribute.type is _KIND.TENSOR:
        return weights.identity(attribute.value)
    if attribute.type is _KIND.TENSORS:
        return tuple(map(weights.identity, attribute.value))
    # As text, because -0.0 == 0.0, and because -1 and -2 have the same hash.
    return None if attribute.type in (_KIND.GRAPH, _KIND.GRAPHS) else repr(attribute.value)
