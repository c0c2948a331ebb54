"""Cutting nodes out as a graph or a model of their own: for fusing, running, splitting and reproducers."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import Copier, model_like
from passwright.onnx.graph.walk import outer_reads, remove_uncalled_functions

_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


def subgraph(
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    constant: Callable[[ir.Value], ir.TensorProtocol | None] | None = None,
    declare: Callable[[ir.Value, ir.Value], None] = lambda new, old: None,
) -> ir.Graph:
    """Copy nodes, given in running order, into a new graph whose inputs are all else that they read.

    With `constant`, a value for which it gives a tensor becomes a weight, and an input keeps its default.
    `declare` may set the type and shape of each copy at the graph's edges.
    """
    copier, inputs, initializers, inside = Copier(), [], [], set(nodes)
    for old in dict.fromkeys([*outer_reads(nodes), *(value for value in outputs if value.producer() not in inside)]):
        new = copier.value(old, weight=constant is not None and old.is_initializer())
        new.name = new.name or f"operand {len(copier.values)}"  # what a rewrite proposes has no name yet
        if constant is None or (tensor := constant(old)) is None:
            inputs.append(new)
            declare(new, old)
        elif not old.is_initializer():
            new.const_value = weights.private(tensor)
            declare(new, old)
        if new.const_value is not None:
            initializers.append(new)
    copies, results = copier.nodes(nodes), copier.mapped(outputs)
    for new, old in zip(results, outputs):
        declare(new, old)
    return ir.Graph(inputs, results, nodes=copies, initializers=initializers)


def as_model(graph: ir.Graph, origin: ir.Model) -> ir.Model:
    """A standalone model around a subgraph of `origin`, with the functions that it calls."""
    graph.name, graph.doc_string = origin.graph.name or "piece", origin.graph.doc_string
    graph.opset_imports.update(origin.opset_imports)
    graph.metadata_props.update(origin.graph.metadata_props)
    model = model_like(origin, graph)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_CONSTANT_WEIGHTS)
    model.meta.clear()
    remove_uncalled_functions(model)
    return model
