"""Rewrite refused ops into ones that a backend takes, where that makes the plan smaller."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from passwright.errors import InputError
from passwright.fx import approximations, decompositions, equivalents, folding, no_ops
from passwright.fx.driver import RuleIndex
from passwright.fx.rewriter import Rewriter
from passwright.fx.view import FxView
from passwright.passes.base import Outcome, Pass, Rule
from passwright.passes.catalog import members
from passwright.passes.context import Context
from passwright.planning.assign import assign

_LONGEST_CHAIN = 6


@dataclass(frozen=True)
class Lower(Pass):
    """Replace refused ops by chains of equivalents that the backend takes; by inexact ones too if `approximate`."""

    approximate: bool = False

    _atomic = False

    def _execute(self, model: Any, context: Context) -> Outcome:
        if context.target is None:
            raise InputError("lowering needs a backend to rewrite toward; name one")
        modules = [no_ops, equivalents, decompositions, *([approximations] if self.approximate else [])]
        rules = [each for module in modules for _, each in members(module) if isinstance(each, Rule)]
        with Rewriter(model, context) as rewriter:
            assert rewriter.target is not None
            view = FxView(model)
            assignment = assign(view, rewriter.target)
            refused = [number for number, objection in assignment.objections.items() if objection.missing]
            if refused and rewriter.inference.mode is None:
                context.notes.append("most lowerings need dtypes and shapes, which this graph lacks; export it first")
            search = _Search(rewriter, RuleIndex([folding.FoldConstants(), *rules]))
            found = {number: offer for number in refused if (offer := search.offer(view.ops[number].node))}
            for number in sorted(assignment.worth_lowering({number: lane for number, (lane, _) in found.items()})):
                search.follow(found[number][1], view.ops[number].node)
            return Outcome(model, rewriter.changed)


class Route(NamedTuple):
    """A rule, and the route for each call that it makes: None for one that the backend takes as it is."""

    rule: Rule
    rest: list[Route | None]


@dataclass(frozen=True)
class _Search:
    rewriter: Rewriter
    index: RuleIndex

    def offer(self, node: Node) -> tuple[int, Route] | None:
        """The first backend that can have all of the node once it is rewritten, and how."""
        assert self.rewriter.target is not None
        for lane in range(len(self.rewriter.target.backends)):
            if route := self._route(node, lane, ()):
                return lane, route
        return None

    def follow(self, route: Route, node: Node) -> None:
        """Make each rewrite of the route as a step of its own."""
        if node._erased or (found := self.rewriter.draft(route.rule, node, local=True)) is None:
            return
        calls = found[0].calls()
        if len(calls) != len(route.rest):  # an earlier lowering changed what this one sees
            found[0].discard()
        elif self.rewriter.commit(route.rule, *found):
            for call, rest in zip(calls, route.rest):
                if rest:
                    self.follow(rest, call)

    def _route(self, node: Node, lane: int, opened: tuple[Any, ...]) -> Route | None:
        if node.target in opened or len(opened) == _LONGEST_CHAIN:
            return None
        for rule in self.index.rules_for(node):
            if found := self.rewriter.draft(rule, node, local=True):
                rest = self._routes(found[0].calls(), lane, (*opened, node.target))
                found[0].discard()
                if rest is not None:
                    return Route(rule, rest)
        return None

    def _routes(self, calls: Iterable[Node], lane: int, opened: tuple[Any, ...]) -> list[Route | None] | None:
        routes: list[Route | None] = []
        for call in calls:
            taken = self.rewriter.lane_for([call]) == lane
            routes.append(None if taken else self._route(call, lane, opened))
            if not taken and routes[-1] is None:
                return None
        return routes
