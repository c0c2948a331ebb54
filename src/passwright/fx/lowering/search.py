"""The `lower` pass for PyTorch: what the lowering search needs to try a lowering, and to make it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from passwright.base.errors import InputError
from passwright.fx.analysis.view import FxView
from passwright.fx.graph.torch_internals import is_erased
from passwright.fx.lowering import approximations, decompositions, equivalents
from passwright.fx.rewriting.driver import RuleIndex
from passwright.fx.rewriting.replace import Rewriter
from passwright.fx.rewriting.workspace import Draft
from passwright.fx.rules import constant_folding, no_ops
from passwright.passes.base import Pass
from passwright.passes.catalog import rules_in
from passwright.passes.context import Context
from passwright.passes.rules import Rule
from passwright.planning.lowering import LoweringSearch
from passwright.planning.schedule import FALLBACK


@dataclass(frozen=True)
class Lower(Pass):
    """Replace refused ops by chains of equivalents that the backend takes; by inexact ones too if `approximate`."""

    approximate: bool = False

    is_atomic = False

    def run_with(self, model: Any, context: Context) -> bool:
        if context.target is None:
            raise InputError("lowering needs a backend to rewrite toward; name one")
        built_in = rules_in([no_ops, equivalents, decompositions, *[approximations] * self.approximate])
        with Rewriter(model, context) as rewriter:
            search = _Search(rewriter, RuleIndex([constant_folding.FoldConstants(), *context.lowerings, *built_in]))
            if rewriter.inference.mode is None and any(
                rewriter.lane_for([op.node]) == FALLBACK for op in search.view.ops
            ):
                context.notes.append("most lowerings need dtypes and shapes, which this graph lacks; export it first")
            return search.lower_needed()


class _Trial:
    """Drafts stand in the graph, so only the way is kept: the rule, and the trial for each call that it makes."""

    def __init__(self, rule: Rule, draft: Draft) -> None:
        self.rule, self.discard = rule, draft.discard
        self.inner: dict[Node, _Trial | None] = dict.fromkeys(draft.calls())

    def new_nodes(self) -> Iterator[Node]:
        return iter(list(self.inner))

    def adopt(self, node: Node, inner: _Trial) -> None:
        inner.discard()
        self.inner[node] = inner

    def sources(self) -> list[Node]:
        return []


class _Search(LoweringSearch[_Trial]):
    longest_chain = 6

    def __init__(self, rewriter: Rewriter, index: RuleIndex) -> None:
        assert rewriter.target is not None
        super().__init__(FxView(rewriter.program.model), rewriter.target, rewriter.context)
        self._rewriter, self._index = rewriter, index

    def lowerings_for(self, node: Node) -> list[Rule]:
        return self._index.rules_for(node)

    def try_rule(self, rule: Rule, node: Node) -> _Trial | None:
        return (found := self._rewriter.draft(rule, node, local=True)) and _Trial(rule, found[0])

    def takes(self, node: Node, lane: int) -> bool:
        return self._rewriter.lane_for([node]) == lane

    def signature(self, node: Node) -> tuple[Hashable, Hashable]:
        return node.target, node

    def commit(self, trial: _Trial, node: Node, lane: int) -> bool:
        """Each lowering of the chain is a step of its own."""
        if is_erased(node) or (found := self._rewriter.draft(trial.rule, node, local=True)) is None:
            return False
        if len(calls := found[0].calls()) != len(trial.inner):  # an earlier lowering changed what this one sees
            found[0].discard()
            return False
        made = self._rewriter.commit(trial.rule, *found)
        for call, inner in zip(calls, trial.inner.values()):
            if made and inner:
                self.commit(inner, call, lane)
        return made
