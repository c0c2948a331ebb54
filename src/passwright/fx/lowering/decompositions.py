"""Rules that open an op by one level, using torch's own definitions of it."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.analysis.inference import Inference, run_call
from passwright.fx.graph.nodes import CALLS, bodies_of, is_specialised, layout, op_of, value_of
from passwright.fx.graph.torch_internals import decompose_composite, decomposition_table, is_composite
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import lowering_rule
from passwright.fx.rewriting.tracing import copied_in, traced


@lowering_rule()
def as_aten(node: Node, op: Builder) -> Any:
    """Say a function or a method that torch.compile captured in the ATen ops that it runs."""
    if op_of(node) or node.op == "call_module" or bodies_of(node):
        return None
    return _inline(node, op, "call", lambda *args, **kwargs: run_call(node, args, kwargs))


@lowering_rule()
def decompose(node: Node, op: Builder) -> Any:
    """Apply the entry for the op in torch's table of decompositions."""
    function = decomposition_table.get(op_of(node))
    return function and _inline(node, op, "table", function)


@lowering_rule()
def open_composite(node: Node, op: Builder) -> Any:
    """Replace an op that torch implements by calling others, such as `linear`, by those calls."""
    if not (target := op_of(node)) or not is_composite(target):
        return None
    return _inline(node, op, "composite", functools.partial(decompose_composite, target))


def _inline(node: Node, op: Builder, cache_key: str, function: Callable[..., Any]) -> Any:
    inference, sources = op.workspace.inference, node.all_input_nodes
    if not is_specialised(node) or not behaviour_of(node).pure or inference.arguments(node) is None:
        return None
    described = map_arg((node.args, node.kwargs), lambda each: f"%{sources.index(each)} {layout(value_of(each))}")
    key = cache_key, node.target, repr(described)
    if key not in inference.traces:
        inference.traces[key] = _trace(node, function, inference)
    graph = inference.traces[key]
    return None if graph is None else copied_in(graph, sources, op)


def _trace(node: Node, function: Callable[..., Any], inference: Inference) -> Graph | None:
    """The ATen calls that the function makes, if they are the same for all sizes and have no effects."""
    sources = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(sources, values))
        return function(*map_arg(node.args, given.__getitem__), **map_arg(node.kwargs, given.__getitem__))

    try:
        graph = traced(call, sources, inference)
    except Exception:
        return None  # torch's definitions refuse some arguments, and some branch on sizes
    steps = [step for step in graph.nodes if step.op in CALLS]
    if not all(behaviour_of(step).pure and getattr(step.target, "namespace", "aten") == "aten" for step in steps):
        return None
    if any(step.target is op_of(node) or step.meta.get("unbacked_bindings") for step in steps):
        return None
    results = map_arg(graph.output_node().args[0], value_of)
    return graph if layout(results, strides=False) == layout(value_of(node), strides=False) else None
