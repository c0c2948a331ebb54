"""More or fewer bits for the layers of a quantised model."""

import dataclasses
from collections.abc import Iterator

from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.fitting.quantising.allocation import Allocation
from passwright.verification.diagnosis import Attempt, ErrorSource

_MOST_TRIES = 6
_CLOSE_ENOUGH = 0.015
"""A saving below this share of the cost is not worth another try."""
_AIM_BELOW = 0.97
_UNEXPLAINED = 3
"""A device that errs this many times more than its stand-in has another fault than too few bits."""
_NAMED = 8


class OtherBits(Moves):
    """Finds how far along the allocation's path the error meets the aim, by interpolating between measurements."""

    def __init__(self, fitter: Fitter, goal: Goal, allocation: Allocation, stand_in: "OtherBits | None" = None) -> None:
        """If a `stand_in` has searched already, this only adds bits, as far as the device errs more."""
        super().__init__(fitter, goal)
        self._allocation, self._stand_in = allocation, stand_in
        self.errors: dict[int, float] = {}
        """For each step that was measured."""
        self.attempts: list[Attempt] = [] if stand_in is None else stand_in.attempts
        self._tries_left, self._tried_8_bits = _MOST_TRIES, stand_in is not None

    def start(self, prepared: Candidate) -> Candidate:
        """The first candidate, by the layers' own errors alone."""
        squares, wanted = self._allocation.squares, (0.8 * self.goal.aim) ** 2
        return self._at(next((step for step, each in enumerate(squares) if each <= wanted), len(squares) - 1), prepared)

    def after(self, current: Candidate) -> Iterator[Move]:
        widths = current.recipe.widths
        if current.picked or current.measured.failure is not None or current.recipe.calibration is None:
            return
        layers = self._allocation.described(widths)
        self.attempts.append(Attempt(sum(each.bytes for each in layers), current.error))
        worst = sorted(layers, key=lambda each: -each.error)[:_NAMED]
        self.causes = [ErrorSource(e.op, (e.node,), e.error) for e in worst if e.error > current.error / 10]
        if widths.activation_bits is not None:
            if self._stand_in is not None and current.error > self.goal.aim:
                yield Move(self._at(widths.step, current), lambda _: True)
            return
        if self._stand_in and current.error > _UNEXPLAINED * max(
            self._stand_in.errors.get(widths.step, 0), self.goal.aim
        ):
            return
        self.errors[widths.step] = current.error
        if self._tries_left and (step := self._next_step()) is not None:
            self._tries_left -= 1
            yield Move(self._at(step, current), lambda _: True)
        general = self._allocation.general
        # Grids of 8 bits fit their samples so closely that only other samples can vouch for them.
        can_narrow = general.adapts and general.activation_bits == 16 and bool(self.testbed.cases.held_out)
        if can_narrow and not self._tried_8_bits:
            self._tried_8_bits = True
            if self.errors.get(0, self.goal.aim) < self.goal.aim:
                report_progress("trying 8-bit activations")
                yield Move(self._at(0, current, activation_bits=8), lambda other: other.error <= self.goal.aim)

    def _at(self, step: int, like: Candidate, activation_bits: int | None = None) -> Candidate:
        widths = self._allocation.widths(step)._replace(activation_bits=activation_bits)
        return self.fitter.converted(dataclasses.replace(like, recipe=dataclasses.replace(like.recipe, widths=widths)))

    def _next_step(self) -> int | None:
        """One between the last that errs too much and the first after it that does not."""
        squares = self._allocation.squares
        good = min((step for step, error in self.errors.items() if error <= self.goal.aim), default=len(squares))
        bad = max((step for step in self.errors if step < good), default=-1)
        if good < len(squares):
            least, cost = (self._allocation.widths(step).cost for step in (bad + 1, good))
            if self._stand_in is not None or cost - least <= _CLOSE_ENOUGH * cost:
                return None
        known = [step for step in (bad, good) if step in self.errors]
        known = known if len(known) == 2 else sorted(self.errors, key=lambda step: abs(step - known[0]))[:2]
        (x, y), *other = ((squares[step], min(self.errors[step], 1e3) ** 2) for step in known)
        slope = (y - other[0][1]) / (x - other[0][0]) if other and other[0][0] != x else 0
        slope = slope if slope > 0 else y / (x or 1)
        between = range(bad + 1, good)
        enough = [step for step in between if y + slope * (squares[step] - x) <= (_AIM_BELOW * self.goal.aim) ** 2]
        if enough:
            return enough[0]
        return between[-1] if between and good == len(squares) else None
