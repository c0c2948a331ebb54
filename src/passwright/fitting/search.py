"""The search for a recipe within the error budget: measure, find the nodes that err, change the worst, and repeat."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.fitting.attribution import Share, with_those_before
from passwright.fitting.fitter import Candidate, Fitter
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.graph.walk import label, op_name
from passwright.onnx.lowering import ranks
from passwright.onnx.lowering.search import lowering_topics
from passwright.onnx.recipe import Recipe
from passwright.passes.catalog import rules_in

_AIM = 0.65
"""The share of the budget that the samples may use, as other inputs may do worse."""
_GAIN = 0.85
"""Another form is worth its further nodes only if it leaves less than this share of the error."""
_MOST_FORMS, _MOST_WIDENINGS, _MOST_NARROWED_AGAIN = 10, 8, 12
_WORTH_A_FORM = 0.4
_NAMED = 8


class _Move(NamedTuple):
    """A candidate to measure next."""

    candidate: Candidate
    is_progress: Callable[[Candidate], bool]
    """Whether to go on from it, once it is measured."""
    wide: Sequence[str] = ()
    """The nodes that were picked to stay in float32."""


class Search:
    """Climbs from the plain recipe, one move at a time. It goes on from each move that is progress."""

    def __init__(self, fitter: Fitter, *, approximate: bool, seconds: float) -> None:
        self._fitter, self._testbed, self._max_error = fitter, fitter.testbed, fitter.testbed.budget.max_error
        self._deadline = time.monotonic() + seconds
        lowers = bool(fitter.target.backends) and (Recipe(fitter.formats).rounds or approximate)
        self._start = Recipe(fitter.formats, lowers, approximate, copies_dequantize=self._testbed.places_nodes)
        topics = [topic for topic in lowering_topics(approximate=True) if topic is not ranks]
        self._lowerings = [*fitter.runner.lowerings, *rules_in(topics)]
        self._aim = self._max_error * _AIM
        # On a device, a node in float32 costs a partition, which a mere margin is not worth.
        self._widens_above = self._max_error if fitter.target.backends else self._aim
        self._tried_forms: set[tuple[str, str]] = set()
        self._tried_narrow: set[str] = set()
        self._forms_left, self._widenings = _MOST_FORMS, 0
        self.causes: list[str] = []
        """The nodes that cause the most error, in words."""
        self._timed_out = False

    def best(self) -> Candidate:
        """The best candidate that was found in time. It may still be over the budget."""
        fitter = self._fitter
        best = fitter.measured(fitter.converted(fitter.scaled(fitter.rewritten(self._start, {}))))
        moves = self._moves(best, ())
        while move := next(moves, None):
            if move.is_progress(candidate := fitter.measured(move.candidate)):
                best = min(best, candidate, key=self._rank)
                moves = self._moves(candidate, move.wide)
        if self._timed_out and not self.causes:
            self.causes = ["nodes that were not found within the time limit; raise --time-limit"]
        return best

    def notes_on(self, best: Candidate) -> Iterator[str]:
        """What the user should know about how it was found."""
        for op_type in best.recipe.forms:
            yield f"each {op_type} is written in another form, which errs less on {self._testbed.name}"
        if best.is_as_given:
            yield f"the model was left as it is, since {self._testbed.name} does worse on its optimised form"
        if self._timed_out and best.error > self._aim:
            yield "the search ended at its time limit, with the best model so far"

    def _rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Lower is better. Within the budget, nodes that are off the device or in float32 count more than the error."""
        if candidate.error > self._max_error:
            return math.inf, candidate.error, candidate.measured.failure is not None
        return candidate.error > self._widens_above, candidate.nodes_on_cpu, len(candidate.kept), candidate.error

    def _moves(self, current: Candidate, wide: Sequence[str]) -> Iterator[_Move]:
        """The changes that may improve a candidate, cheapest first. They end at the deadline."""
        try:
            for kind in (self._as_given, self._without_repairs, self._in_other_forms, self._wider, self._narrow_again):
                moves = kind(current, wide)
                while not self._is_late() and (move := next(moves, None)):
                    yield move
        except Failure as failure:
            self.causes = [f"nodes that can't be told, as the model fails with its values shown ({failure.detail})"]

    def _is_late(self) -> bool:
        self._timed_out = time.monotonic() > self._deadline
        return self._timed_out

    def _as_given(self, current: Candidate, wide: Sequence[str]) -> Iterator[_Move]:
        """The user's own model, where it needs no repairs, and the runtime might do better on it than on ours."""
        is_plain = not (current.is_as_given or self._start.rounds or current.recipe.converting())
        if is_plain and self._testbed.places_nodes and (current.error > self._aim or current.nodes_on_cpu):
            recipe = Recipe(copies_dequantize=True)
            result = self._fitter.runner.run(recipe.rewriting(), copy_model(self._testbed.original.model))
            yield _Move(
                Candidate(recipe, result, result, is_as_given=True),
                lambda other: self._rank(other) < self._rank(current),
            )

    def _without_repairs(self, current: Candidate, wide: Sequence[str]) -> Iterator[_Move]:
        """Where a repair is itself wrong, as a smaller fill is for huge scores, no wider node would mend that."""
        worst, recipe = current.measured.worst, current.recipe
        if wide or worst is None or not (recipe.rounds and recipe.repairs) or current.error <= self._widens_above:
            return
        if (error := self._testbed.error_unrounded(current.prepared.model, worst)) > self._aim:
            other = self._fitter.rewritten(dataclasses.replace(self._start, repairs=False), recipe.forms)
            if self._testbed.error_unrounded(other.prepared.model, worst) < error / 2:
                yield _Move(self._fitter.converted(self._fitter.scaled(other)), lambda _: True)

    def _in_other_forms(self, current: Candidate, wide: Sequence[str]) -> Iterator[_Move]:
        """Each other way to write an op type that the device errs on."""

        def is_progress(other: Candidate) -> bool:
            return other.error < _GAIN * current.error and other.nodes_on_cpu <= current.nodes_on_cpu

        is_wanted = self._testbed.is_real and current.recipe.lowers and current.error > self._aim and not wide
        if not is_wanted or current.measured.failure is not None or not self._forms_left:
            return
        for op_type in self._suspect_op_types(current):
            names = [rule.name for rule in self._lowerings if op_type in rule.roots]
            for at, name in enumerate(names):
                if (op_type, name) in self._tried_forms or not self._forms_left:
                    continue
                self._tried_forms.add((op_type, name))
                report_progress(f"the error is {current.error:.2g}; trying '{name}' on each {op_type}")
                other = self._fitter.rewritten(
                    dataclasses.replace(self._start, repairs=current.recipe.repairs),
                    {**current.recipe.forms, op_type: names[:at]},
                )
                is_used = any(step.name == name for step in other.prepared.trace)
                if is_used and _count(op_type, other) < _count(op_type, current):
                    self._forms_left -= 1
                    yield _Move(self._fitter.converted(self._fitter.scaled(other)), is_progress)

    def _suspect_op_types(self, current: Candidate) -> list[str]:
        with self._fitter.attribution(current) as attribution:
            if nodes := attribution.wrong_in_context(current.error, self._aim):
                self.causes = [f"'{label(nodes[0])}' ({op_name(nodes[0])}), which errs only after the nodes before it"]
            else:
                shares = attribution.by_op_type()
                least = _WORTH_A_FORM * min([current.error, *(share.error for share in shares[:1])])
                for node in (share.nodes[0] for share in shares if share.error >= least):
                    # An op that only moves elements has nothing to round, so it was compiled wrongly.
                    nodes += with_those_before(node) if selected_inputs(node) else [node]
        return list(dict.fromkeys(map(op_name, nodes)))

    def _wider(self, current: Candidate, wide: Sequence[str]) -> Iterator[_Move]:
        """More of the worst nodes in float32. On a device that is at most a quarter of all nodes."""
        is_wanted = current.recipe.rounds and current.error > self._widens_above and current.measured.failure is None
        can_widen = self._testbed.places_nodes or bool(current.recipe.groups)
        if not (is_wanted and can_widen) or self._widenings == _MOST_WIDENINGS:
            return
        with self._fitter.attribution(current) as attribution:
            shares = [each for each in attribution.by_node(_NAMED << self._widenings // 2) if each.error]
        if not wide and shares and (not self.causes or shares[0].error > current.error / 4):
            self.causes = [_described(share) for share in shares[:_NAMED]]
        self._widenings += 1
        added = [name for name in _to_keep(shares, current.error, self._aim) if name not in current.kept]
        most = max(_NAMED, len(current.prepared.model.graph) // 4) if self._fitter.target.backends else math.inf
        if added and len(wide) + len(added) <= most:
            report_progress(f"the error is {current.error:.2g}; trying {len(wide) + len(added)} nodes in float32")
            yield self._keeping([*wide, *added], current, lambda other: other.measured.failure is None)

    def _narrow_again(self, current: Candidate, wide: Sequence[str]) -> Iterator[_Move]:
        """Once within the budget, try to narrow each float32 node again. Only on the reference, where that is cheap."""
        if self._testbed.is_real or current.error > self._widens_above or not 1 < len(wide) <= _MOST_NARROWED_AGAIN:
            return
        allowed = max(current.error, self._aim)
        for name in reversed(wide):
            if name not in self._tried_narrow:
                self._tried_narrow.add(name)
                others = [each for each in wide if each != name]
                yield self._keeping(others, current, lambda other: other.error <= allowed)

    def _keeping(self, wide: Sequence[str], like: Candidate, is_progress: Callable[[Candidate], bool]) -> _Move:
        candidate = self._fitter.converted(like, _with_moves_between(set(wide), like.prepared.model))
        return _Move(candidate, is_progress, wide)


def _count(op_type: str, candidate: Candidate) -> int:
    return sum(op_name(node) == op_type for node in candidate.prepared.model.graph)


def _described(share: Share) -> str:
    first = share.nodes[0]
    others = f" and {len(share.nodes) - 1} more" if len(share.nodes) > 1 else ""
    return f"'{label(first)}'{others} ({op_name(first)}, {share.error:.2g})"


def _to_keep(shares: Sequence[Share], error: float, aim: float) -> list[str]:
    """The fewest of the worst nodes without which the rest should meet the aim. Errors add up as squares."""
    if shares and math.isinf(shares[0].error):
        chosen = [share for share in shares if math.isinf(share.error)]
    else:
        squares = [share.error**2 for share in shares]
        allowed = min(aim**2, sum(squares) * (aim / error) ** 2) if math.isfinite(error) else aim**2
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
