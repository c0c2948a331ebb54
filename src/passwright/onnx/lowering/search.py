"""Finding a chain of lowerings that ends in ops the backend takes, whatever its table holds."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import Node

from passwright.onnx import weights
from passwright.onnx.builder import Builder, Replacement
from passwright.onnx.fingerprint import attribute_key
from passwright.onnx.graphs import is_standard, label, outer_reads, subgraphs
from passwright.onnx.lowering import approximations, arithmetic, indexing, layers, logic, movement, standard
from passwright.onnx.operators import Unknown
from passwright.onnx.rules import algebra, folding, no_ops, rules_in, shapes
from passwright.onnx.surgery import patch_for
from passwright.onnx.view import OnnxOp
from passwright.passes.base import Rule
from passwright.passes.context import Context
from passwright.planning.assign import Target
from passwright.planning.schedule import FALLBACK

TOPICS = (arithmetic, logic, movement, indexing, layers, standard)
"""For each op, lowerings are tried in this order, and the first chain that ends well is taken."""

_LONGEST_CHAIN = 4
_MOST_NODES = 400


class Offer(NamedTuple):
    """A refused node could be replaced."""

    rule: Rule
    lane: int
    sources: list[ir.Node]
    """The nodes whose outputs the replacement would read."""


class _Chain(Rule):
    """A lowering, followed by those that its own result needs. It is one step, under the first one's name."""

    ir = "onnx"

    def __init__(self, search: Search, first: Rule, lane: int) -> None:
        self._search, self._first, self._lane = search, first, lane

    @property
    def name(self) -> str:
        return self._first.name

    def apply(self, node: Node, op: Builder) -> Replacement:
        return self._search.follow(self._first, node, self._lane, ())


class Search:
    def __init__(self, op: Builder, target: Target, context: Context, *, approximate: bool) -> None:
        self._op, self._context = op, context
        self._lanes = [Target([backend]) for backend in target.backends]
        self._rules = rules_in([*TOPICS, *([approximations] if approximate else [])])
        self._simplifiers = [
            *rules_in([no_ops]),
            shapes.fold_known_size,
            folding.FoldConstants(),
            algebra.cast_to_known_dtype,
        ]
        self._hopeless: set[Hashable] = set()

    def offer(self, node: ir.Node) -> Offer | None:
        for lane in range(len(self._lanes)) if not node.domain and not subgraphs(node) else ():
            found = self._first_that_works(node, lane, ())
            if found is not None:
                rule, values = found
                patch = patch_for(node, values)
                read = [*outer_reads(patch.nodes), *(value for value in patch.values if value is not None)]
                self._op._discard()
                return Offer(_Chain(self, rule, lane), lane, [maker for value in read if (maker := value.producer())])
        return None

    def follow(self, rule: Rule, node: ir.Node, lane: int, within: tuple[str, ...]) -> list[ir.Value | None] | None:
        """Apply a lowering, and lower in turn each node of its result that is refused."""
        if (values := self._applied(rule, node)) is None:
            return None
        pending = patch_for(node, values).nodes[::-1]
        while pending:
            new = pending.pop()
            if is_standard(new, "Constant"):
                continue
            mark = len(self._op._built)
            if simpler := next(filter(None, (self._applied(each, new) for each in self._simplifiers)), None):
                pending += self._op._built[mark:]
            elif self._takes(new, lane) or _is_up_front(new):
                continue
            elif found := self._first_that_works(new, lane, (*within, node.op_type)):
                simpler = found[1]
            else:
                return None
            for old, value in zip(new.outputs, simpler):
                if value is not None:
                    old.replace_all_uses_with(value)
                    values = [value if each is old else each for each in values]
        return values if len(patch_for(node, values).nodes) <= _MOST_NODES else None

    def _first_that_works(
        self, node: ir.Node, lane: int, within: tuple[str, ...]
    ) -> tuple[Rule, list[ir.Value | None]] | None:
        if len(within) >= _LONGEST_CHAIN or node.op_type in within:
            return None
        key = lane, within, self._likeness(node)
        if key in self._hopeless:
            return None
        for rule in self._rules:
            if not within and self._context.bars(rule, label(node)):
                continue
            mark = len(self._op._built)
            if (values := self.follow(rule, node, lane, within)) is not None:
                return rule, values
            self._op._discard(since=mark)
        self._hopeless.add(key)
        return None

    def _applied(self, rule: Rule, node: ir.Node) -> list[ir.Value | None] | None:
        if rule.roots and node.op_type not in rule.roots:
            return None
        try:
            returned = rule.apply(node, self._op)
        except Unknown:
            return None
        if returned is None:
            return None
        values = list(returned) if isinstance(returned, Sequence) else [returned]
        in_use = [at for at, output in enumerate(node.outputs) if output.uses() or output.is_graph_output()]
        return values if all(at < len(values) and values[at] is not None for at in in_use) else None

    def _takes(self, node: ir.Node, lane: int) -> bool:
        return self._lanes[lane].lane_for([OnnxOp(node, self._op._facts)]) != FALLBACK

    def _likeness(self, node: ir.Node) -> tuple[object, ...]:
        """Models repeat their layers, so a search that failed once is not made again."""
        facts = self._op._facts
        tensors = [facts.tensor(value) for value in node.inputs]
        constants = tuple(t and (weights.content(t) if t.size <= 8 else True) for t in tensors)
        makers = tuple(value and (maker := value.producer()) and maker.op_type for value in node.inputs)
        return node.op_type, attribute_key(node), tuple(v and facts[v] for v in node.inputs), constants, makers


def _is_up_front(node: ir.Node) -> bool:
    """Reading the size of an input cuts nothing: it runs before the first partition."""
    return node.op_type == "Shape" and all(value is not None and value.is_graph_input() for value in node.inputs)
