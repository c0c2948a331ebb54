"""A program that is being rewritten, with its analyses, and the drafts of new nodes in it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.analysis.effects import Effects
from passwright.fx.analysis.inference import Inference
from passwright.fx.analysis.view import Scope
from passwright.fx.graph.edge import as_edge_op, is_edge
from passwright.fx.graph.nodes import CALLS, unpacks
from passwright.fx.graph.program import program_of
from passwright.fx.graph.torch_internals import release_name

_PROVENANCE = ("custom", "nn_module_stack", "source_fn_stack", "stack_trace", "torch_fn")


class Workspace:
    def __init__(self, model: Any, around: Sequence[Effects] = ()) -> None:
        """For a body, `around` holds the effects of the graphs that it is in."""
        self.program, self._around = program_of(model), around
        self.effects, self.inference = Effects(self.program), Inference(self.program.graph)
        self.scope = Scope(self.program)
        self.is_edge = is_edge(program_of(self.program.model).graph) or is_edge(self.program.graph)
        self.orphans: set[str] = set()
        """The paths of weights and submodules that lost a reader."""
        self._held: set[str] = set()

    def hold(self, state: torch.Tensor | torch.nn.Module, name: str) -> str:
        """Put a new weight or submodule on the module, and return its name."""
        name = self.program.hold(state, f"{name}_{type(state).__name__.lower()}")
        if isinstance(state, torch.nn.Module):
            self.scope.submodules[name] = state
        self._held.add(name)
        return name

    def is_written(self, weight: torch.Tensor) -> bool:
        return any(effects.memory_of_state(weight).written() for effects in (self.effects, *self._around))

    def name_of(self, node: Node) -> str:
        return self.program.prefix + node.name

    def erase(self, node: Node) -> None:
        node.graph.erase_node(node)
        if node.op in ("get_attr", "call_module"):
            if node.target in self._held and node not in self.effects.position:
                self._held.remove(str(node.target))
                delattr(self.program.module, str(node.target))
            else:
                self.orphans.add(str(node.target))


class Draft:
    """New nodes. They stand in the graph, just before the one to be replaced, so that any rule can look at them."""

    def __init__(self, workspace: Workspace, node: Node) -> None:
        self.workspace, self.node = workspace, node
        self._before = node.prev

    def nodes(self) -> list[Node]:
        found, node = [], self.node.prev
        while node is not self._before:
            found.append(node)
            node = node.prev
        return found[::-1]

    def calls(self) -> list[Node]:
        return [node for node in self.nodes() if node.op in CALLS and not unpacks(node)]

    def add(self, op: str, target: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Node:
        # Named after the old node, so that leaving out one rewrite renames nothing that another makes.
        word = getattr(target, "__name__", target if op == "call_method" else "part").partition(".")[0].strip("_")
        target = as_edge_op(target) if self.workspace.is_edge else target
        with self.node.graph.inserting_before(self.node):
            node = self.node.graph.create_node(op, target, args, kwargs, f"{self.node.name[:60]}_{word}")
        node.meta.update({key: self.node.meta[key] for key in _PROVENANCE if key in self.node.meta})
        return node

    def prune(self, keep: Callable[[Node], bool]) -> None:
        """Take back the nodes that nothing uses, so that not even their names stay taken."""
        for node in reversed(self.nodes()):
            if not node.users and not keep(node):
                self.workspace.erase(node)
                release_name(node)

    def discard(self) -> None:
        self.prune(lambda node: False)
