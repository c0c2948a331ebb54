"""Choosing among the routes to an accelerator: its floats, its integers, or the model as it was given.

Timing a model takes one compilation, and measuring its error takes many runs. So each route is first sketched and
timed, and its error is measured only if it might win.
"""

import contextlib
import dataclasses
import math
import time

from passwright.base.errors import InputError
from passwright.base.progress import Deadline, OutOfTime, report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.footprint import Footprint
from passwright.fitting.moves.savings import QUICKER_BELOW
from passwright.fitting.search import Search
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.lowering.quicker import FORMS
from passwright.onnx.precision.choices import Choices

_FOR_FORMS, _FOR_FLOATS, _FOR_INTEGERS = 0.2, 0.5, 0.75
"""The shares of the time left that a route's sketches may take, and each search while another may still follow."""


def as_given(fitter: Fitter) -> Candidate | None:
    """The user's own model with its cost, if the chip has floats and takes all of it."""
    if fitter.testbed.toolchain is None or not fitter.target.backends[0].chip.floats:
        return None
    candidate = fitter.timed(fitter.applied(Choices(start="as given")))
    return None if candidate.footprint.on_cpu or candidate.cost is None else candidate


def best_route(
    own: Fitter, integers: Fitter | None, given: Candidate | None, end: float, overtime: float, route: str
) -> tuple[Search, Candidate]:
    """Search the route that the device or the user settles, unless `integers` or the `given` model do better.

    `route` is the name that a recipe gets for it. The search stops at the `end`, by `time.monotonic`, or up to
    `overtime` seconds later if it has no result by then.
    """

    def left(share: float = 1) -> float:
        return max(end - time.monotonic(), 0) * share

    start, sketch = _quickest_forms(own, Choices(route=route), left(_FOR_FORMS))
    unavoidable = Footprint() if sketch is None else _unavoidable(own, sketch)

    def seconds_of(sketch: Candidate | None) -> float:
        """Estimates leave out the CPU, so one counts only if the model has no cut that another might lack."""
        is_whole = sketch is not None and sketch.footprint.further_partitions <= unavoidable.further_partitions
        return sketch.seconds if sketch is not None and is_whole else math.inf

    own_seconds = seconds_of(sketch)
    rival, given_seconds = None, given.seconds if given is not None and own.minimizes == "time" else math.inf
    if integers is not None:
        with contextlib.suppress(InputError):  # floats may hold what no grid does
            first, sketch = _quickest_forms(integers, Choices(route=_route_of(integers)), left(_FOR_FORMS))
            rival = Search(integers, left(_FOR_INTEGERS), first, unavoidable)
            bar = QUICKER_BELOW * min(own_seconds, given_seconds)
            may_win = own.minimizes == "size" or seconds_of(sketch) < bar
            if may_win and (found := rival.flawless_within(bar)) is not None:
                return rival, found
    search = Search(own, left(), start, unavoidable)
    if rival is not None and not search.is_flawless(search.allow(left(_FOR_FLOATS)).best_on_device()):
        with contextlib.suppress(InputError):  # the CPU is the last resort
            if (found := rival.allow(left(_FOR_INTEGERS)).flawless_within(math.inf)) is not None:
                return rival, found
    best = search.allow(left()).best(overtime)
    # What a correction mends, such as the order of equal scores, may not show on the cases.
    needs_corrections = any(step.changed for step in best.prepared.trace if step.name == "correct")
    if given is not None and given_seconds < best.seconds and not needs_corrections:
        report_progress("trying the model as it was given")
        if search.is_flawless(given := own.measured(given)):
            return search, given
    return search, best


def _unavoidable(fitter: Fitter, sketch: Candidate) -> Footprint:
    """The sketch's footprint, if each of its nodes on the CPU is refused by itself, so that no lowering helped."""
    view = OnnxView(sketch.prepared.model)
    device = fitter.target.backends[0].for_model(view)
    refused = {op.name for op in view.ops if op.name in sketch.footprint.on_cpu and not device.check(op)}
    return sketch.footprint if refused == sketch.footprint.on_cpu else Footprint()


def _route_of(fitter: Fitter) -> str:
    return next(each.name for each in fitter.formats if each.is_fixed_point)


def _quickest_forms(fitter: Fitter, start: Choices, seconds: float) -> tuple[Choices, Candidate | None]:
    """Keep each form that makes a sketch of the model quicker. Also gives that sketch, if it was timed."""
    if fitter.minimizes != "time":
        return start, None
    sketcher = dataclasses.replace(fitter, is_sketch=True, runner=fitter.runner.for_trials())
    scaled = sketcher.rescaled(sketcher.rewritten(sketcher.recipe(start)))

    def calibrated(forms: tuple[str, ...]) -> Candidate:
        return sketcher.calibrated(dataclasses.replace(scaled, recipe=scaled.recipe.choosing(quicker=forms)))

    def changes(candidate: Candidate) -> int:
        return sum(step.changed for step in candidate.prepared.trace if step.name == "quicker_form")

    best = sketcher.timed(sketcher.converted(calibrated(())))
    if best.cost is None:
        return start, None
    with contextlib.suppress(OutOfTime), Deadline(seconds).enforced():
        for form in FORMS:
            report_progress(f"timing the form '{form}'")
            if changes(other := calibrated((*best.recipe.choices.quicker, form))) == changes(best):
                continue
            other = sketcher.timed(sketcher.converted(other))
            if other.seconds < QUICKER_BELOW * best.seconds and other.footprint.is_no_worse_than(best.footprint):
                best = other
    return start.but(quicker=best.recipe.choices.quicker), best
