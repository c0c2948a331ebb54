"""Walking ONNX graphs, and removing what nothing uses. Nothing here recurses by the length of a graph."""

import re
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

import onnx

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type is _GRAPH and attribute.value is not None:
            found.append(attribute.value)
        elif attribute.type is _GRAPHS and attribute.value is not None:
            found += attribute.value
    return found


def nested_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and all those inside it, outer ones first."""
    graphs = [graph]
    for each in graphs:
        for node in each:
            if node.attributes.data:
                graphs += subgraphs(node)
    return graphs


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and each function's body. Each is a scope of its own."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    return [graph for root in roots(model) for graph in nested_graphs(root)]


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for body in subgraphs(node) for graph in nested_graphs(body) for inner in graph]


def defined(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    if node.attributes.data and (bodies := subgraphs(node)):
        graphs = {graph: None for body in bodies for graph in nested_graphs(body)}
        used = (value for graph in graphs for inner in graph for value in inner.inputs)
        values += [value for value in used if value is not None and value.graph not in graphs]
    return values


def outer_reads(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What these nodes read but do not make, in order of first use."""
    made = {value for node in nodes for value in node.outputs}
    return list({value: None for node in nodes for value in reads(node) if value not in made})


def use_count(value: ir.Value) -> int:
    """Being a graph's output counts as a use."""
    return len(value._uses) + value.is_graph_output()  # noqa: SLF001 - uses() copies, which is quadratic on a shared constant


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and not node.domain


def op_name(node: ir.Node) -> str:
    return f"{node.domain}:{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """What messages call a node. Names are optional in ONNX, so an unnamed one goes by its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def source_module(node: ir.Node) -> str | None:
    """The dotted path of the PyTorch module that the node came from, as either exporter records it."""
    if namespace := node.metadata_props.get("namespace"):
        scopes = re.findall(r"(?:^|/)([^/:]*): ", namespace)
        module = scopes[-2] if len(scopes) > 1 else ""
        return None if not module or module.startswith("_empty_nn_module_stack") else module
    if node.name and node.name.startswith("/"):
        return ".".join(node.name.split("/")[1:-1]) or None
    return None


def lone_proto(node: ir.Node) -> onnx.NodeProto:
    """The node out of its graph, with its inputs and outputs named by position: in0, in1, ..., out0, ..."""
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
        input=["" if value is None else f"in{at}" for at, value in enumerate(node.inputs)],
        output=["" if value.name == "" else f"out{at}" for at, value in enumerate(node.outputs)],
    )


def detach(node: ir.Node) -> list[ir.Value]:
    """Let go of all that a node and its subgraphs read, and return it."""
    released = []
    for each in (node, *inner_nodes(node)):
        for position, value in enumerate(each.inputs):
            if value is not None:
                set_input(each, position, None)
                released.append(value)
    return released


def remove_unused(values: Iterable[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
    """Remove the nodes and weights behind these values that nothing needs, and then theirs.

    Returns the nodes that went, and the values that lost a user but remain.
    """
    pending, removed, kept = list(values), [], []
    while pending:
        value = pending.pop()
        producer, graph = value.producer(), value.graph
        if graph is None:
            continue
        if any(map(use_count, producer.outputs)) if producer is not None else use_count(value):
            kept.append(value)
        elif producer is not None:
            pending += detach(producer)
            remove_node(producer)
            removed.append(producer)
        elif value.is_initializer() and not value.is_graph_input():
            del graph.initializers[value.name or ""]
    return removed, kept


def remove_uncalled_functions(model: ir.Model) -> bool:
    called, pending = set(), [model.graph] if model.functions else []
    while pending:
        for node in pending.pop().all_nodes():
            if (name := node.op_identifier()) in model.functions and name not in called:
                called.add(name)
                pending.append(model.functions[name].graph)
    uncalled = [name for name in model.functions if name not in called]
    for name in uncalled:
        del model.functions[name]
        if not any(node.domain == name[0] for graph in all_graphs(model) for node in graph) and name[0]:
            model.opset_imports.pop(name[0], None)
    return bool(uncalled)


def remove_node(node: ir.Node) -> None:
    """Like `Graph.remove`, which copies the list of the graph's outputs each time."""
    graph, node.graph = node.graph, None
    assert graph is not None
    graph._nodes.remove(node)  # noqa: SLF001


def set_input(node: ir.Node, position: int, value: ir.Value | None) -> None:
    """Like `replace_input_with`, which takes a millisecond on a Concat of 10,000."""
    if len(inputs := node.inputs) < 64 or node.device_configurations:
        node.replace_input_with(position, value)
        return
    if (old := inputs[position]) is not None:
        old._remove_usage(node, position)  # noqa: SLF001
    if value is not None:
        value._add_usage(node, position)  # noqa: SLF001
    edited = list(inputs)
    edited[position] = value
    node._inputs = tuple(edited)  # noqa: SLF001


def redirect_uses(old: ir.Value, new: ir.Value) -> None:
    for user, position in old.uses():
        set_input(user, position, new)
