"""The calls around a rewrite, as a small module on which it can be checked by itself."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from passwright.fx.graph.nodes import CALLS, unpacks, value_of, with_unpackers
from passwright.fx.graph.program import program_of
from passwright.fx.graph.subgraph import bind_inputs, subgraph
from passwright.fx.rewriting.workspace import Workspace

_MOST_ELEMENTS = 2**22


class FxSite(NamedTuple):
    node: Node
    workspace: Workspace

    def signature(self) -> Hashable:
        def operand(node: Node) -> str:
            value, call = value_of(node), node.target if node.op in CALLS else ""
            return f"{call} {getattr(value, 'dtype', '')} {getattr(value, 'ndim', '')}"

        return self.node.target, repr(map_arg((self.node.args, self.node.kwargs), operand))

    def has_edges(self, rule: Any) -> bool:
        return False

    def excerpt(self, depth: int) -> GraphModule | None:
        program, effects, region = self.workspace.program, self.workspace.effects, {self.node}
        for _ in range(depth):
            region |= {each for node in region for each in node.all_input_nodes if each.op in CALLS}
        region |= {each.args[0] for node in region for each in node.all_input_nodes if unpacks(each)}  # type: ignore[misc]
        nodes = sorted({each for node in region for each in with_unpackers(node) if each in effects.position})
        is_pure = effects.impure.keys().isdisjoint(nodes)
        if program.in_autocast or not is_pure or not nodes or value_of(self.node) is None:
            return None
        module, inputs, outputs = subgraph(program_of(program.module), nodes, "excerpt", always_tuple=True)
        own = [at for at, node in enumerate(outputs) if node in with_unpackers(self.node)]
        result = module.graph.output_node()
        result.args = (tuple(result.args[0][at] for at in own),)  # type: ignore[index]
        bind_inputs(module, [program.state_behind(node) for node in inputs])
        fed = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        shapes = (each.shape for each in fed if isinstance(each, torch.Tensor))
        sizes = (math.prod(size for size in shape if isinstance(size, int)) for shape in shapes)
        return module if own and not program.trains and max(sizes, default=0) <= _MOST_ELEMENTS else None
