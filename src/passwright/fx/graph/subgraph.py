"""Cutting nodes out as a module of their own: for fusing, running and reproducers."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from passwright.fx.graph.nodes import attribute_of, fetch, is_arithmetic, is_scalar, scalars_behind
from passwright.fx.graph.program import Program
from passwright.fx.graph.torch_internals import share_buffer


class Subgraph(NamedTuple):
    """Nodes copied out into a module of their own."""

    module: GraphModule
    inputs: tuple[Node, ...]
    """The nodes of the old graph that it takes."""
    outputs: tuple[Node, ...]
    """The nodes of the old graph whose values it returns."""


def subgraph(program: Program, nodes: Collection[Node], name: str, *, always_tuple: bool = False) -> Subgraph:
    """Copy nodes, given in running order, into a new module that shares the program's weights."""
    inside, exported = dict.fromkeys(nodes), program.is_exported
    own: dict[Node, None] = {}
    for node in inside:
        scalars = filter(is_repeatable, scalars_behind(node)) if exported else ()
        own |= dict.fromkeys([*scalars, *filter(is_body, node.all_input_nodes), node])
    inputs = tuple(dict.fromkeys(each for node in own for each in node.all_input_nodes if each not in own))
    outputs = tuple(node for node in inside if any(user not in inside for user in node.users))

    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in (*(node for node in own if node.op == "placeholder"), *inputs):
        placeholder = copies[node] = graph.create_node("placeholder", node.name, type_expr=node.type)
        placeholder.target, placeholder.meta = placeholder.name, dict(node.meta)
        placeholder.meta.pop("unbacked_bindings", None)
    for node in own:
        if node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    results = tuple(copies[node] for node in outputs)
    graph.output(results[0] if len(results) == 1 and not always_tuple else results)

    paths = {str(node.target) for node in own if node.op in ("get_attr", "call_module")}
    module = GraphModule({path: fetch(program.module, path) for path in paths}, graph, name)
    module.training = program.module.training
    for holder, _, buffer in (path.rpartition(".") for path in paths):
        share_buffer(fetch(program.module, holder), fetch(module, holder), buffer)
    return Subgraph(module, inputs, outputs)


def is_repeatable(node: Node) -> bool:
    """Whether each piece computes this symbolic float or bool itself, as a saved program can't pass one."""
    return is_scalar(node) and is_arithmetic(node)


def is_body(node: Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute_of(node), GraphModule)


def bind_inputs(module: GraphModule, values: Sequence[Any]) -> None:
    """Make a weight or a literal of each input for which there is a value other than None."""
    graph = module.graph
    for placeholder, value in zip(list(graph.find_nodes(op="placeholder")), values):
        if isinstance(value, torch.Tensor):
            module.register_buffer(f"{placeholder.name}_weight", value.detach())
            with graph.inserting_before(min(placeholder.users)):
                value = graph.get_attr(f"{placeholder.name}_weight")
            value.meta = placeholder.meta
        if value is not None:
            for user in list(placeholder.users):
                replaced = {each: each for each in user.all_input_nodes} | {placeholder: value}
                user.args, user.kwargs = map_arg((user.args, user.kwargs), replaced.get)
            graph.erase_node(placeholder)
    module.recompile()
