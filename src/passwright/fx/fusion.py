"""Surgery: move groups of nodes into submodules, in time linear in the size of the graph."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from passwright.fx.copying import rename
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
    plan._check_fits(FxView(model))
    program = program_of(program_of(model).clone())
    view, twins = plan._view, {node.name: node for node in program.graph.nodes}
    names = {backend: unused_names(program, f"fused_{backend}_") for backend in plan._backends}
    stages = []
    for stage in plan._stages:
        nodes = [twins[node.name] for member in stage.members for node in view.nodes(member)]
        stages.append(Stage(stage.backend and next(names[stage.backend]), nodes))
    fuse_stages(program, _with_own_scalars(program.graph, stages) if isinstance(program, Exported) else stages)
    for fused, stage in zip(stages, plan._stages):
        if fused.name and hasattr(program.module, fused.name):
            fetch(program.module, fused.name).meta["backend"] = stage.backend
    return program.model


def _with_own_scalars(graph: Graph, stages: list[Stage]) -> list[Stage]:
    """Have each stage compute the symbolic floats and bools that it uses: a saved program can't pass them on."""
    output, rebuilt = graph.output_node(), []
    originals = list(filter(_is_movable, graph.nodes))
    for name, nodes in (*stages, Stage(None, [output])):
        copies: dict[Node, Node] = {}
        members = []
        for node in (each for each in nodes if not _is_movable(each)):
            for scalar in filter(_is_movable, scalars_behind(node)):
                if scalar not in copies:
                    with graph.inserting_before(node):
                        copies[scalar] = graph.node_copy(scalar, lambda each: copies.get(each, each))  # noqa: B023
                    members.append(copies[scalar])
                node.replace_input_with(scalar, copies[scalar])
            members += [] if node is output else [node]
        rebuilt.append(Stage(name, members))
    for node in reversed(originals):
        graph.erase_node(node)
    return [stage for stage in rebuilt if stage.nodes]


def _is_movable(node: Node) -> bool:
    return is_scalar(node) and is_arithmetic(node)


def unused_names(program: Program, prefix: str) -> Iterator[str]:
    names = (re.sub(r"\W", "_", f"{prefix}{number}") for number in itertools.count())
    return (name for name in names if program.free_name(name) == name)


def fuse_stages(program: Program, stages: Iterable[Stage], *, always_tuple: bool = False) -> None:
    """Rebuild the graph in place to run the stages in order. Between them they must hold every call."""
    graph, exported = program.graph, isinstance(program, Exported)
    output = graph.output_node()
    moved: list[Node] = []
    stand_ins: dict[Node, Node] = {}

    def current(node: Node) -> Node:
        return stand_ins.get(node, node)

    def reconnect(node: Node) -> None:
        if any(each in stand_ins for each in node.all_input_nodes):
            node._update_args_kwargs(map_arg(node.args, current), map_arg(node.kwargs, current))

    # Pieces are cut before anything is reconnected, while each node's users still tell what leaves a piece.
    cut = [
        (stage, stage.name and extract(program, stage.nodes, stage.name, always_tuple=always_tuple or exported))
        for stage in stages
    ]
    for stage, piece in cut:
        if piece:
            program.module.add_module(str(stage.name), piece.module)
            with graph.inserting_before(output):
                results = call(graph, str(stage.name), piece, tuple(map(current, piece.inputs)), exported=exported)
            stand_ins.update(zip(piece.outputs, results))
            moved += stage.nodes
        else:
            for node in stage.nodes:
                output.prepend(node)
                reconnect(node)
    reconnect(output)
    bodies = [each for node in moved for each in node.all_input_nodes if _is_body(each)]
    for node in reversed(moved):
        graph.erase_node(node)
    for node in dict.fromkeys(bodies):
        if not node.users and not node._erased:
            graph.erase_node(node)
    for old, new in stand_ins.items():
        if new.op != "call_module":
            rename(new, old.name)
    program.forget({str(node.target) for node in bodies})
    program.update_signature()
    program.module.recompile()


def extract(program: Program, nodes: Collection[Node], name: str, *, always_tuple: bool = False) -> Piece:
    """Copy nodes, given in running order, into a new module. Their own graph stays as it is."""
    inside = dict.fromkeys(nodes)
    own = dict.fromkeys(each for node in inside for each in (*filter(_is_body, node.all_input_nodes), node))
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
        node = graph.call_function(torch.ops.higher_order.wrap, (graph.get_attr(name), *arguments), name=f"{name}_call")
        node.meta["val"] = ()
    else:
        node = graph.call_module(name, arguments)
    results = [node]
    if isinstance(piece.module.graph.output_node().args[0], tuple):
        results = [graph.call_function(operator.getitem, (node, at)) for at in range(len(piece.outputs))]
        for key in VALUE_KEYS:
            if any(key in each.meta for each in piece.outputs):
                node.meta[key] = tuple(each.meta.get(key) for each in piece.outputs)
    for result, old in zip(results, piece.outputs):
        result.meta = dict(old.meta)
    return results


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
