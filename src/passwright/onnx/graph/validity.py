"""Structural checks of a model: order, cycles and undefined values."""

import graphlib

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.graph.walk import label, nested_graphs, reads, roots, subgraphs

MAX_EXPANSION = 500_000


def first_fault(model: ir.Model) -> str | None:
    """What is wrong with a model in which some value is read where it is not yet, or never, defined."""
    return next(filter(None, (_fault_in(root, set()) for root in roots(model))), None)


def put_in_order(model: ir.Model) -> None:
    """Sort the nodes if they need it. Raise for a cycle or a dangling input."""
    if first_fault(model) is None:
        return
    for root in roots(model):
        try:
            root.sort()
        except ValueError:
            raise InputError(f"the graph has a cycle: {_cycle(root)}") from None
    if fault := first_fault(model):
        raise InputError(fault)


def _fault_in(graph: ir.Graph, visible: set[ir.Value]) -> str | None:
    own = [*graph.inputs, *graph.initializers.values()]
    visible.update(own)
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in visible:
                when = "before it is made" if value.graph is not None else "which nothing defines"
                return f"the node '{label(node)}' reads '{value.name}', {when}"
        for body in subgraphs(node):
            if fault := _fault_in(body, visible):
                return fault
        visible.update(node.outputs)
        own += node.outputs
    for value in graph.outputs:
        if value not in visible:
            return f"nothing defines the output '{value.name}'"
    visible.difference_update(own)
    return None


def _cycle(root: ir.Graph) -> str:
    nodes = [node for graph in nested_graphs(root) for node in graph]
    edges = {node: [maker for value in reads(node) if (maker := value.producer())] for node in nodes}
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        start = " -> ".join(map(label, error.args[1][:8]))
        return f"{start} -> ..." if len(error.args[1]) > 8 else start
    return "through a subgraph"


def check_expansion(model: ir.Model) -> None:
    """Refuse functions that call themselves, or that would add more than `MAX_EXPANSION` nodes once inlined."""
    if not model.functions:
        return
    calls = {name: [node.op_identifier() for node in each.all_nodes()] for name, each in model.functions.items()}
    callees = {name: calls.keys() & called for name, called in calls.items()}
    sizes: dict[object, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            sizes[name] = sum(sizes.get(each, 1) for each in calls[name])
    except graphlib.CycleError as error:
        raise InputError(f"the function '{error.args[1][0][1]}' calls itself") from None
    added = sum(sizes.get(node.op_identifier(), 0) for node in model.graph.all_nodes()) - sum(map(len, calls.values()))
    if added > MAX_EXPANSION:
        raise InputError(f"inlining its functions would add {added:,} nodes; the limit is {MAX_EXPANSION:,}")
