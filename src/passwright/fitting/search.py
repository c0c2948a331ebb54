"""The search for a recipe within the error budget: measure, find the nodes that err, change the worst, and repeat."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from passwright.backends import trials
from passwright.backends.piece import on_disk
from passwright.base.errors import Terminated
from passwright.base.progress import Deadline, OutOfTime, report_progress
from passwright.base.wording import listed
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Moves
from passwright.fitting.moves.bits import OtherBits
from passwright.fitting.moves.climb import Climb, WiderOnStandIn
from passwright.fitting.moves.forms import OtherForms
from passwright.fitting.moves.harm import WithoutHarm
from passwright.fitting.moves.widening import Wider, WithoutRepairs
from passwright.fitting.quantising.allocation import Allocation
from passwright.measuring.budget import Accuracy
from passwright.onnx.precision.choosing import integers_among
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.recipe import Recipe, Widths
from passwright.verification.diagnosis import Attempt, ErrorSource, LayerFormat

_RACE_SECONDS = 2


def plain_recipe(fitter: Fitter, *, approximate: bool) -> Recipe:
    """The one that every search starts from."""
    testbed = fitter.testbed
    is_placed = testbed.places_nodes and not testbed.devices[0].runtime.on_host
    quantised = integers_among(fitter.formats) is not None
    rounding = testbed.devices[0].rounds_to if is_placed else None
    return Recipe(
        fitter.formats,
        lowers=bool(fitter.target.backends) and (Recipe(fitter.formats).rounds or approximate or is_placed),
        approximate=approximate,
        is_placed_by_runtime=testbed.places_nodes,
        corrections=testbed.devices[0].runtime.corrections(quantised=quantised) if testbed.places_nodes else (),
        stored_in=rounding if rounding in fitter.formats and not quantised else None,
    )


def _at_8_bits(prepared: Candidate, integers: Integers) -> Candidate:
    """For when there is no time to measure the layers. With 4 bits throughout, few models meet any budget."""
    recipe = prepared.recipe
    wider = [each for each in integers.ladder() if each.weight_bits == 8]
    if not (integers.adapts and wider and recipe.calibration):
        return prepared
    layers = {name: wider[0] for name, layer in recipe.calibration.layers.items() if wider[0].fits(layer)}
    return dataclasses.replace(prepared, recipe=dataclasses.replace(recipe, widths=Widths(layers)))


class Search:
    """Climbs from the plain recipe. One candidate is measured whatever the time limit, and so is the model as given."""

    def __init__(self, fitter: Fitter, start: Recipe, seconds: float) -> None:
        self._fitter, self._testbed, self._start, self._deadline = fitter, fitter.testbed, start, Deadline(seconds)
        self._goal = Goal(
            self._testbed.budget.max_error, bool(fitter.target.backends), self._testbed.cases.independent_count
        )
        self._integers = integers_among(fitter.formats)
        self._allocation: Allocation | None = None
        self._bits: OtherBits | None = None
        self._causes: list[ErrorSource] = []
        self._obstacle: str | None = None
        self._cut_short: str | None = None
        self._notes: list[str] = []

    def best(self) -> Candidate:
        """The best candidate that was found in time, or until Ctrl-C. It may still be over the budget."""
        fitter, goal = self._fitter, self._goal
        first, harm = self.first(), WithoutHarm(fitter, goal)
        kinds: list[Moves] = [self._bits] if self._bits and self._testbed.is_emulated else []
        kinds += [WithoutRepairs(fitter, goal), OtherForms(fitter, goal), harm]
        climb = Climb(fitter, goal, [*kinds, WiderOnStandIn(fitter, goal), Wider(fitter, goal)], first)

        def chosen() -> Candidate:
            return harm.as_given if harm.as_given and harm.is_worse(climb.best) else climb.best

        with self._until_ctrl_c(lambda: goal.is_met_by(chosen())):
            if self._cut_short is None:
                with self._in_time():
                    climb.run()
            harm.consider_as_given(climb.best)
        self._causes, self._obstacle = climb.causes or self._causes, climb.obstacle
        return self._unless_slower(chosen())

    def following(self, lead: Candidate) -> Candidate:
        """What was chosen for another graph of the same model, if that does as well here. Else search on."""
        chosen, fitter = lead.recipe, self._fitter
        if not chosen.is_as_given:
            same = {name: getattr(chosen, name) for name in ("repairs", "left_out", "forms", "widths")}
            prepared = fitter.scaled(fitter.rewritten(dataclasses.replace(self._start, **same)))
            candidate = fitter.measured(fitter.converted(prepared, lead.asked_wide))
            if self._goal.is_met_by(candidate) and candidate.footprint[0] <= lead.footprint[0]:
                return candidate
        self._notes.append("the two graphs needed different recipes, so they share fewer weights")
        return self.best()

    def accepted(self, best: Candidate) -> Accuracy:
        """Its accuracy, if it is within the budget. Else raise an error with the causes, and what would help."""
        accuracy = self._testbed.accepted(best.measured, best.kept, self._causes, list(self._remedies()))
        if best.recipe.calibration is None:
            return accuracy
        scores = self._testbed.scores(best.result.model)
        return dataclasses.replace(accuracy, layers=self.layers_of(best), scores=scores, attempts=self.attempts)

    def layers_of(self, candidate: Candidate) -> list[LayerFormat]:
        """Empty unless the layers' errors were measured."""
        return [] if self._allocation is None else self._allocation.described(candidate.recipe.widths)

    @property
    def attempts(self) -> list[Attempt]:
        return [] if self._bits is None else self._bits.attempts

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
        yield from self._notes

    def first(self) -> Candidate:
        """Measured on the device. The bits of a quantised model are first sought on the quick stand-in."""
        fitter, goal = self._fitter, self._goal
        prepared = fitter.scaled(fitter.rewritten(self._start))
        if self._integers is None:
            return fitter.measured(fitter.converted(prepared))
        with self._in_time():
            self._allocation = Allocation(fitter, prepared, self._integers)
        if self._allocation is None:
            return fitter.measured(fitter.converted(_at_8_bits(prepared, self._integers)))
        quick = dataclasses.replace(fitter, testbed=self._testbed.quick)
        self._bits = OtherBits(quick, goal, self._allocation)
        climb = Climb(quick, goal, [self._bits], quick.measured(self._bits.start(prepared)))
        with self._until_ctrl_c(lambda: goal.is_met_by(climb.best)), self._in_time():
            climb.run()
        self._causes = climb.causes
        if not self._testbed.is_emulated:
            return climb.best
        self._bits = OtherBits(fitter, goal, self._allocation, stand_in=self._bits)
        return fitter.measured(climb.best)

    def _unless_slower(self, best: Candidate) -> Candidate:
        """Kernels that were chosen for their speed one by one must also be faster together."""
        is_timed = self._integers is not None and self._integers.adapts and self._integers.activation_bits is None
        if not (is_timed and self._goal.is_met_by(best)):
            return best
        report_progress("timing the result")
        runtime, feed = self._testbed.devices[0].runtime, self._testbed.cases[0].feed
        with on_disk(self._fitter.model, threads=1) as before, on_disk(best.result.model, threads=1) as after:
            ratio = runtime.call_in_child(trials.time_ratio, (before, after), feed, _RACE_SECONDS)
        if ratio < 1:
            self._notes.append(f"it runs {1 / ratio:.2f} times as fast as in floats, on one thread")
            return best
        self._notes.append(f"nothing was quantised, as no choice within the budget is faster on {runtime.name}")
        return self._fitter.measured(self._fitter.in_floats())

    def _remedies(self) -> Iterator[str]:
        if self._cut_short:
            yield f"the search ended {self._cut_short}; a larger --time-limit lets it go on"
        elif self._obstacle and not self._causes:
            yield f"no node can be blamed, as the model fails with its values shown ({self._obstacle})"
        if self._integers is not None and not self._integers.adapts:
            yield f"--precision int{min(self._integers.weight_bits, 8)} gives more bits to the layers that need them"
        if self._integers is not None and not self._testbed.cases.held_out:
            yield "with four samples or more, weights are rounded to suit them, which errs less"
        yield "a larger --max-error accepts the error, and --metric sets a budget on what you care about"

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            with self._deadline.enforced():
                yield
        except OutOfTime:
            self._cut_short = "at its time limit"

    @contextlib.contextmanager
    def _until_ctrl_c(self, has_result: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as interruption:
            if isinstance(interruption, Terminated) or not has_result():
                raise
            self._cut_short = "on Ctrl-C"
