"""Replacing one node, as one step of a run, where no write, alias or mode could show the difference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.analysis.effects import Effects, behaviour_with_bodies
from passwright.fx.analysis.view import FxOp, FxView
from passwright.fx.graph.bodies import Body, bodies_in
from passwright.fx.graph.nodes import CALLS, VALUE_KEYS, layout, source_of, unpacks, value_of, with_unpackers
from passwright.fx.graph.program import Program, program_of
from passwright.fx.graph.torch_internals import is_erased, rename
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.site import FxSite
from passwright.fx.rewriting.workspace import Draft, Workspace
from passwright.passes.base import Pass
from passwright.passes.context import Context
from passwright.passes.errors import Unknown
from passwright.passes.rules import Rule
from passwright.planning.assign import Target
from passwright.planning.scheduling.schedule import FALLBACK
from passwright.planning.support import Support

Pairs = list[tuple[Node, Node]]
"""Old values, each with the one that replaces it."""

_PATTERN_DEPTH = 4
"""How far back from its node a rule is taken to have looked, where its replacement doesn't tell."""


def in_each_graph(model: Any, context: Context, work: Callable[[Rewriter], object]) -> bool:
    """Do some work on the bodies of a model, inner ones first, and then on its own graph. Return whether it changed."""

    def within(program: Program, around: Sequence[Effects]) -> bool:
        changed = False
        if bodies := bodies_in(program):
            effects = Effects(program)
            effects.memory(bodies[0].call)  # the aliases are settled before the graph changes
            for body in (each for each in bodies if effects.in_plain_mode(each.call)):
                with body.mode():
                    if within(body, [*around, effects]):
                        body.hand_out_weights()
                        changed = True
        with Rewriter(program, context, around) as rewriter:
            work(rewriter)
        return changed or rewriter.changed

    return within(program_of(model), ())


class Rewriter(Workspace):
    """Rewrites one graph. At the end of its `with` block, it deletes the weights that nothing reads."""

    def __init__(self, model: Any, context: Context, around: Sequence[Effects] = ()) -> None:
        self.context = context
        super().__init__(model, around)
        self.changed = False
        self.touched: list[Node] = []
        """The nodes that the last rewrite made, and then those whose inputs or users it changed."""
        self._kept = self.program.written_back()

    def __enter__(self) -> Rewriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.program.forget(self.orphans)

    @functools.cached_property
    def target(self) -> Target[Support] | None:
        target: Target[Support] | None = self.context.target
        return target and target.bind(FxView(self.program))

    def lane_for(self, nodes: Iterable[Node]) -> int:
        assert self.target is not None
        return self.target.lane_for([FxOp(node, self.scope) for node in nodes])

    def draft(self, rule: Rule, node: Node, *, local: bool = False) -> tuple[Draft, Pairs] | None:
        """Ask a rule. A `local` one looks at nothing but the node's own call."""
        if self.context.stopped or self.context.forbids_call(rule.name, self.name_of(node)):
            return None
        draft, replacement = Draft(self, node), None
        try:
            replacement = rule.apply(node, Builder(draft))
            pairs = None if replacement is None or replacement is node else self._pairs(draft, replacement)
        except Unknown:
            pairs = None
        except Exception as error:
            draft.discard()
            raise self.context.failure(rule.name, f"failed on node '{self.name_of(node)}'", error) from error
        if pairs is not None:
            results = {new for _, new in pairs}
            draft.prune(lambda each: each in results or (each.op in CALLS and not behaviour_with_bodies(each).pure))
            if self.is_safe(draft, pairs, local=local):
                return draft, pairs
        unsafe = "a write, an alias, a mode, a later view or another user could show the difference"
        reason = unsafe if replacement is not None else lambda: rule.why_not(node, Builder(draft))
        self.context.decline(rule.name, self.name_of(node), reason)
        draft.discard()
        return None

    def is_safe(self, draft: Draft, pairs: Pairs, *, local: bool = False) -> bool:
        node = anchor = draft.node
        while anchor not in self.effects.position:  # a draft within a draft is judged by the node that both replace
            anchor = anchor.next
        if not pairs:
            return True
        if not self.effects.in_plain_mode(anchor):
            return False
        for old, new in pairs:
            same = layout(value_of(old)) == layout(value_of(new))
            if self.program.in_autocast:
                old_dtype, new_dtype = (getattr(value_of(each), "dtype", None) for each in (old, new))
                if old_dtype != new_dtype:
                    return False  # autocast treats the new ops otherwise
            if not same and not (node is anchor and self.inference.tolerates(old, new, self.effects)):
                return False
        behaviour = behaviour_with_bodies(node)
        if not behaviour.pure:
            return True  # a rule that takes on a call with effects answers for them
        if not local and not self._saw_current_values(draft, pairs):
            return False
        shared = [(old if node is anchor else anchor, self._origins(new)) for old, new in pairs]
        return all(self._may_share(anchor, old, origins) for old, origins in shared if origins or behaviour.views)

    def commit(self, rule: Pass, draft: Draft, pairs: Pairs) -> bool:
        """Make the rewrite, unless an instrument vetoes it."""
        node, apply = draft.node, functools.partial(self._replace, draft, pairs)
        site = FxSite(node, self) if isinstance(rule, Rule) else None
        if not self.context.rewrite(rule, self.name_of(node), source_of(node), self.program.model, apply, site):
            draft.discard()
            return False
        self.changed = True
        return True

    def keeps_support(self, draft: Draft) -> bool:
        """False for a draft that makes a refused op out of one that a backend takes."""
        if self.context.target is None or not (calls := draft.calls()):
            return True
        return self.lane_for([draft.node]) == FALLBACK or all(self.lane_for([each]) != FALLBACK for each in calls)

    def is_dead(self, node: Node) -> bool:
        if node.users or is_erased(node) or node in self._kept:
            return False
        if node.op in CALLS:
            return self.effects.behaviours[node].pure
        if node.op == "placeholder" and isinstance(self.program, Body):
            return False
        held = self.program.state_behind(node)
        return held is not None and not (isinstance(held, torch.nn.Parameter) and self.program.trains)

    def _pairs(self, draft: Draft, replacement: Any) -> Pairs | None:
        node = draft.node
        if isinstance(replacement, torch.Tensor):
            replacement = Builder(draft).constant(replacement)
        if isinstance(replacement, dict):
            return self._several(draft, replacement)
        if (pairs := _matched(node, replacement)) is None:
            return None
        for used in (*(new for _, new in pairs), *(each for made in draft.nodes() for each in made.all_input_nodes)):
            if used.graph is not node.graph or is_erased(used) or not used < node:
                raise ValueError(f"its replacement uses '{used.name}', which is not computed before that node")
        return pairs

    def _several(self, draft: Draft, replacements: dict[Node, Node]) -> Pairs | None:
        """Pair the outputs of a pattern with their replacements, if no effect keeps them from moving to its node."""
        node, read = draft.node, [each for made in draft.nodes() for each in made.all_input_nodes]
        whole = node in replacements or all(user in replacements or self.is_dead(user) for user in node.users)
        effects = self.effects
        pure = not (effects.has_writes or effects.switches_modes) and effects.impure.keys().isdisjoint(replacements)
        is_ready = all(each < node for each in (*read, *replacements.values()))
        return list(replacements.items()) if whole and pure and is_ready else None

    def _saw_current_values(self, draft: Draft, pairs: Pairs) -> bool:
        """Whether the values that the rule reasoned about still hold what their producers put there."""
        effects, node, made = self.effects, draft.node, draft.nodes()
        if not effects.has_writes and not effects.switches_modes:
            return True
        used = {each for new in made for each in new.all_input_nodes} | {new for _, new in pairs}
        frontier, at = used.difference(made), effects.position[node]
        inner: set[Node] = set()
        layer = {node}
        for _ in range(_PATTERN_DEPTH):
            layer = {each for user in layer for each in user.all_input_nodes} - frontier - inner
            inner |= layer
        if not all(effects.in_plain_mode(each) for each in inner if each.op in CALLS):
            return False
        return not any(effects.memory(each).written(effects.position[each], at) for each in frontier | inner)

    def _origins(self, node: Node) -> list[Node]:
        """The old nodes and new constants whose memory a value of a draft may share."""
        if node in self.effects.position or node.op not in CALLS:
            return [node]
        viewed = (each for each in behaviour_with_bodies(node).views if each is not node)
        return [origin for each in viewed for origin in self._origins(each)]

    def _may_share(self, node: Node, old: Node, origins: Sequence[Node]) -> bool:
        """Whether `old` may now share memory with `origins`, and stop sharing with what it did."""
        own = self.effects.memory(old)
        others = [self.effects.memory(each) for each in origins if each in self.effects.position]
        if any(memory.written(after=self.effects.position[node]) for memory in (own, *others)):
            return False
        # The caller may write to a result, and must not thereby change an input, a weight or another result.
        exposed = any(each is not own and (each.is_input or each.is_state or each.is_output) for each in others)
        return not own.is_output or not (exposed or (len(others) < len(origins) and not own.is_state))

    def _replace(self, draft: Draft, pairs: Pairs) -> None:
        node, made = draft.node, draft.nodes()
        self.effects.admit(made, self.effects.position[node])
        self.touched = list(made)
        unnamed = {each for each in made if each.op in CALLS}
        stale: list[Node] = []
        for old, new in pairs:
            self.effects.share(old, new)
            # Where a pattern has several outputs, a user before the node keeps the old value.
            users = old.replace_all_uses_with(new, lambda user: user > node)
            self.touched += users
            differs = layout(value_of(old)) != layout(value_of(new))
            if differs:
                stale += users
            if new in unnamed and not old.users:
                unnamed.remove(new)
                rename(new, old.name)
                outdated = (*VALUE_KEYS, "tensor_meta") if differs and value_of(new) is not None else ()
                new.meta |= {key: value for key, value in old.meta.items() if key not in outdated}
        self._remove(with_unpackers(node))
        self._remove([old for old, _ in pairs if self.is_dead(old)])
        self._remove(list(dict.fromkeys(new for old, new in pairs if old is not node and self.is_dead(new))))
        if stale:
            self.inference.propagate(self.effects, stale)

    def _remove(self, doomed: list[Node]) -> None:
        """Erase the nodes, last first, and whatever only they used."""
        while doomed:
            node = doomed.pop()
            inputs = node.all_input_nodes
            self.erase(node)
            for each in inputs:
                if self.is_dead(each) and each not in doomed:
                    doomed.append(each)
                elif len(each.users) == 1:
                    self.touched += each.users


def _matched(node: Node, replacement: Any) -> Pairs | None:
    """Pair each used result of a node with its replacement. None if a tuple of results is used whole."""
    if isinstance(replacement, Node):
        return [(node, replacement)]
    if not isinstance(replacement, tuple | list):
        raise TypeError(f"it returned a {type(replacement).__name__}, not a node, a tuple of nodes or None")
    pairs: Pairs = []
    for user in node.users:
        key = user.args[1] if unpacks(user) else None
        if not isinstance(key, int) or (found := _matched(user, replacement[key])) is None:
            return None
        pairs += found
    return pairs
