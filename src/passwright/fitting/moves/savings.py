"""Spending what is left of the budget on time."""

from collections.abc import Iterator
from typing import Any

from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.onnx.precision.integers.formats import integers_among

QUICKER_BELOW = 0.98
"""A smaller gain is not worth a measurement, and may be noise on a device."""
_ROOM_FOR_8_BITS = 0.5
"""Activations of 8 bits multiply the error, so they are tried only where less than this share of the budget is used."""


class Savings(Moves):
    """Once the budget is proven, tries narrower activations, and floats without their repairs."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self._tried: set[str] = set()

    def after(self, current: Candidate) -> Iterator[Move]:
        def is_progress(other: Candidate) -> bool:
            return self.goal.is_proven_by(other) and other.footprint.is_no_worse_than(current.footprint)

        if not self.goal.is_proven_by(current) or current.picked:
            return
        for words, choices in self._savings(current):
            if words in self._tried:
                continue
            self._tried.add(words)
            report_progress(f"trying {words}")
            if "repairs" in choices:
                other = self.fitter.applied(current.recipe.choices.but(**choices))
            else:
                other = self.fitter.converted(current, **choices)
            if self.fitter.minimizes == "time":
                other = self.fitter.timed(other)
                if not other.seconds < QUICKER_BELOW * current.seconds:
                    continue
            yield Move(other, is_progress)

    def _savings(self, current: Candidate) -> Iterator[tuple[str, dict[str, Any]]]:
        integers, is_timed = integers_among(current.recipe.calibrated), self.fitter.minimizes == "time"
        if integers is None and is_timed:
            yield "it with no repairs", {"repairs": False}
        # Grids of 8 bits fit their samples so closely that only other samples can vouch for them.
        if integers is None or not (integers.can_narrow_activations and self.testbed.cases.held_out):
            return
        if current.measured.next_error < _ROOM_FOR_8_BITS * self.goal.max_error:
            yield "8-bit activations", {"activation_bits": 8}
        if is_timed and current.recipe.choices.activation_bits is None:
            yield "8-bit factors", {"factor_bits": 8}


class WithoutQuickerForms(Moves):
    """Drops the quicker forms if the model does better without, as they were chosen by their time alone."""

    _is_tried = False

    def after(self, current: Candidate) -> Iterator[Move]:
        is_flawless = self.goal.is_met_by(current) and not current.footprint.on_cpu
        if is_flawless or current.picked or not current.recipe.choices.quicker or self._is_tried:
            return
        self._is_tried = True
        plain = self.fitter.rewritten(current.recipe.choosing(quicker=()))
        yield Move(
            self.fitter.converted(self.fitter.scaled(plain)),
            lambda other: other.error < current.error or not current.footprint.is_no_worse_than(other.footprint),
        )
