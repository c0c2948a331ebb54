"""Never doing worse than the runtime does with the user's own model."""

import dataclasses
from collections.abc import Iterator

from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.onnx.precision.choosing import integers_among
from passwright.onnx.recipe import Recipe

_MOST_RULES = 3


class WithoutHarm(Moves):
    """If the model as given does better than ours, find the rule that makes the difference, and leave it out."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self.as_given: Candidate | None = None
        """It is measured once there is a candidate that it might beat."""
        self._searches_left = _MOST_RULES

    def consider_as_given(self, ours: Candidate) -> None:
        is_flawless = self.goal.is_met_by(ours) and not ours.footprint.on_cpu
        # A model in floats is no answer to the wish for a quantised one.
        is_rival = self.testbed.places_nodes and integers_among(self.fitter.formats) is None
        if self.as_given is None and is_rival and not is_flawless:
            report_progress("trying the model as it was given")
            recipe = Recipe(is_as_given=True, is_placed_by_runtime=True)
            self.as_given = self.fitter.measured(self.fitter.applied(recipe))

    def is_worse(self, ours: Candidate) -> bool:
        """Whether the model as given is within the budget, and ours is not, or costs more in some way."""
        if self.as_given is None or not self.goal.is_met_by(self.as_given):
            return False
        return not (self.goal.is_met_by(ours) and ours.footprint.is_no_worse_than(self.as_given.footprint))

    def after(self, current: Candidate) -> Iterator[Move]:
        self.consider_as_given(current)
        if not self.is_worse(current) or current.picked or not self._searches_left:
            return
        self._searches_left -= 1
        plain = dataclasses.replace(current.recipe, forms=())
        steps = [*self.fitter.exact_again(plain.left_out).trace, *current.prepared.trace]
        names = list(dict.fromkeys(step.name for step in steps if step.changed and step.node is not None))

        def without(left_out: list[str]) -> Candidate:
            return self.fitter.applied(dataclasses.replace(plain, left_out=plain.left_out.union(left_out)))

        # The first `harmless` rules do no harm, and the first `harmful` do.
        harmless, harmful = -1, len(names)
        while harmful - harmless > 1:
            report_progress(f"finding the rule that does harm, among {harmful - harmless}")
            middle = (harmless + harmful) // 2
            is_worse = self.is_worse(self.fitter.measured(without(names[middle:])))
            harmless, harmful = (harmless, middle) if is_worse else (middle, harmful)
        if harmful:
            yield Move(without([names[harmless]]), lambda other: self.goal.rank(other) <= self.goal.rank(current))
