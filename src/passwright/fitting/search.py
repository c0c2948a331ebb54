"""The search for a recipe within the error budget: measure, find the nodes that err, change the worst, and repeat."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from passwright.base.errors import Terminated
from passwright.base.progress import Deadline, OutOfTime
from passwright.base.wording import listed
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.footprint import Footprint
from passwright.fitting.moves.base import Goal, Moves
from passwright.fitting.moves.bits import OtherBits
from passwright.fitting.moves.climb import Climb, OnStandIn
from passwright.fitting.moves.forms import OtherForms
from passwright.fitting.moves.harm import WithoutHarm
from passwright.fitting.moves.savings import Savings, WithoutQuickerForms
from passwright.fitting.moves.widening import MoreDigits, Wider, WithoutRepairs
from passwright.measuring.accuracy import Accuracy, BudgetError
from passwright.onnx.precision.choices import Choices

_AT_ITS_LIMIT = "at its time limit"


class Search:
    """Climbs from the plain recipe. One candidate is measured whatever the time limit, and so is the model as given."""

    def __init__(
        self, fitter: Fitter, seconds: float, start: Choices | None = None, unavoidable: Footprint | None = None
    ) -> None:
        """`unavoidable` is what the chip leaves to the CPU in any form of the model."""
        self._unavoidable = unavoidable or Footprint()
        self._fitter, self.testbed, self._deadline = fitter, fitter.testbed, Deadline(seconds)
        self._start = start or Choices()
        self._goal = Goal(self.testbed.budget.limit, bool(fitter.target.backends))
        self._bits = OtherBits(fitter, self._goal)
        self._on_device: list[Moves] = [
            self._bits,
            WithoutRepairs(fitter, self._goal),
            OnStandIn(fitter, self._goal, MoreDigits),
        ]
        self._on_device += [
            kind(fitter, self._goal) for kind in (OtherForms, MoreDigits, WithoutQuickerForms, WithoutHarm)
        ]
        if not any(each.is_fixed_point for each in fitter.formats):  # those of grids are tried on the stand-in
            self._on_device.append(Savings(fitter, self._goal))
        self._kinds = [*self._on_device, OnStandIn(fitter, self._goal, Wider), Wider(fitter, self._goal)]
        self._climb: Climb | None = None
        self._cut_short: str | None = None
        self._notes: list[str] = []

    def allow(self, seconds: float) -> Self:
        """Give it so much time from now on, whatever it had left."""
        self._deadline = Deadline(seconds)
        if self._cut_short == _AT_ITS_LIMIT:
            self._cut_short = None
        return self

    @functools.cached_property
    def _opened(self) -> Candidate:
        """The candidate to begin with. The moves that chose it may have measured it, if only on a stand-in."""
        start = self._fitter.scaled(self._fitter.rewritten(self._fitter.recipe(self._start)))
        with self._until_ctrl_c(lambda: self._goal.is_met_by(start)), self._in_time():
            for kind in self._kinds:
                for better in kind.openings(start):
                    start = better
        return start

    @functools.cached_property
    def opening(self) -> Candidate:
        """The candidate that the climb begins with, as measured on the testbed itself."""
        start = self._opened
        return self._fitter.measured(start if start.measured.errors else self._fitter.converted(start))

    def flawless_within(self, seconds: float) -> Candidate | None:
        """Find a flawless candidate that takes at most so long. It tries only other bits, and gives up early."""
        if not (self._goal.is_proven_by(self._opened) and self._opened.seconds <= seconds):
            return None
        best = self._climbed([self._bits])
        return best if self.is_flawless(best) and best.seconds <= seconds else None

    def is_flawless(self, candidate: Candidate) -> bool:
        """Whether it is proven, and leaves nothing to the CPU but what the user put there, or what must be."""
        left = candidate.footprint.on_cpu - candidate.recipe.off_device
        is_unavoidable = len(left) <= len(self._unavoidable.on_cpu) and candidate.footprint.is_no_worse_than(
            self._unavoidable
        )
        is_placed = (not left or is_unavoidable) and not candidate.recipe.choices.in_float32
        return self._goal.is_proven_by(candidate) and is_placed

    def _climbed(self, kinds: Sequence[Moves], overtime: float = 0) -> Candidate:
        climb = self._climb = Climb(self._fitter, self._goal, kinds, self._climb.best if self._climb else self.opening)
        if self._cut_short is None:
            with self._until_ctrl_c(lambda: self._goal.is_met_by(climb.best)), self._in_time():
                granted = 0 if self._goal.is_met_by(climb.best) else overtime
                self._deadline.postpone(granted)
                for best in climb.steps():
                    if self._goal.is_met_by(best):
                        self._deadline.postpone(-granted)
                        granted = 0
        return climb.best

    def best_on_device(self) -> Candidate:
        """Like `best`, without putting any node in float32 for its error. `best` goes on from there."""
        return self._climbed(self._on_device)

    def best(self, overtime: float = 0) -> Candidate:
        """Find the best candidate that there is time for, or until Ctrl-C. It may still be over the budget.

        While none meets the budget, it may take up to `overtime` seconds more.
        """
        best = self._climbed(self._kinds, overtime)
        with self._until_ctrl_c(lambda: self._goal.is_met_by(best)):
            for kind in self._kinds:
                best = kind.closing(best)
        return best

    def following(self, lead: Candidate) -> Candidate:
        """Take what was chosen for another graph of the same model, if that does as well here. Else search."""
        if lead.recipe.choices.start != "as given":
            candidate = self._fitter.measured(self._fitter.applied(lead.recipe.choices))
            has_no_more_cuts = candidate.footprint.further_partitions <= lead.footprint.further_partitions
            if self._goal.is_met_by(candidate) and has_no_more_cuts:
                return candidate
        self._notes.append("the two graphs needed different recipes, so they share fewer weights")
        return self.best()

    def judged(self, best: Candidate) -> tuple[Accuracy, BudgetError | None]:
        """Its accuracy and, if that is over the budget, an error with the causes and what would help."""
        accuracy = self.testbed.accuracy(best.measured, best.kept)
        accuracy = dataclasses.replace(accuracy, cost=self._fitter.timed(best).cost)
        if best.recipe.is_fixed_point:
            accuracy = self.with_layers(accuracy, best)
        if best.recipe.is_fixed_point or not accuracy.is_within_budget:
            accuracy = self.testbed.with_scores(accuracy, best.result.model)
        causes = self._climb.causes if self._climb else []
        return accuracy, self.testbed.miss(best.measured, accuracy, causes, list(self._remedies()))

    def with_layers(self, accuracy: Accuracy, candidate: Candidate) -> Accuracy:
        return dataclasses.replace(
            accuracy, layers=self._bits.layers_of(candidate), attempts=self._bits.attempts(candidate)
        )

    def notes_on(self, best: Candidate) -> Iterator[str]:
        """What the user should know about how it was found."""
        name, choices = self.testbed.name, best.recipe.choices
        for form in choices.forms:
            yield f"{form.op} is written in another form, by '{form.lowering}', which does better on {name}"
        if choices.quicker:
            yield f"these forms are quicker on {name}: {', '.join(choices.quicker)}"
        if choices.with_more_digits:
            yield f"these layers keep more digits, in two parts: {listed(sorted(choices.with_more_digits), 5)}"
        if choices.left_out:
            yield f"left out {listed(sorted(choices.left_out), 5)}, after which {name} does worse"
        if choices.start == "as given":
            yield f"the model was left as it is, since {name} does no better on its optimised form"
        if self._cut_short:
            yield f"the search ended {self._cut_short}, with the best model so far"
        yield from (*self.testbed.cases.notes, *self._notes, *(note for kind in self._kinds for note in kind.notes))

    def _remedies(self) -> Iterator[str]:
        if self._cut_short:
            yield f"the search ended {self._cut_short}; a larger --time-limit lets it go on"
        elif self._climb and self._climb.obstacle and not self._climb.causes:
            yield f"no node can be blamed, as the model fails with its values shown ({self._climb.obstacle})"
        for each in self._fitter.formats:
            yield from each.remedies(fits_samples=bool(self.testbed.cases.held_out))
        yield "a larger --max-error accepts the error, and --metric sets a budget on what you care about"

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            with self._deadline.enforced():
                yield
        except OutOfTime:
            self._cut_short = _AT_ITS_LIMIT

    @contextlib.contextmanager
    def _until_ctrl_c(self, has_result: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as interruption:
            if isinstance(interruption, Terminated) or not has_result():
                raise
            self._cut_short = "on Ctrl-C"
