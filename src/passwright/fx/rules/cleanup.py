"""Passes that remove work: dead code, and calls that were made before."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from passwright.fx.graph.nodes import CALLS, call_key, quantises
from passwright.fx.graph.torch_internals import is_erased
from passwright.fx.rewriting.replace import Rewriter, in_each_graph
from passwright.fx.rewriting.workspace import Draft
from passwright.passes.base import Pass
from passwright.passes.context import Context


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove calls and weights that nothing uses. Writes, random draws and checks stay."""

    is_atomic = False

    def run_with(self, model: Any, context: Context) -> Any:
        return in_each_graph(model, context, self._remove)

    def _remove(self, rewriter: Rewriter) -> None:
        for node in reversed(list(rewriter.program.graph.nodes)):
            if rewriter.is_dead(node):
                rewriter.commit(self, Draft(rewriter, node), [])


@dataclass(frozen=True)
class ShareSubexpression(Pass):
    """Replace a call by an equal earlier one, where neither draws, and no write or mode switch tells them apart."""

    is_atomic = False

    def run_with(self, model: Any, context: Context) -> Any:
        return in_each_graph(model, context, self._share)

    def _share(self, rewriter: Rewriter) -> None:
        effects = rewriter.effects
        seen: dict[Hashable, Node] = {}
        for node in [node for node in rewriter.program.graph.nodes if node.op in CALLS]:
            if effects.behaviours[node].barrier or effects.behaviours[node].writes_state:
                seen.clear()
            # What a module reads is not among its arguments, so any write may have changed it.
            if node in effects.impure or (node.op == "call_module" and effects.has_writes):
                continue
            if quantises(node):  # a backend takes each op with quantisers of its own
                continue
            twin, draft = seen.setdefault(call_key(node), node), Draft(rewriter, node)
            if twin is node:
                continue
            span = effects.position[twin], effects.position[node]
            memories = map(effects.memory, (twin, *node.all_input_nodes))
            stale = is_erased(twin) or (effects.has_writes and any(each.written(*span) for each in memories))
            if stale or not rewriter.is_safe(draft, [(node, twin)], local=True):
                seen[call_key(node)] = node
            else:
                rewriter.commit(self, draft, [(node, twin)])
