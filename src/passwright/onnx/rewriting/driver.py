"""The rewrite driver: a worklist in graph order, to which each rewrite adds only the nodes that it touched."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from passwright.base.gc import full_collections_deferred
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.validity import put_in_order
from passwright.onnx.graph.walk import (
    inner_nodes,
    is_standard,
    label,
    op_name,
    outer_reads,
    source_module,
    subgraphs,
    use_count,
)
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.replace import Patch, Replacer, patch_for
from passwright.onnx.rewriting.site import OnnxSite
from passwright.passes.context import Context
from passwright.passes.dialect import Dialect
from passwright.passes.errors import Unknown, UnstableError
from passwright.passes.rules import Rule
from passwright.planning.scheduling.schedule import FALLBACK

Position = tuple[int, ...]
"""Sorts nodes into graph order. A new node's position extends that of the node it replaced."""

Apply = Callable[[ir.Node, Builder], Replacement]

_MAX_GENERATIONS = 200
"""How often the result of a rewrite may be rewritten again, before the rules are taken to be in a loop."""


def apply_rules(model: ir.Model, rules: Sequence[Rule], context: Context | None = None) -> bool:
    """Apply rules in place until none fires. Without a context, the rewrites are steps of no run."""
    context = context or Context(Dialect())
    with full_collections_deferred():
        put_in_order(model)
        target = context.target and context.target.bind(OnnxView(model))
        scopes = [(model.graph, facts_about(model))]
        scopes += [(each.graph, facts_about(model, each.opset_imports)) for each in model.functions.values()]
        return sum(Driver(root, facts, context, target).run(rules) for root, facts in scopes) > 0


class Driver:
    def __init__(self, root: ir.Graph, facts: Facts, context: Context, target: object = None) -> None:
        self._root, self._facts, self._context = root, facts, context
        self.op = Builder(facts)
        self.op.target, self.op.precedes = target, self._precedes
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

    def attempt(self, rule: Rule, node: ir.Node, apply: Apply | None = None) -> bool:
        """Call a rule on a node, or `apply` in its name, and make the rewrite. Returns whether one was made."""
        op, context, kept = self.op, self._context, []
        try:
            if context.watches_calls and context.forbids_call(rule.name, label(node)):
                return False
            if (patch := self._proposal(rule, node, apply or rule.apply)) is None:
                if context.watches_calls:
                    context.decline(rule.name, label(node), lambda: rule.why_not(node, op))
                return False
            kept = patch.nodes
            if obstacle := self._obstacle(node, patch):
                context.decline(rule.name, label(node), obstacle)
                return False

            def commit() -> None:
                op.discard(patch.nodes)
                self._commit(rule, node, patch)

            site = OnnxSite(node, patch, self._facts)
            made = context.rewrite(rule, label(node), source_module(node), self._facts.model, commit, site)
            kept = [] if made else kept
            return made
        finally:
            if op.built or kept:
                op.built += kept
                op.discard()

    @functools.cached_property
    def _replacer(self) -> Replacer:
        return Replacer(self._root, self._facts)

    def _proposal(self, rule: Rule, node: ir.Node, apply: Apply) -> Patch | None:
        try:
            returned = apply(node, self.op)
            return None if returned is None or returned is node.outputs[0] else patch_for(node, returned)
        except Unknown:
            return None
        except Exception as error:
            raise self._context.failure(rule.name, f"failed on the node '{label(node)}'", error) from error

    def _obstacle(self, node: ir.Node, patch: Patch) -> str | None:
        """Why a rewrite can't be made although its rule offers it."""
        old, new = node.outputs[0], patch.values[0]
        if is_standard(node, "Identity") and old.is_graph_output() and new is not None and new is node.inputs[0]:
            if not self._replacer.can_take_name(old, new):
                return "an output of the graph needs a node of its own"
        elif not self._replacer.fits_opset(node, patch):
            return "the model's opset can't hold the replacement"
        if others := patch.replaced[len(node.outputs) :]:
            read = [value for value in (*outer_reads(patch.nodes), *patch.values) if value and value.graph is not None]
            if not all(each.graph is node.graph for each in others) or not all(self._precedes(v, node) for v in read):
                return "its replacement reads a value that is made later, or in another graph"
        if self.op.target is None or node.domain or subgraphs(node):
            return None

        def refused(nodes: Iterable[ir.Node]) -> set[str]:
            ops = (OnnxOp(each, self._facts) for each in nodes if not is_standard(each, "Constant"))
            return {each.type for each in ops if self.op.target.lane_for([each]) == FALLBACK}

        # No rewrite may bring in a refused op, unless it stands in for a refused one of the same type.
        if (brought := refused(patch.nodes)) and not brought <= refused([node, *node.predecessors()]):
            return f"no backend takes the {' and '.join(sorted(brought))} that it makes"
        return None

    def _commit(self, rule: Rule, node: ir.Node, patch: Patch) -> None:
        position = self._positions.pop(node)
        self._makers[position] = rule.name
        if len(position) > _MAX_GENERATIONS:
            recent = (self._makers.get(position[:length]) for length in range(len(position) - 16, len(position) + 1))
            raise UnstableError(sorted({name for name in recent if name}), f"at the node '{label(node)}'")
        for inner in inner_nodes(node):
            self._positions.pop(inner, None)
        added, users, lost = self._replacer.apply(node, patch, lambda user: self._positions.get(user, ()) > position)
        for domain in {each.domain for new in added for each in (new, *inner_nodes(new))}:
            self._root.opset_imports.setdefault(domain, self.op.imports.get(domain, 1))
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
        is_placed = producer.graph is node.graph and producer in self._positions
        return is_placed and self._positions[producer] < self._positions[node]
