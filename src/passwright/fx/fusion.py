"""Surgery: move groups of nodes into submodules, in time linear in the size of the graph."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from passwright.fx.copying import copy_node, empty_like
from passwright.fx.nodes import VALUE_KEYS, attribute_of, fetch
from passwright.fx.program import Exported, Program, program_of
from passwright.fx.view import FxView, is_arithmetic, is_scalar, scalars_behind
from passwright.planning.plan import Plan


class Piece(NamedTuple):
    """Nodes copied out into a module of their own."""

    module: GraphModule
    inputs: tuple[Node, ...]
    """The nodes of the old graph that it takes."""
    outputs: tuple[Node, ...]
    """The nodes of the old graph whose values it returns."""


class Stage(NamedTuple):
    """Nodes that run one after the other: in a submodule of this name or, with None, where they are."""

    name: str | None
    nodes: Sequence[Node]


def fuse(model: Any, plan: Plan) -> Any:
    view = FxView(model)
    plan._check_fits(view)
    names = {backend: unused_names(view.program, f"fused_{backend}_") for backend in dict.fromkeys(plan._backends)}
    stages = [
        Stage(backend and next(names[backend]), [node for member in members for node in view.nodes(member)])
        for backend, members in plan._stages
    ]
    twin = program_of(view.program.clone(graph=Graph()))
    pieces = fuse_stages(view.program.graph, stages, twin)
    for (name, _), (backend, _) in zip(stages, plan._stages):
        if name in pieces:
            pieces[name].meta["backend"] = backend
    return twin.model


def unused_names(program: Program, prefix: str) -> Iterator[str]:
    taken = {node.name.removesuffix("_call") for node in program.graph.nodes}
    names = (re.sub(r"\W", "_", f"{prefix}{number}") for number in itertools.count())
    return (name for name in names if name not in taken and program.free_name(name) == name)


def fuse_stages(
    old: Graph, stages: Iterable[Stage], program: Program, *, always_tuple: bool = False
) -> dict[str, GraphModule]:
    """Give the program a new graph that runs the stages in order. Between them they must hold every old call."""
    graph, exported = empty_like(old), isinstance(program, Exported)
    copies: dict[Node, Node] = {}
    pieces: dict[str, GraphModule] = {}

    def copied(node: Node) -> Node:
        if node not in copies:
            copies[node] = copy_node(node, graph, copied)
        return copies[node]

    for node in old.nodes:
        if node.op == "placeholder":
            copied(node)
    for name, members in stages:
        nodes = [node for node in members if not (exported and _is_repeatable(node))]
        if name is None:
            for node in nodes:
                if node.op != "get_attr":  # these are copied where they are first used
                    copied(node)
        elif nodes:
            piece = extract(program, nodes, name, always_tuple=always_tuple or exported)
            results = call(graph, name, piece, tuple(map(copied, piece.inputs)), exported=exported)
            copies.update(zip(piece.outputs, results))
            pieces[name] = piece.module
    copied(old.output_node())
    bodies = {str(node.target) for node in old.find_nodes(op="get_attr") if _is_body(node)}
    program.module.graph = graph
    for name, module in pieces.items():  # only now, or compiling the parent would compile each of them again
        program.module.add_module(name, module)
    program.forget(bodies)
    program.update_signature()
    return pieces


def extract(program: Program, nodes: Collection[Node], name: str, *, always_tuple: bool = False) -> Piece:
    """Copy nodes, given in running order, into a new module that shares the program's weights."""
    inside, exported = dict.fromkeys(nodes), isinstance(program, Exported)
    own: dict[Node, None] = {}
    for node in inside:
        scalars = filter(_is_repeatable, scalars_behind(node)) if exported else ()
        own |= dict.fromkeys([*scalars, *filter(_is_body, node.all_input_nodes), node])
    inputs = tuple(dict.fromkeys(each for node in own for each in node.all_input_nodes if each not in own))
    outputs = tuple(node for node in inside if any(user not in inside for user in node.users))

    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        placeholder = copies[node] = graph.create_node("placeholder", node.name, type_expr=node.type)
        placeholder.target, placeholder.meta = placeholder.name, dict(node.meta)
        placeholder.meta.pop("unbacked_bindings", None)
    for node in own:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = tuple(copies[node] for node in outputs)
    graph.output(results[0] if len(results) == 1 and not always_tuple else results)

    paths = {str(node.target) for node in own if node.op in ("get_attr", "call_module")}
    module = GraphModule({path: fetch(program.module, path) for path in paths}, graph, name)
    module.training = program.module.training
    for path in paths:
        _share_buffer(program.module, module, path)
    return Piece(module, inputs, outputs)


def call(graph: Graph, name: str, piece: Piece, arguments: tuple[Node, ...], *, exported: bool = False) -> list[Node]:
    """Call the piece at the graph's insertion point, and return a node for each of its outputs."""
    if exported:  # where call_module is not allowed
        arguments = (graph.create_node("get_attr", name, name=name), *arguments)
        node = graph.call_function(torch.ops.higher_order.wrap, arguments, name=f"{name}_call")
        node.meta["val"] = ()
    else:
        node = graph.create_node("call_module", name, arguments, name=name)
    results = [node]
    if isinstance(piece.module.graph.output_node().args[0], tuple):
        results = [
            graph.call_function(operator.getitem, (node, at), name=old.name) for at, old in enumerate(piece.outputs)
        ]
        for key in VALUE_KEYS:
            if any(key in each.meta for each in piece.outputs):
                node.meta[key] = tuple(each.meta.get(key) for each in piece.outputs)
    for result, old in zip(results, piece.outputs):
        result.meta = dict(old.meta)
    return results


def _is_repeatable(node: Node) -> bool:
    """A saved program can't pass a symbolic float or bool between graphs, so each computes its own."""
    return is_scalar(node) and is_arithmetic(node)


def _is_body(node: Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute_of(node), GraphModule)


def _share_buffer(parent: GraphModule, child: GraphModule, path: str) -> None:
    """`.to()` changes a parameter in place but replaces a buffer, so both modules must read the same slot."""
    holder, _, name = path.rpartition(".")
    owner, borrower = (fetch(module, holder) if holder else module for module in (parent, child))
    if owner is not borrower and name in getattr(owner, "_buffers", ()):
        if not isinstance(borrower._buffers, _Borrowed):
            borrower._buffers = _Borrowed({key: {key: value} for key, value in borrower._buffers.items()})
        borrower._buffers.homes[name] = owner._buffers


class _Borrowed(MutableMapping[str, Any]):
    """Buffers that live in other modules' tables."""

    def __init__(self, homes: dict[str, Any]) -> None:
        self.homes = homes

    def __getitem__(self, name: str) -> Any:
        return self.homes[name][name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.homes.setdefault(name, {})[name] = value

    def __delitem__(self, name: str) -> None:
        del self.homes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.homes)

    def __len__(self) -> int:
        return len(self.homes)

    def copy(self) -> dict[str, Any]:
        return dict(self)
