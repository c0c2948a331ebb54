"""The worklist that applies rules until none fires."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from passwright.fx.graph.bodies import all_bodies
from passwright.fx.graph.nodes import CALLS, names_of, unpacks
from passwright.fx.graph.program import program_of
from passwright.fx.graph.torch_internals import is_erased
from passwright.fx.rewriting.replace import Rewriter, in_each_graph
from passwright.passes.context import Context
from passwright.passes.errors import UnstableError
from passwright.passes.rules import Rule
from passwright.planning.support import op_key

_REMEMBERED = 16


class Lineage(NamedTuple):
    """How a node came to be. Rules that never settle make lineages without end."""

    length: int
    rules: tuple[str, ...]
    """The latest of the rules that made it."""


class RuleIndex:
    """Finds the rules for a node, in their order."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = [(rule, frozenset(map(op_key, rule.roots))) for rule in rules]
        self._found: dict[tuple[str, ...], list[Rule]] = {}

    def rules_for(self, node: Node) -> list[Rule]:
        if is_erased(node) or node.op not in CALLS or unpacks(node):
            return []
        names = names_of(node)[1]
        if names not in self._found:
            self._found[names] = [rule for rule, roots in self._rules if not roots or not roots.isdisjoint(names)]
        return self._found[names]


def apply_rules(model: Any, rules: Sequence[Rule], context: Context) -> bool:
    index, changed = RuleIndex(rules), False

    def settle(rewriter: Rewriter) -> None:
        worklist = _Worklist(rewriter, index)
        # A rule may look further than the neighbours of a rewrite, so only a quiet sweep proves the end.
        while worklist.sweep() and not context.stopped:
            pass

    # What is folded in a graph may be an operand of a body, where more can then be folded.
    for _ in range(1 + len(list(all_bodies(program_of(model))))):
        if not in_each_graph(model, context, settle):
            break
        changed = True
    return changed


class _Worklist:
    def __init__(self, rewriter: Rewriter, index: RuleIndex) -> None:
        self._rewriter, self._index = rewriter, index
        self._lineages: dict[Node, Lineage] = {}
        self._longest = 100 + len(rewriter.program.graph.nodes)
        self._vetoed: set[tuple[int, Node]] = set()

    def sweep(self) -> bool:
        rewriter, fired = self._rewriter, False
        waiting = dict.fromkeys(reversed(rewriter.program.graph.nodes))
        while waiting and not rewriter.context.stopped:
            node, _ = waiting.popitem()
            if any(self._apply(rule, node) for rule in self._index.rules_for(node)):
                fired = True
                waiting.update(dict.fromkeys(reversed(rewriter.touched)))
        return fired

    def _apply(self, rule: Rule, node: Node) -> bool:
        if (id(rule), node) in self._vetoed or (found := self._rewriter.draft(rule, node)) is None:
            return False
        draft, pairs = found
        if not self._rewriter.keeps_support(draft):
            reason = "no backend takes all that it makes"
            self._rewriter.context.decline(rule.name, self._rewriter.name_of(node), reason)
            draft.discard()
            return False
        made = draft.nodes()
        if not self._rewriter.commit(rule, draft, pairs):
            self._vetoed.add((id(rule), node))
            return False
        length, rules = self._lineages.pop(node, (0, ()))
        lineage = Lineage(length + 1, (*rules[-_REMEMBERED:], rule.name))
        if lineage.length > self._longest:
            raise UnstableError(lineage.rules, f"at node '{node.name}'")
        self._lineages.update(dict.fromkeys(made, lineage))
        return True
