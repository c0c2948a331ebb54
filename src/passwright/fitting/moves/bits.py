"""More or fewer bits for the layers of a quantised model."""

import dataclasses
import math
from collections.abc import Iterator

from passwright.backends import trials
from passwright.backends.piece import on_disk
from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import UNEXPLAINED, Goal, Move, Moves
from passwright.fitting.moves.climb import Climb
from passwright.fitting.moves.savings import Savings
from passwright.fitting.quantising.allocation import WORST_ERROR, Allocation
from passwright.onnx.precision.choices import Choices
from passwright.onnx.precision.integers.formats import Integers, integers_among
from passwright.verification.diagnosis import Attempt, ErrorSource, LayerFormat

_MOST_TRIES = 6
"""Interpolation seldom needs more, and each is a conversion and a run of all cases."""
_CLOSE_ENOUGH = 0.015
"""A saving below this share of the cost is not worth another try."""
_LAYERS_SHARE, _AIM_BELOW = 0.5, 0.97
"""The shares of the budget that the first guess and each later one are for. The first knows only the layers' errors."""
_NAMED = 8
"""As many causes as a message shows."""
_ESTIMATED = 8
"""Enough steps of a path for a plot to show its shape."""
_RACE_SECONDS = 2
"""Enough for a steady ratio of two models' times."""


class OtherBits(Moves):
    """Gives the layers their formats: on the quick stand-in first, and then with more bits if an emulator errs more."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self._allocation: Allocation | None = None
        self._on_device: _AlongPath | None = None

    def openings(self, prepared: Candidate) -> Iterator[Candidate]:
        if (integers := integers_among(prepared.recipe.calibrated)) is None:
            return
        yield _at_8_bits(prepared, integers)
        self._allocation = Allocation(self.fitter, prepared, integers)
        quick = dataclasses.replace(self.fitter, testbed=self.testbed.quick)
        path = _AlongPath(quick, self.goal, self._allocation)
        climb = Climb(quick, self.goal, [path], quick.measured(path.first_guess(prepared)))
        yield climb.best
        yield from climb.steps()
        self.causes = path.causes
        yield from Climb(quick, self.goal, [Savings(quick, self.goal)], climb.best).steps()
        if self.testbed.source == "emulator":
            self._on_device = _AlongPath(self.fitter, self.goal, self._allocation, stand_in=path)

    def after(self, current: Candidate) -> Iterator[Move]:
        return iter(()) if self._on_device is None else self._on_device.after(current)

    def closing(self, best: Candidate) -> Candidate:
        """Kernels that were chosen for their speed one by one must also be faster together than floats."""
        integers = integers_among(best.recipe.calibrated)
        if not (integers and integers.kernels and self.goal.is_met_by(best)):
            return best
        report_progress("timing the result")
        runtime, feed = self.testbed.devices[0].runtime, self.testbed.cases[0].feed
        with on_disk(self.fitter.model, threads=1) as before, on_disk(best.result.model, threads=1) as after:
            ratio = runtime.call_in_child(trials.time_ratio, (before, after), feed, _RACE_SECONDS)
        if ratio < 1:
            self.notes.append(f"it runs {1 / ratio:.2f} times as fast as in floats, on one thread")
            return best
        self.notes.append(f"nothing was quantised, as no choice within the budget is faster on {runtime.name}")
        return self.fitter.measured(self.fitter.applied(Choices(start="floats")))

    def layers_of(self, candidate: Candidate) -> list[LayerFormat]:
        """Describe each layer. That needs their errors, so it is empty if there was no time to measure those."""
        return [] if self._allocation is None else self._allocation.described(candidate.recipe.choices)

    def attempts(self, best: Candidate) -> list[Attempt]:
        """All that was measured, and estimates for some steps of the allocation's path that were not."""
        if (allocation := self._allocation) is None or not best.recipe.choices.layers:
            return []

        def size_of(choices: Choices) -> int:
            return sum(each.bytes for each in allocation.described(choices))

        latest = {repr(each[0]): each for each in self.fitter.history if each[0].layers}
        found = [Attempt(size_of(choices), error, seconds) for choices, error, seconds in latest.values()]
        if self.testbed.budget.function is not None or not math.isfinite(best.error):
            return found
        own, last = (
            min(allocation.step_at(best.recipe.layer_cost), len(allocation.costs) - 1),
            len(allocation.costs) - 1,
        )
        rest, is_timed = max(best.error**2 - allocation.squares[own], 0), self.fitter.minimizes == "time"
        for step in sorted({round(last * at / _ESTIMATED) for at in range(_ESTIMATED + 1)} - {own}):
            time = best.seconds + allocation.costs[step] - allocation.costs[own] if is_timed else math.inf
            size = size_of(best.recipe.choices.but(layers=allocation.layers_at(step)))
            error = math.sqrt(rest + allocation.squares[step])
            found.append(Attempt(size, error, time if 0 < time < math.inf else None, is_measured=False))
        return found


def _at_8_bits(prepared: Candidate, integers: Integers) -> Candidate:
    """The choice for when there is no time to measure the layers. With 4 bits throughout, few models meet a budget."""
    wider = [each for each in integers.ladder() if each.weight_bits == 8]
    if not (integers.adapts and wider):
        return prepared
    layers = {name: wider[0].name for name, layer in integers.layers.items() if wider[0].fits(layer)}
    return dataclasses.replace(prepared, recipe=prepared.recipe.choosing(layers=layers))


class _AlongPath(Moves):
    """Finds the first step of the allocation's path that proves the budget, by interpolating between measurements."""

    def __init__(
        self,
        fitter: Fitter,
        goal: Goal,
        allocation: Allocation,
        stand_in: "_AlongPath | None" = None,
    ) -> None:
        """If a `stand_in` has searched already, it only adds bits."""
        super().__init__(fitter, goal)
        self._allocation, self._stand_in = allocation, stand_in
        self.errors: dict[int, float] = {}
        """For each step that was measured."""
        self._tries_left = _MOST_TRIES

    def first_guess(self, prepared: Candidate) -> Candidate:
        squares, wanted = self._allocation.squares, (_LAYERS_SHARE * self.testbed.budget.l2_limit) ** 2
        return self._at(next((step for step, each in enumerate(squares) if each <= wanted), len(squares) - 1), prepared)

    def after(self, current: Candidate) -> Iterator[Move]:
        choices, error, aim = current.recipe.choices, current.measured.next_error, self.goal.max_error
        if current.picked or current.measured.failure is not None:
            return
        step, layers = self._allocation.step_at(current.recipe.layer_cost), self._allocation.described(choices)
        worst = sorted(layers, key=lambda each: -each.error)[:_NAMED]
        self.causes = [ErrorSource(e.op, (e.node,), e.error) for e in worst if e.error > current.error / 10]
        if choices.activation_bits or choices.factor_bits:
            if self._stand_in is not None and error > aim:
                yield Move(self._at(step, current), lambda _: True)
            return
        if self._stand_in and error > UNEXPLAINED * max(self._stand_in.errors.get(step, 0), aim):
            return
        self.errors[step] = error
        if self._tries_left and (following := self._next_step()) is not None:
            self._tries_left -= 1
            yield Move(self._at(following, current), lambda _: True)

    def _at(self, step: int, like: Candidate) -> Candidate:
        like = dataclasses.replace(
            like, recipe=dataclasses.replace(like.recipe, layer_cost=self._allocation.costs[step])
        )
        return self.fitter.converted(
            like, layers=self._allocation.layers_at(step), activation_bits=None, factor_bits=None
        )

    def _next_step(self) -> int | None:
        """Choose a step between the last that errs too much and the first after it that does not."""
        squares, costs = self._allocation.squares, self._allocation.costs
        good = min((step for step, error in self.errors.items() if error <= self.goal.max_error), default=len(squares))
        bad = max((step for step in self.errors if step < good), default=-1)
        if good < len(squares) and (self._stand_in or costs[good] - costs[bad + 1] <= _CLOSE_ENOUGH * costs[good]):
            return None
        if self.testbed.budget.is_pooled:  # a share moves in jumps
            return (bad + good) // 2 if good - bad > 1 else None
        # The squared error is about linear in the layers' own, so two measured steps give a line.
        known = [step for step in (bad, good) if step in self.errors]
        known = known if len(known) == 2 else sorted(self.errors, key=lambda step: abs(step - known[0]))[:2]
        (x, y), *other = ((squares[step], min(self.errors[step], WORST_ERROR) ** 2) for step in known)
        slope = (y - other[0][1]) / (x - other[0][0]) if other and other[0][0] != x else 0
        slope = slope if slope > 0 else y / (x or 1)
        between = range(bad + 1, good)
        enough = [
            step for step in between if y + slope * (squares[step] - x) <= (_AIM_BELOW * self.goal.max_error) ** 2
        ]
        if enough:
            return enough[0]
        return between[-1] if between and good == len(squares) else None
