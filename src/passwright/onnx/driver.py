"""The rewrite driver: a worklist in graph order, to which each rewrite adds only the nodes that it touched."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from passwright.onnx.builder import Builder
from passwright.onnx.facts import Facts
from passwright.onnx.graphs import inner_nodes, is_standard, label, op_name, source_module, subgraphs, use_count
from passwright.onnx.operators import Unknown
from passwright.onnx.surgery import Patch, Surgeon, patch_for
from passwright.onnx.validity import put_in_order
from passwright.onnx.view import OnnxOp, OnnxView
from passwright.passes.base import Rule
from passwright.passes.context import Context
from passwright.passes.errors import UnstableError
from passwright.pausing import garbage_collection_paused
from passwright.planning.schedule import FALLBACK

Position = tuple[int, ...]
"""Sorts nodes into graph order. A new node's position extends that of the node it replaced."""

_MAX_GENERATIONS = 200
"""How often the result of a rewrite may be rewritten again, before the rules are taken to be in a loop."""


def rewrite(model: ir.Model, rules: Sequence[Rule], context: Context) -> bool:
    with garbage_collection_paused():
        put_in_order(model)
        target = context.target and context.target.bind(OnnxView(model))
        scopes = [(model.graph, Facts(model))]
        scopes += [(function.graph, Facts(model, function.opset_imports)) for function in model.functions.values()]
        return sum(Driver(root, facts, context, target).run(rules) for root, facts in scopes) > 0


class Driver:
    def __init__(self, root: ir.Graph, facts: Facts, context: Context, target: object = None) -> None:
        self._root, self._facts, self._context = root, facts, context
        self.op = Builder(facts)
        self.op._target, self.op._precedes = target, self._precedes
        self._positions: dict[ir.Node, Position] = {}
        self._queue: list[tuple[Position, int, ir.Node]] = []
        self._tickets = itertools.count()
        self._queued: set[ir.Node] = set()
        self._stale: set[ir.Node] = set()
        self._makers: dict[Position, str] = {}
        self._place(root, ())

    def run(self, rules: Sequence[Rule]) -> int:
        """Returns how many rewrites were made."""

        @functools.cache
        def rules_for(op_type: str) -> list[Rule]:
            return [rule for rule in rules if op_type in rule.roots or not rule.roots]

        made = 0
        while self._queue and not self._context.stopped:
            node = heapq.heappop(self._queue)[-1]
            self._queued.discard(node)
            if node not in self._positions or node.graph is None:
                continue
            if node in self._stale:
                self._infer_again(node)
            # What a node does is open while it refers to an attribute of its function.
            if not any(each.ref_attr_name for each in node.attributes.data.values()):
                made += any(self.attempt(rule, node) for rule in rules_for(op_name(node)))
        return made

    def attempt(self, rule: Rule, node: ir.Node) -> bool:
        """Call a rule on a node, and make the rewrite that it proposes. Returns whether one was made."""
        op, kept = self.op, []
        try:
            if self._context.instruments and self._context.bars(rule, label(node)):
                return False
            patch = self._proposal(rule, node)
            if patch is None or not self._suits_backends(node, patch):
                return False

            def commit() -> None:
                op._discard(patch.nodes)
                self._commit(rule, node, patch)

            if self._context.rewrite(rule, label(node), source_module(node), self._facts.model, commit):
                return True
            kept = patch.nodes
            return False
        finally:
            if op._built or kept:
                op._built += kept
                op._discard()

    @functools.cached_property
    def _surgeon(self) -> Surgeon:
        return Surgeon(self._root, self._facts)

    def _proposal(self, rule: Rule, node: ir.Node) -> Patch | None:
        try:
            returned = rule.apply(node, self.op)
            if returned is None or returned is node.outputs[0]:
                return None
            patch = patch_for(node, returned)
        except Unknown:
            return None
        except Exception as error:
            raise self._context.failure(rule.name, f"failed on the node '{label(node)}'", error) from error
        old, new = node.outputs[0], patch.values[0]
        # An output that needs a node of its own would only get this Identity again.
        if is_standard(node, "Identity") and old.is_graph_output() and new is not None and new is node.inputs[0]:
            return patch if self._surgeon.can_take_name(old, new) else None
        return patch if self._surgeon.fits_opset(node, patch) else None

    def _suits_backends(self, node: ir.Node, patch: Patch) -> bool:
        """No rewrite may bring in a refused op, unless it stands in for a refused one of the same type."""
        if self.op._target is None or node.domain or subgraphs(node):
            return True

        def refused(nodes: Iterable[ir.Node]) -> set[str]:
            ops = (OnnxOp(each, self._facts) for each in nodes if not is_standard(each, "Constant"))
            return {each.type for each in ops if self.op._target.lane_for([each]) == FALLBACK}

        brought = refused(patch.nodes)
        return not brought or brought <= refused([node, *node.predecessors()])

    def _commit(self, rule: Rule, node: ir.Node, patch: Patch) -> None:
        position = self._positions.pop(node)
        self._makers[position] = rule.name
        if len(position) > _MAX_GENERATIONS:
            recent = (self._makers.get(position[:length]) for length in range(len(position) - 16, len(position) + 1))
            raise UnstableError(sorted({name for name in recent if name}), f"at the node '{label(node)}'")
        for inner in inner_nodes(node):
            self._positions.pop(inner, None)
        added, users, lost = self._surgeon.apply(node, patch)
        for domain in {each.domain for new in added for each in (new, *inner_nodes(new))}:
            self._root.opset_imports.setdefault(domain, self.op._imports.get(domain, 1))
        self._place(added, position)
        self._stale.update(users)
        # A value with one user left may now complete a pattern that ends at that user.
        self._push([*users, *(use.node for value in lost if use_count(value) == 1 for use in value.uses())])

    def _place(self, nodes: Iterable[ir.Node], within: Position) -> None:
        for index, node in enumerate(nodes):
            position = self._positions[node] = (*within, index)
            self._push([node])
            for number, body in enumerate(subgraphs(node)):
                self._place(body, (*position, number))

    def _push(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if node not in self._queued and node in self._positions:
                self._queued.add(node)
                heapq.heappush(self._queue, (self._positions[node], next(self._tickets), node))

    def _infer_again(self, node: ir.Node) -> None:
        """A node with a new input may have more that is known about it, and then so may its users."""
        self._stale.discard(node)
        before = [self._facts.peek(value) for value in node.outputs]
        if any(fact is not None for fact in before):
            self._facts.forget(node)
            if before != [self._facts[value] for value in node.outputs]:
                self._stale.update(node.successors())
                self._push(node.successors())

    def _precedes(self, value: ir.Value, node: ir.Node) -> bool:
        """Whether the node could read the value: it is still there, and made earlier in the same graph."""
        producer = value.producer()
        if producer is None:
            return value.graph is node.graph or value.graph is self._root
        return (
            producer.graph is node.graph
            and producer in self._positions
            and self._positions[producer] < self._positions[node]
        )
