"""The `lower` pass for ONNX: what the lowering search needs to try a lowering, and to make it."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.gc import full_collections_deferred
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.walk import is_standard, label, op_name, outer_reads, subgraphs
from passwright.onnx.lowering.quantised import copy_dequantize
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.driver import Driver, apply_rules
from passwright.onnx.rewriting.replace import patch_for
from passwright.onnx.rules import TOPICS, algebra, constant_folding, no_ops, shapes
from passwright.passes.base import Pass, is_built_in
from passwright.passes.catalog import rules_in
from passwright.passes.context import Context
from passwright.passes.errors import Unknown
from passwright.passes.rules import Rule
from passwright.planning.assign import objection
from passwright.planning.lowering import ChainSearch, LoweringSearch
from passwright.planning.support import ops
from passwright.planning.tables.table import QDQ_CHAINS

_SIMPLIFIERS = (
    *rules_in([no_ops]),
    shapes.fold_known_size,
    constant_folding.FoldConstants(),
    algebra.cast_to_known_dtype,
)
_MOST_ROUNDS = 8
_LAYERS = (
    "norms",
    "reductions",
    "products",
    "convolutions",
    "resampling",
    "spectra",
    "recurrent",
    "scattering",
    "fused",
)
_BASICS = ("ranks", "arithmetic", "logic", "movement", "indexing")
_TOPICS = (*_BASICS, *(f"layers.{name}" for name in _LAYERS), "control_flow", "spec_bodies")


def lowering_topics(*, approximate: bool = False) -> list[ModuleType]:
    """Import the modules of lowerings, in the order in which they are tried for an op, after those of plug-ins."""
    names = (*_TOPICS, "approximations") if approximate else _TOPICS
    return [importlib.import_module(f"{__package__}.{name}") for name in names]


@dataclass(frozen=True)
class Lower(Pass):
    """Rewrite refused nodes into ops that the backend takes, wherever that makes for fewer partitions.

    With `everywhere`, also where it only takes a node off the fallback. The rules that tidy up afterwards make none
    of the op types in `avoid`, and the lowerings in `skip` are not used.
    """

    is_atomic = False
    approximate: bool = False
    everywhere: bool = False
    avoid: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def run_with(self, model: ir.Model, context: Context) -> bool:
        if context.target is None:
            raise InputError("it rewrites toward a backend; name one with --backend")
        from passwright.onnx.lowering.ranks import reshape_past_high_rank

        offered = [*context.lowerings, *rules_in(lowering_topics(approximate=self.approximate))]
        rules = [rule for rule in offered if rule.name not in self.skip]
        changed = False
        if any(QDQ_CHAINS[0] in map(tuple, each.op_chains()) for each in context.target.backends):
            changed = apply_rules(model, [copy_dequantize], context)
        for _ in range(_MOST_ROUNDS):  # lowering one node can make another worth lowering
            with full_collections_deferred():
                search = _Search(OnnxView(model), context, rules)
                if context.stopped or not (search.lower_all() if self.everywhere else search.lower_needed()):
                    break
            changed = True
            apply_rules(model, [reshape_past_high_rank], context)
            simplify_again(model, context, self.avoid)
        return changed


def simplify_again(model: ir.Model, context: Context, avoid: Collection[str] = ()) -> None:
    """Run once more those of the built-in rules and clean-ups that the user's pipeline holds.

    They take the op types in `avoid` for refused, and so don't bring those back.
    """
    held, target = {each.name: each for each in context.passes if is_built_in(each)}, context.target
    if avoid:
        context.target = target.with_backends([each & ~ops(*avoid) for each in target.backends])
    try:
        apply_rules(model, [held[rule.name] for rule in rules_in(TOPICS) if rule.name in held], context)
    finally:
        context.target = target
    for name in ("dead_code", "lift_constants", "infer_shapes"):
        if name in held:
            held[name].run(model)


class _Trial:
    def __init__(self, rule: Rule, node: ir.Node, op: Builder) -> None:
        self.rule, self._node, self._op, self._mark = rule, node, op, len(op.built)
        self.values = _applied(rule, node, op)

    def new_nodes(self) -> Iterator[ir.Node]:
        """Those that can be simplified away are, first."""
        pending = patch_for(self._node, self.values).nodes[::-1]
        while pending:
            new, mark = pending.pop(), len(self._op.built)
            if is_standard(new, "Constant"):
                continue
            if simpler := next(filter(None, (_applied(each, new, self._op) for each in _SIMPLIFIERS)), None):
                pending += self._op.built[mark:]
                self._replace(new, simpler)
            else:
                yield new

    def adopt(self, node: ir.Node, inner: _Trial) -> None:
        self._replace(node, inner.values)

    def sources(self) -> list[ir.Node]:
        patch = patch_for(self._node, self.values)
        return [maker for value in (*outer_reads(patch.nodes), *patch.values) if value and (maker := value.producer())]

    def discard(self) -> None:
        self._op.discard(since=self._mark)

    def _replace(self, node: ir.Node, values: Sequence[ir.Value | None]) -> None:
        for old, new in zip(node.outputs, values):
            if new is not None:
                old.replace_all_uses_with(new)
                self.values = [new if each is old else each for each in self.values]


class OnnxChains(ChainSearch[_Trial]):
    """The search for chains of ONNX lowerings. A subclass says which nodes are taken."""

    longest_chain = 5
    rules: Sequence[Rule]
    op: Builder
    """Builds the nodes that are tried."""

    def lowerings_for(self, node: ir.Node) -> list[Rule]:
        takes_any_rule = not node.domain and not subgraphs(node)
        return [rule for rule in self.rules if op_name(node) in rule.roots or (takes_any_rule and not rule.roots)]

    def try_rule(self, rule: Rule, node: ir.Node) -> _Trial | None:
        if (trial := _Trial(rule, node, self.op)).values:
            return trial
        trial.discard()
        return None

    def signature(self, node: ir.Node) -> tuple[str, Any]:
        makers = tuple(value and (maker := value.producer()) and maker.op_type for value in node.inputs)
        return op_name(node), (OnnxOp(node, self.op.facts).signature(), makers)


class _Search(OnnxChains, LoweringSearch[_Trial]):
    def __init__(self, view: OnnxView, context: Context, rules: Sequence[Rule]) -> None:
        from passwright.onnx.lowering.passing_reshapes import PassingReshapes

        backends = [PassingReshapes(each) for each in context.target.backends]
        super().__init__(view, context.target.with_backends(backends).bind(view), context)
        self._driver = Driver(view.model.graph, view.facts, context)
        self.rules, self.op = rules, self._driver.op

    def try_rule(self, rule: Rule, node: ir.Node) -> _Trial | None:
        if (trial := super().try_rule(rule, node)) is None and node.graph is not None:
            mark = len(self.op.built)
            self.context.decline(rule.name, label(node), lambda: rule.why_not(node, self.op))
            self.op.discard(since=mark)
        return trial

    def takes(self, node: ir.Node, lane: int) -> bool:
        # Reading the size of an input cuts nothing: it runs before the first partition.
        up_front = node.op_type == "Shape" and inputs(node)[0].is_graph_input()
        return up_front or not objection(self.target.backends[lane], OnnxOp(node, self.op.facts))

    def commit(self, trial: _Trial, node: ir.Node, lane: int) -> bool:
        """A lowering and those that its result needs are one step, under the first one's name."""

        def chain(node: ir.Node, op: Builder) -> Replacement:
            return (again := self.follow(trial.rule, node, lane, (op_name(node),))) and again.values

        return self._driver.attempt(trial.rule, node, chain)


def _applied(rule: Rule, node: ir.Node, op: Builder) -> list[ir.Value | None]:
    """What the rule puts in the place of each output; empty unless it replaces all that are in use."""
    try:
        returned = rule.apply(node, op) if op_name(node) in (rule.roots or [node.op_type]) else None
    except Unknown:
        return []
    if returned is None:
        return []
    values = list(returned) if isinstance(returned, Sequence) else [returned]
    in_use = [at for at, output in enumerate(node.outputs) if output.uses() or output.is_graph_output()]
    return values if all(at < len(values) and values[at] is not None for at in in_use) else []
