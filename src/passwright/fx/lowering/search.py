"""The `lower` pass for PyTorch: what the lowering search needs to try a lowering, and to make it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from passwright.base.errors import InputError
from passwright.fx.analysis.view import FxOp, FxView
from passwright.fx.graph.nodes import CALLS, layout, value_of
from passwright.fx.graph.torch_internals import is_erased
from passwright.fx.lowering import approximations, contractions, decompositions, equivalents, shapes
from passwright.fx.rewriting.driver import RuleIndex
from passwright.fx.rewriting.replace import Rewriter, in_each_graph
from passwright.fx.rewriting.workspace import Draft
from passwright.fx.rules import constant_folding, no_ops
from passwright.passes.base import Pass, is_built_in
from passwright.passes.catalog import rules_in
from passwright.passes.context import Context
from passwright.passes.rules import Rule
from passwright.planning.lowering import LoweringSearch
from passwright.planning.scheduling.schedule import FALLBACK

_TIDYING = ("share_subexpression",)
_LEVELS_AHEAD = 3


@dataclass(frozen=True)
class Lower(Pass):
    """Replace refused ops by chains of equivalents that the backend takes; by inexact ones too if `approximate`."""

    approximate: bool = False

    is_atomic = False

    def run_with(self, model: Any, context: Context) -> bool:
        if context.target is None:
            raise InputError("lowering needs a backend to rewrite toward; name one")
        topics = [no_ops, shapes, equivalents, contractions, decompositions]
        if self.approximate:
            topics.append(approximations)
        index = RuleIndex([constant_folding.FoldConstants(), *context.lowerings, *rules_in(topics)])
        changed = in_each_graph(model, context, functools.partial(_lower, index))
        for each in context.passes:
            if changed and is_built_in(each) and each.name in _TIDYING:
                each.run_with(model, context)
        return changed


def _lower(index: RuleIndex, rewriter: Rewriter) -> None:
    search = _Search(rewriter, index)
    if rewriter.inference.mode is None and any(rewriter.lane_for([op.node]) == FALLBACK for op in search.view.ops):
        note = "most lowerings need dtypes and shapes, which this graph lacks; export it first"
        if note not in rewriter.context.notes:
            rewriter.context.notes.append(note)
    search.ask_ahead()
    if not rewriter.program.prefix:
        search.lower_needed()
        return
    search.lower_all()  # one refused node keeps the whole call off the backend
    _Opening(rewriter, index).open_all()


def _is_no_float(node: Node) -> bool:
    """Whether it is a mask, an index or a size."""
    value = value_of(node)
    return isinstance(value, torch.SymInt) or (isinstance(value, torch.Tensor) and not value.is_floating_point())


class _Trial:
    """A lowering that was tried: its rule, and the trial for each call. Its draft can't stay in the graph."""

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
        super().__init__(FxView(rewriter.program), rewriter.target, rewriter.context)
        self._rewriter, self._index = rewriter, index

    def ask_ahead(self) -> None:
        """Queue the search's questions a level at a time, for a backend that is slow to answer one by one."""
        if not any(backend.answers_in_bulk for backend in self.target.backends):
            return
        for depth in range(1, _LEVELS_AHEAD + 1):
            seen: set[Hashable] = set()
            for op in self.view.ops:
                self._queue_lowerings(op.node, depth, seen)

    def _queue_lowerings(self, node: Node, depth: int, seen: set[Hashable]) -> None:
        if (key := (depth, node.target, layout([*map(value_of, node.all_input_nodes), value_of(node)]))) in seen:
            return
        seen.add(key)
        if depth == 0:
            for backend in self.target.backends:
                backend.queue(FxOp(node, self._rewriter.scope))
        elif self._rewriter.lane_for([node]) == FALLBACK:
            for trial in filter(None, (self.try_rule(rule, node) for rule in self.lowerings_for(node))):
                for new in trial.new_nodes():
                    self._queue_lowerings(new, depth - 1, seen)
                trial.discard()

    def lowerings_for(self, node: Node) -> list[Rule]:
        return self._index.rules_for(node)

    def try_rule(self, rule: Rule, node: Node) -> _Trial | None:
        return (found := self._rewriter.draft(rule, node, local=True)) and _Trial(rule, found[0])

    def takes(self, node: Node, lane: int) -> bool:
        return self._rewriter.lane_for([node]) == lane

    def may_stay(self, node: Node) -> bool:
        """A step on the way to the result that only prepares a mask or a size, which is on the fallback already."""

        def is_ahead(source: Node) -> bool:
            if source.op not in CALLS:
                return True
            if isinstance(value_of(source), torch.SymInt):
                return all(map(is_ahead, source.all_input_nodes))
            return self._rewriter.lane_for([source]) == FALLBACK and (_is_no_float(source) or self.may_stay(source))

        is_new, sources = node not in self._rewriter.effects.position, node.all_input_nodes
        prepares = any(map(_is_no_float, (node, *sources))) or any(each.op in CALLS for each in sources)
        return is_new and prepares and bool(node.users) and all(map(is_ahead, sources))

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


class _Opening(_Search):
    """Lowers the nodes that a vendor's compiler fails on even where it leaves them to the fallback."""

    def open_all(self) -> None:
        for node in (op.node for op in self.view.ops if not self.takes(op.node, 0)):
            if (trial := self.chain(node, 0)) is not None:
                trial.discard()
                self.commit(trial, node, 0)

    def takes(self, node: Node, lane: int) -> bool:
        return not any(backend.fails_on(FxOp(node, self._rewriter.scope)) for backend in self.target.backends)

    def may_stay(self, node: Node) -> bool:
        return False
