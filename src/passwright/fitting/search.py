"""The search for a recipe within the error budget: measure, find the nodes that err, change the worst, and repeat."""

import dataclasses
from collections.abc import Iterator, Sequence

from passwright.base.child_process import Failure
from passwright.base.errors import Terminated
from passwright.base.progress import Deadline, OutOfTime, standing_at
from passwright.base.wording import listed
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.fitting.moves.forms import OtherForms
from passwright.fitting.moves.harm import WithoutHarm
from passwright.fitting.moves.widening import Wider, WithoutRepairs
from passwright.onnx.recipe import Recipe


class Climb:
    """Goes on from each move that is progress, trying the kinds of move in order, and keeps the best candidate."""

    def __init__(self, fitter: Fitter, goal: Goal, kinds: Sequence[Moves], start: Candidate) -> None:
        self._fitter, self._goal, self._kinds, self.best = fitter, goal, kinds, start
        self._obstacle: str | None = None

    def run(self) -> Candidate:
        moves = self._moves(self.best)
        while True:
            with standing_at(f"the error is {self.best.error:.2g}"):
                if (move := next(moves, None)) is None:
                    return self.best
                if move.is_progress(candidate := self._fitter.measured(move.candidate)):
                    self.best = min(self.best, candidate, key=self._goal.rank)
                    moves = self._moves(candidate)

    @property
    def causes(self) -> list[str]:
        """The nodes that cause the most error, in words."""
        found = list(dict.fromkeys(cause for kind in self._kinds for cause in kind.causes))
        if self._obstacle and not found:
            return [f"nodes that can't be told, as the model fails with its values shown ({self._obstacle})"]
        return found

    def _moves(self, current: Candidate) -> Iterator[Move]:
        for kind in self._kinds:
            try:
                yield from kind.after(current)
            except Failure as failure:
                self._obstacle = failure.detail


class _OnStandIn(Moves):
    """Where rounding explains an emulator's error, make a whole climb on the quick stand-in, as one move."""

    def after(self, current: Candidate) -> Iterator[Move]:
        stand_in = self.testbed.stand_in()
        if stand_in is None or current.picked or not self.goal.widens_above < current.error or current.measured.failure:
            return
        fitter = dataclasses.replace(self.fitter, testbed=stand_in)
        if (start := fitter.measured(current)).error > self.goal.widens_above:
            climb = Climb(fitter, self.goal, [Wider(fitter, self.goal)], start)
            best, self.causes = climb.run(), climb.causes
            if best is not start:
                yield Move(best, lambda other: other.error < current.error)


class Search:
    """Climbs from the plain recipe. That one is measured whatever the time limit, and so is the model as given."""

    def __init__(self, fitter: Fitter, *, approximate: bool, seconds: float) -> None:
        self._fitter, self._testbed, self._deadline = fitter, fitter.testbed, Deadline(seconds)
        self._goal = Goal(self._testbed.budget.max_error, bool(fitter.target.backends))
        is_placed = self._testbed.places_nodes
        lowers = self._goal.is_on_device and (Recipe(fitter.formats).rounds or approximate or is_placed)
        self._start = Recipe(
            fitter.formats,
            lowers=lowers,
            approximate=approximate,
            is_placed_by_runtime=is_placed,
            corrections=self._testbed.devices[0].runtime.corrections() if is_placed else (),
        )
        self.causes: list[str] = []
        """The nodes that cause the most error, in words."""
        self._cut_short: str | None = None

    def best(self) -> Candidate:
        """The best candidate that was found in time, or until Ctrl-C. It may still be over the budget."""
        fitter, goal = self._fitter, self._goal
        first, harm = fitter.measured(fitter.applied(self._start)), WithoutHarm(fitter, goal)
        mending = [WithoutRepairs(fitter, goal), OtherForms(fitter, goal), harm]
        climb = Climb(fitter, goal, [*mending, _OnStandIn(fitter, goal), Wider(fitter, goal)], first)

        def chosen() -> Candidate:
            return harm.as_given if harm.as_given and harm.is_worse(climb.best) else climb.best

        try:
            try:
                with self._deadline.enforced():
                    climb.run()
            except OutOfTime:
                self._cut_short = "at its time limit"
            harm.consider_as_given(climb.best)
        except KeyboardInterrupt as interruption:
            if isinstance(interruption, Terminated) or not goal.is_met_by(chosen()):
                raise
            self._cut_short = "on Ctrl-C"
        self.causes = climb.causes
        if self._cut_short and not self.causes:
            self.causes = ["nodes that were not found within the time limit; raise --time-limit"]
        return chosen()

    def notes_on(self, best: Candidate) -> Iterator[str]:
        """What the user should know about how it was found."""
        name, recipe = self._testbed.name, best.recipe
        for form in recipe.forms:
            yield f"{form.op_type} is written in another form, by '{form.lowering}', which does better on {name}"
        if recipe.left_out:
            yield f"left out {listed(sorted(recipe.left_out), 5)}, after which {name} does worse"
        if recipe.is_as_given:
            yield f"the model was left as it is, since {name} does worse on its optimised form"
        if self._cut_short:
            yield f"the search ended {self._cut_short}, with the best model so far"
