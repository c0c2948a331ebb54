"""Applying a plan: each partition becomes a submodule, in time linear in the size of the graph."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from passwright.fx.analysis.view import FxView
from passwright.fx.graph.bodies import bodies_in
from passwright.fx.graph.copying import copy_graph, copy_node
from passwright.fx.graph.nodes import VALUE_KEYS
from passwright.fx.graph.program import Program, program_of
from passwright.fx.graph.subgraph import Subgraph, is_body, is_repeatable, subgraph
from passwright.fx.graph.torch_internals import empty_like
from passwright.planning.plan import Plan


class NodeGroup(NamedTuple):
    """Nodes that run one after the other: in a submodule of this name or, with None, where they are."""

    name: str | None
    nodes: Sequence[Node]


def fuse(model: Any, plan: Plan) -> Any:
    source = program_of(model)
    twin = program_of(source.clone(graph=Graph()))
    if plan.inner:  # the copy needs its calls before its bodies can be found
        twin.module.graph = copy_graph(source.graph)
    _apply(plan, twin if plan.inner else source, twin)
    return twin.model


def _apply(plan: Plan, source: Program, target: Program) -> None:
    """Give the target the fused form of the source's graph. Bodies are fused in place."""
    view = FxView(source)
    plan.placement.check_fits(view)
    if plan.inner:
        for body in bodies_in(source):
            if (inner := plan.inner.get(body.prefix[:-1])) is not None:
                _apply(inner, body, body)
    names = {backend: unused_names(source, f"fused_{backend}_") for backend in dict.fromkeys(plan.placement.backends)}
    groups = [
        NodeGroup(backend and next(names[backend]), [node for member in members for node in view.nodes(member)])
        for backend, members in plan.placement.segments
    ]
    pieces = fuse_groups(source.graph, groups, target)
    for (name, _), (backend, _) in zip(groups, plan.placement.segments):
        if name in pieces:
            pieces[name].meta["backend"] = backend


def unused_names(program: Program, prefix: str) -> Iterator[str]:
    taken = {node.name.removesuffix("_call") for node in program.graph.nodes}
    names = (re.sub(r"\W", "_", f"{prefix}{number}") for number in itertools.count())
    return (name for name in names if name not in taken and program.free_name(name) == name)


def fuse_groups(
    old: Graph, groups: Iterable[NodeGroup], program: Program, *, always_tuple: bool = False
) -> dict[str, GraphModule]:
    """Give the program a new graph that runs the groups in order. Between them they must hold every old call."""
    graph, exported = empty_like(old), program.is_exported
    copies: dict[Node, Node] = {}
    pieces: dict[str, GraphModule] = {}

    def copied(node: Node) -> Node:
        if node not in copies:
            copies[node] = copy_node(node, graph, copied)
        return copies[node]

    for node in old.nodes:
        if node.op == "placeholder":
            copied(node)
    for name, members in groups:
        nodes = [node for node in members if not (exported and is_repeatable(node))]
        if name is None:
            for node in nodes:
                if node.op != "get_attr":  # these are copied where they are first used
                    copied(node)
        elif nodes:
            piece = subgraph(program, nodes, name, always_tuple=always_tuple or exported)
            results = call(graph, name, piece, tuple(map(copied, piece.inputs)), exported=exported)
            copies.update(zip(piece.outputs, results))
            pieces[name] = piece.module
    copied(old.output_node())
    bodies = {str(node.target) for node in old.find_nodes(op="get_attr") if is_body(node)}
    program.module.graph = graph
    for name, module in pieces.items():  # only now, or compiling the parent would compile each of them again
        program.module.add_module(name, module)
    program.forget(bodies)
    program.update_signature()
    return pieces


def call(
    graph: Graph, name: str, piece: Subgraph, arguments: tuple[Node, ...], *, exported: bool = False
) -> list[Node]:
    """Call the piece at the graph's insertion point, and return a node for each of its outputs."""
    if exported:  # where call_module is not allowed
        arguments = (graph.create_node("get_attr", name, name=name), *arguments)
        node = graph.call_function(torch.ops.higher_order.wrap, arguments, name=f"{name}_call")
        node.meta["val"] = ()
    else:
        node = graph.create_node("call_module", name, arguments, name=name)
    results = [node]
    if len(piece.outputs) != 1 or isinstance(piece.module.graph.output_node().args[0], tuple):
        results = [
            graph.call_function(operator.getitem, (node, at), name=old.name) for at, old in enumerate(piece.outputs)
        ]
        for key in VALUE_KEYS:
            if any(key in each.meta for each in piece.outputs):
                node.meta[key] = tuple(each.meta.get(key) for each in piece.outputs)
    for result, old in zip(results, piece.outputs):
        result.meta = dict(old.meta)
    return results
