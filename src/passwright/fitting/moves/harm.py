"""Never doing worse than the runtime does with the user's own model."""

import bisect
from collections.abc import Iterator

from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.onnx.precision.choices import Choices

_MOST_RULES = 3
"""Finding each takes a bisection, with a compilation at every step."""


class WithoutHarm(Moves):
    """If the model as given does better than ours, find the rule that makes the difference, and leave it out."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self._as_given: Candidate | None = None
        """It is measured once there is a candidate that it might beat."""
        self._searches_left = _MOST_RULES

    def _consider_as_given(self, ours: Candidate) -> None:
        is_flawless = self.goal.is_met_by(ours) and not ours.footprint.on_cpu
        # A model in floats is no answer to the wish for a quantised one.
        is_rival = self.testbed.toolchain is not None and not ours.recipe.is_fixed_point
        if self._as_given is None and is_rival and not is_flawless:
            report_progress("trying the model as it was given")
            self._as_given = self.fitter.measured(self.fitter.applied(Choices(start="as given")))

    def closing(self, best: Candidate) -> Candidate:
        self._consider_as_given(best)
        return self._as_given if self._as_given and self._is_worse(best) else best

    def _is_worse(self, ours: Candidate) -> bool:
        """Whether the model as given is within the budget, and ours is not, or costs more in some way."""
        if self._as_given is None or not self.goal.is_met_by(self._as_given):
            return False
        return not (self.goal.is_met_by(ours) and ours.footprint.is_no_worse_than(self._as_given.footprint))

    def after(self, current: Candidate) -> Iterator[Move]:
        self._consider_as_given(current)
        if not self._is_worse(current) or current.picked or not self._searches_left:
            return
        self._searches_left -= 1
        plain = current.recipe.choices.but(forms=(), in_float32=frozenset())
        steps = [*self.fitter.exact_again(plain.left_out).trace, *current.prepared.trace]
        names = list(dict.fromkeys(step.name for step in steps if step.changed and step.node is not None))

        def without(left_out: list[str]) -> Candidate:
            return self.fitter.applied(plain.but(left_out=plain.left_out.union(left_out)))

        def does_harm(count: int) -> bool:
            report_progress("finding the rule that does harm")
            return self._is_worse(self.fitter.measured(without(names[count:])))

        if harmful := bisect.bisect_left(range(len(names)), True, key=does_harm):
            yield Move(without([names[harmful - 1]]), lambda other: self.goal.rank(other) <= self.goal.rank(current))
