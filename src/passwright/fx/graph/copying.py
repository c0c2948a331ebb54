"""Faithful copies. `copy.deepcopy` of a GraphModule renames nodes and drops hooks and plain attributes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from passwright.fx.graph.torch_internals import MODULE_TABLES, empty_like, is_copyable, rename

Memo = dict[int, Any]
"""As for `copy.deepcopy`, so that tied weights stay tied."""


def copy_module(module: GraphModule, memo: Memo, graph: Graph | None = None) -> GraphModule:
    """Copy a module and its weights. With a `graph`, the copy takes that in place of its own."""
    if id(module) in memo:
        twin: GraphModule = memo[id(module)]
        return twin
    twin = memo[id(module)] = type(module).__new__(type(module))
    type(twin).__name__ = type(module).__name__
    for part in module.modules():
        if isinstance(part, GraphModule):
            copy_module(part, memo)
    read = {str(node.target).partition(".")[0] for node in module.graph.find_nodes(op="get_attr")}
    for name, value in vars(module).items():
        if name in MODULE_TABLES:
            value = {key: copy_state(each, memo) for key, each in value.items()}
        elif name in read or isinstance(value, torch.Tensor):
            value = copy_state(value, memo)
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        vars(twin)[name] = value
    twin.graph = copy_graph(module.graph) if graph is None else graph
    return twin


def copy_state(value: Any, memo: Memo) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        return memo.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(value, memo) if is_copyable(value) else value


def copy_graph(graph: Graph) -> Graph:
    twin = empty_like(graph)
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = copy_node(node, twin, copies.__getitem__)
    return twin


def copy_node(node: Node, graph: Graph, translate: Callable[[Node], Node]) -> Node:
    twin = graph.node_copy(node, translate)
    rename(twin, node.name)
    return twin
