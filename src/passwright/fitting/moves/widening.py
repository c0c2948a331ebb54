"""Undoing what rounding has cost: by leaving out the repairs, by more digits for weights, or by float32."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.measuring.attribution import Share
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.precision.repairs.two_parts import can_be_split

_MOST_WIDENINGS, _MOST_NARROWED_AGAIN = 8, 12
"""Each widening takes an attribution of a hundred runs, and each node that is narrowed again a measurement."""
_MOST_SPLITTINGS, _WORTH_SPLITTING = 6, 0.1
"""Each round mends the worst case, for the layers that cause more than this share of its error."""
_NAMED = 8
"""As many causes as a message shows."""


class WithoutRepairs(Moves):
    """Leaves out the repairs if they cause the error, as a smaller fill does for huge scores."""

    def after(self, current: Candidate) -> Iterator[Move]:
        worst, recipe = current.measured.worst, current.recipe
        is_wanted = recipe.rounds and recipe.choices.repairs and self.goal.needs_wider(current)
        if current.picked or worst is None or not is_wanted:
            return
        if (error := self.testbed.error_unrounded(current.prepared.model, worst)) > self.goal.aim_for(current):
            other = self.fitter.rewritten(recipe.choosing(repairs=False))
            if self.testbed.error_unrounded(other.prepared.model, worst) < error / 2:
                yield Move(self.fitter.converted(self.fitter.scaled(other)), lambda _: True)


class MoreDigits(Moves):
    """Gives the layers that err the most in float16 weights in two parts, and centred results."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self._rounds_left = _MOST_SPLITTINGS

    @classmethod
    def suits(cls, current: Candidate, goal: Goal) -> bool:
        is_in_halves = any(each.name == "float16" for each in current.recipe.formats)
        return is_in_halves and goal.is_on_device and not goal.is_proven_by(current) and math.isfinite(current.error)

    def after(self, current: Candidate) -> Iterator[Move]:
        # An emulator rounds weights as its stand-in does, which is far quicker.
        if (
            not (self._rounds_left and self.suits(current, self.goal))
            or self.testbed.source == "emulator"
            or current.picked
        ):
            return
        self._rounds_left -= 1
        with self.fitter.attribution(current) as attribution:
            shares = attribution.by_node(_NAMED)
        facts, done = facts_about(current.prepared.model), current.recipe.choices.with_more_digits
        worst = [
            share.nodes[0]
            for share in shares
            if len(share.nodes) == 1 and share.error > _WORTH_SPLITTING * current.error
        ]
        if added := {str(node.name) for node in worst if can_be_split(node, facts)} - done:
            report_progress(f"trying {len(done | added)} layers with more digits")
            other = self.fitter.applied(current.recipe.choices.but(with_more_digits=done | added))
            yield Move(other, lambda other: math.isfinite(other.error))


class Wider(Moves):
    """Keeps the nodes that err the most in float32, and no more of them than it must."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self._widenings = 0
        self._tried_narrow: set[str] = set()

    @classmethod
    def suits(cls, current: Candidate, goal: Goal) -> bool:
        return goal.needs_wider(current)

    def after(self, current: Candidate) -> Iterator[Move]:
        if self.goal.needs_wider(current):
            yield from self._wider(current)
        else:
            yield from self._narrow_again(current)

    def _wider(self, current: Candidate) -> Iterator[Move]:
        """Put more of the worst nodes in float32. On a device that is at most a quarter of all nodes."""
        recipe = current.recipe
        can_widen = recipe.traits.is_placed_by_toolchain or bool(recipe.groups)
        is_wanted = recipe.rounds and current.measured.failure is None and all(each.adapts for each in recipe.formats)
        if not (is_wanted and can_widen) or self._widenings == _MOST_WIDENINGS:
            return
        with self.fitter.attribution(current) as attribution:
            shares = [each for each in attribution.by_node(_NAMED << self._widenings // 2) if each.error]
        self.causes = self.causes or [share.named() for share in shares[:_NAMED]]
        self._widenings += 1
        added = [
            name for name in _to_keep(shares, current.error, self.goal.aim_for(current)) if name not in current.kept
        ]
        picked = [*current.picked, *added]
        count = len(current.prepared.model.graph)
        most = min(max(_NAMED, count // 4), count - 1) if self.goal.is_on_device else math.inf
        if added and len(picked) <= most:
            report_progress(f"trying {len(picked)} nodes in float32")
            yield self._keeping(picked, current, lambda other: other.measured.failure is None)

    def _narrow_again(self, current: Candidate) -> Iterator[Move]:
        """Once within the budget, try to narrow each float32 node again. Only on the reference, where that is cheap."""
        if self.testbed.is_real or not 1 < len(current.picked) <= _MOST_NARROWED_AGAIN:
            return
        allowed = max(current.measured.next_error, self.goal.max_error)
        for name in reversed(current.picked):
            if name not in self._tried_narrow:
                self._tried_narrow.add(name)
                others = [each for each in current.picked if each != name]
                yield self._keeping(others, current, lambda other: other.measured.next_error <= allowed)

    def _keeping(self, picked: Sequence[str], like: Candidate, is_progress: Callable[[Candidate], bool]) -> Move:
        candidate = self.fitter.converted(like, in_float32=_with_moves_between(set(picked), like.prepared.model))
        return Move(dataclasses.replace(candidate, picked=tuple(picked)), is_progress)


def _to_keep(shares: Sequence[Share], error: float, aim: float) -> list[str]:
    """The fewest of the worst nodes without which the rest should meet the aim. Errors add up as squares."""
    if shares and math.isinf(shares[0].error):
        chosen = [share for share in shares if math.isinf(share.error)]
    else:
        squares = [share.error**2 for share in shares]
        allowed = min(aim**2, sum(squares) * (aim / error) ** 2) if 0 < error < math.inf else aim**2
        chosen = [share for at, share in enumerate(shares) if not at or sum(squares[at:]) > allowed]
    return [str(node.name) for share in chosen for node in share.nodes]


def _with_moves_between(names: set[str], model: ir.Model) -> frozenset[str]:
    """Add each Reshape or the like that lies between two of these nodes, as it would round the value all the same."""
    after, before = set[ir.Node](), set[ir.Node]()
    for reached, order, neighbours in (
        (after, model.graph, ir.Node.predecessors),
        (before, reversed(model.graph), ir.Node.successors),
    ):
        for node in order:
            if node.name in names or (selected_inputs(node) and not reached.isdisjoint(neighbours(node))):
                reached.add(node)
    return frozenset(str(node.name) for node in after & before)
