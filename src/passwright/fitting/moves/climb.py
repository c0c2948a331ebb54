"""The one loop of the search."""

import dataclasses
from collections.abc import Iterator, Sequence

from passwright.base.child_process import Failure
from passwright.base.progress import standing_at
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import UNEXPLAINED, Goal, Move, Moves
from passwright.onnx.precision.choices import Choices
from passwright.verification.diagnosis import ErrorSource


class Climb:
    """Goes on from each move that is progress, trying the kinds of move in order, and keeps the best candidate."""

    def __init__(self, fitter: Fitter, goal: Goal, kinds: Sequence[Moves], start: Candidate) -> None:
        self._fitter, self._goal, self._kinds, self.best = fitter, goal, kinds, start
        self.obstacle: str | None = None
        """Why some kind of move could not be tried."""

    def steps(self) -> Iterator[Candidate]:
        """Climb, and yield the best candidate so far after each move that is progress, or first meets the budget."""
        moves = self._moves(self.best)
        while True:
            with standing_at(f"the error is {self.best.error:.2g}"):
                if (move := next(moves, None)) is None:
                    return
                candidate = self._fitter.measured(move.candidate)
            if move.is_progress(candidate):
                self.best, moves = min(self.best, candidate, key=self._goal.rank), self._moves(candidate)
                yield self.best
            elif self._goal.is_met_by(candidate) and not self._goal.is_met_by(self.best):
                self.best = candidate
                yield self.best

    def run(self) -> Candidate:
        for _ in self.steps():
            pass
        return self.best

    @property
    def causes(self) -> list[ErrorSource]:
        """The nodes that cause the most error."""
        return list({cause.nodes: cause for kind in self._kinds for cause in kind.causes}.values())

    def _moves(self, current: Candidate) -> Iterator[Move]:
        for kind in self._kinds:
            try:
                yield from kind.after(current)
            except Failure as failure:
                self.obstacle = failure.detail


class OnStandIn(Moves):
    """Where rounding explains an emulator's error, make a whole climb on the quick stand-in, as one move."""

    def __init__(self, fitter: Fitter, goal: Goal, kind: type[Moves]) -> None:
        super().__init__(fitter, goal)
        self.kind, self._tried = kind, list[Choices]()

    def after(self, current: Candidate) -> Iterator[Move]:
        is_wanted = self.testbed.source == "emulator" and not self.goal.is_proven_by(current) and not current.picked
        if not is_wanted or current.measured.failure is not None or not self.kind.suits(current, self.goal):
            return
        if current.recipe.choices in self._tried or self._is_from_kernels(current):
            return
        self._tried.append(current.recipe.choices)
        fitter = dataclasses.replace(self.fitter, testbed=self.testbed.quick)
        start = fitter.measured(current)
        climb = Climb(fitter, self.goal, [self.kind(fitter, self.goal)], start)
        best, self.causes = climb.run(), climb.causes
        if best is not start:
            yield Move(
                best, lambda other: other.error < current.error or self.goal.rank(other) < self.goal.rank(current)
            )

    def _is_from_kernels(self, current: Candidate) -> bool:
        """Whether the stand-in was within the budget, and erred far less. Its estimate leaves out the runs."""
        estimate = current.measured.estimate
        is_known = estimate > 0 and not self.testbed.cases.runs
        return is_known and estimate <= self.goal.max_error and current.error > UNEXPLAINED * estimate
