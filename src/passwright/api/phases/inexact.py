"""The phases that change results within the budget. They follow verification, so their error stands alone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from passwright.api.build import Build, Fit
from passwright.api.options import CompileOptions, DiagnoseOptions, OptimizeOptions, Options
from passwright.api.phases.exact import verifier_of
from passwright.base.errors import InputError
from passwright.base.progress import in_phase
from passwright.measuring.accuracy import Accuracy
from passwright.measuring.inputs.cases import Sequences, script_count
from passwright.measuring.inputs.settling import cases_for
from passwright.measuring.judge import Judge
from passwright.passes.pipeline import parse_pipeline, passes_inside, with_passes
from passwright.planning.assign import Target
from passwright.verification.diagnosis import ErrorRanking, ErrorSource
from passwright.verification.inputs.stated_ranges import InputRanges
from passwright.verification.verdict import Shortfall

if TYPE_CHECKING:
    from passwright.fitting.fitter import Candidate, Fitter
    from passwright.fitting.search import Search
    from passwright.measuring.testbed import Testbed
    from passwright.onnx.precision.formats import Format

_AFTER_SEARCH = 0.2
"""This share of the time left is kept for measuring, placing and writing what a search has found."""
_OVERTIME = 600
"""Without a limit of the user's, so many seconds more are better than a FAIL for lack of time."""
_RESTART_SECONDS = 10
"""Ending a call that is under way kills the runtime's process, which then has to start again, on any model."""


class _Found(NamedTuple):
    search: Search
    best: Candidate
    known: dict[str, Any]
    """Fields of its accuracy that were found elsewhere, for where the search itself has none."""


def choose_aim(build: Build, options: CompileOptions) -> Build:
    """Aim at time on an accelerator, unless the user wants size. A chip's integers then compete with its floats.

    If the user asks for floats, the model is still prepared as for both: its opset then lets norms and Gelu be one op.
    """
    devices = build.target.backends
    if build.frontend.name != "onnx" or len(devices) != 1 or devices[0].toolchain is None or not devices[0].chip.name:
        return build
    from passwright.onnx.precision.choosing import format_from

    chip, is_for_size = devices[0].chip, options.minimize == "size"
    build = dataclasses.replace(build, minimizes="size" if is_for_size else "time")
    stored = build.precedent and build.precedent.choices
    is_to_be_quantised = build.everywhere is not None and build.everywhere.is_fixed_point
    has_choice = build.narrows and not is_to_be_quantised and chip.integers is not None
    if not has_choice or (stored is not None and not stored.route) or not (chip.floats or is_for_size):
        return build
    name = "int4" if (stored.route == "int4" if stored else is_for_size) else "int8"
    integers = format_from(name).for_chip(chip)
    return dataclasses.replace(build, alternative=integers) if integers.suits(build.model) else build


def make_way_for_formats(build: Build, options: Options) -> Build:
    """Refuse a model that can't have the format which the user wants, and leave out the passes that hinder one."""
    if build.everywhere is not None and (obstacle := build.everywhere.obstacle(build.model)) is not None:
        raise InputError(obstacle)
    hindering = {name for each in build.formats_offered for name in each.hidden_by}
    pipeline = with_passes(build.pipeline, build.pipeline.passes)
    for name in hindering.intersection(each.name for each in passes_inside(pipeline)):
        pipeline.remove(name)
    return dataclasses.replace(build, pipeline=pipeline)


def offer_kernels(build: Build, options: OptimizeOptions) -> Build:
    """With native ops, let the format that the user wants choose among the runtime's own kernels."""
    devices = build.target.backends
    if build.everywhere is None or not (options.native_ops and len(devices) == 1 and devices[0].has_runtime):
        return build
    return dataclasses.replace(build, everywhere=build.everywhere.with_kernels(devices[0].runtime.native_formats()))


@in_phase("fitting")
def prepare_for_formats(build: Build, options: Options) -> Build:
    """Run the passes that let the formats reach the model's nodes. What they change counts toward the budget."""
    passes = dict.fromkeys(each for offered in build.formats_offered for each in offered.preparations(build.model))
    if not passes:
        return build
    build = dataclasses.replace(build, verifier=verifier_of(build, options), must_measure=True)
    return build.after(build.runner.run(list(passes), build.frontend.clone(build.model), after=build.pipeline))


@in_phase("fitting")
def fit(build: Build, options: OptimizeOptions) -> Build:
    """Search for a recipe that gives the devices the number formats that they need, within the budget."""
    if not ((formats := _formats(build)) or build.must_measure):
        return build
    build = dataclasses.replace(build, verifier=(verifier := verifier_of(build, options)))
    rounds = build.must_measure or options.approximate or not all(each.is_exact for each in formats)
    if not verifier.samples and not rounds:
        return build.noting(f"no dtype was narrowed, as the result can't be checked: {verifier.baseline.doubt}")

    def fitter_for(route: str) -> Fitter:
        chosen = formats
        if build.alternative is not None and route == build.alternative.name:
            chosen = [*(each for each in formats if each.is_exact), build.alternative]
        grids = any(each.is_fixed_point for each in chosen)
        testbed = testbed_of(build, options, gets_grids=grids, rounds=rounds, needs_ranges=rounds)
        return dataclasses.replace(_fitter(build, testbed, chosen), approximate=options.approximate)

    overtime = _OVERTIME if options.time_limit is None else 0
    search, best, known = (_as_settled if build.precedent else _searched)(build, fitter_for, overtime)
    accuracy, miss = search.judged(best)
    accuracy = dataclasses.replace(accuracy, **{key: each for key, each in known.items() if not getattr(accuracy, key)})
    if miss is not None:
        miss.accuracy = accuracy
    fitted = Fit(accuracy, search.testbed, best.measured, best, miss, rounds)
    return build.after(best.result, fit=fitted, shortfall=search.testbed.cases.shortfall).noting(*search.notes_on(best))


def hold_to_budget(build: Build, options: OptimizeOptions) -> Build:
    """End the job if the best model that the search found is over the budget."""
    if build.fit is None or (miss := build.fit.miss) is None:
        return build
    accuracy = miss.accuracy
    if options.save_recipe is not None and math.isfinite(error := max(accuracy.error, accuracy.next_error)):
        budget = f"--max-error {error * 1.05:.2g}" if accuracy.metric == "l2" else "a looser --metric"
        miss.remedies = [*miss.remedies, f"--recipe {options.save_recipe} with {budget} builds it with no new search"]
    raise miss


def confirm_quantised(build: Build, options: OptimizeOptions) -> Build:
    """Warn if the user asked for integers, and the weights are still floats, or have not shrunk even half the way."""
    if build.everywhere is None or not build.everywhere.is_fixed_point:
        return build
    from passwright.onnx.graph.quantisation import bits_of_weights, is_mostly_in_floats
    from passwright.onnx.precision.integers.formats import integers_among

    asked, bits = integers_among([build.everywhere]), bits_of_weights(build.model)
    before = bits_of_weights(build.verifier.harness.model) if build.verifier else math.nan
    # For a backend, integers may be quicker, or all that it has, whatever their size.
    is_to_shrink = asked is not None and not build.target.backends and asked.weight_bits < before
    if is_mostly_in_floats(build.model):
        state = "are still floats"
    elif asked is not None and is_to_shrink and bits >= (before + asked.weight_bits) / 2:
        state = f"still have {bits:.0f} of their {before:.0f} bits, on average"
    else:
        return build
    text = f"{build.everywhere.name} was asked for, and the weights {state}"
    next_step = "ship the model in floats, or give it a larger --max-error or more samples"
    return dataclasses.replace(build, shortfall=Shortfall("not_quantised", text, next_step))


def _end_of_search(build: Build) -> float:
    """When the search must stop, by `time.monotonic`, for its result to be delivered within the time limit."""
    left = build.ends_by - time.monotonic()
    for_restart = min(_RESTART_SECONDS, left / 2)
    return build.ends_by - max(_AFTER_SEARCH * left, for_restart)


def _searched(build: Build, fitter_for: Callable[[str], Fitter], overtime: float) -> _Found:
    from passwright.fitting.routes import as_given, best_route

    own, rival = fitter_for(route := "auto" if build.alternative else ""), None
    # Grids suit the samples that they were made on, so only others can vouch for them.
    can_vouch = own.testbed.cases.held_out and build.feeds.origin == "given"
    if build.alternative is not None and build.everywhere is None and can_vouch:
        with contextlib.suppress(InputError):  # floats may hold what no grid does
            rival = fitter_for(build.alternative.name)
    given, end = as_given(own), _end_of_search(build)
    search, best = best_route(own, rival, given if build.everywhere is None else None, end, overtime, route)
    return _Found(search, best, {"cost_as_given": given.cost if given else None})


def _as_settled(build: Build, fitter_for: Callable[[str], Fitter], overtime: float) -> _Found:
    """Take the choices of a stored recipe, or follow those of the job's first graph."""
    from passwright.fitting.recipe_files import rebuilt
    from passwright.fitting.search import Search
    from passwright.onnx.precision.choices import Choices

    assert build.precedent is not None
    if (stored := build.precedent.choices) is not None:
        search = Search(fitter := fitter_for(stored.route), 0)
        return _Found(search, fitter.measured(rebuilt(stored, fitter)), {})
    if (lead := build.precedent.fit) is None or lead.candidate is None:
        return _searched(build, fitter_for, overtime)
    recipe = lead.candidate.recipe
    fitter = dataclasses.replace(fitter_for(recipe.choices.route), lead=recipe)
    search = Search(fitter, _end_of_search(build) - time.monotonic(), Choices(route=recipe.choices.route))
    known = {"layers": lead.accuracy.layers, "attempts": lead.accuracy.attempts}
    return _Found(search, search.following(lead.candidate), known)


@in_phase("fitting")
def approximate(build: Build, options: OptimizeOptions) -> Build:
    """Make the approximations, for either IR, if fitting has not. Their error is measured on the reference."""
    if not options.approximate or build.fit is not None:
        return build
    lowering = parse_pipeline("lower(approximate=True)", build.catalog)
    result = build.runner.run(lowering, build.frontend.clone(build.model), after=build.pipeline)
    if not result.changed:
        return build
    testbed = testbed_of(dataclasses.replace(build, target=Target([])), options, gets_grids=False, needs_ranges=True)
    measured = testbed.measure(result.model)
    made = [step for step in result.trace if step.node and getattr(step.owner, "is_lowering", False)]
    causes = [ErrorSource(step.name, (str(step.node),), math.nan) for step in made]
    accuracy = testbed.accepted(measured, causes=causes, remedies=["a larger --max-error accepts the error"])
    return build.after(result, fit=Fit(accuracy, testbed, measured))


@in_phase("diagnosing")
def diagnosis_of(build: Build, options: DiagnoseOptions) -> tuple[ErrorRanking, Accuracy]:
    """Run the model in the formats that the devices need, on the cases of `fit`, and rank its nodes by their error."""
    from passwright.fitting.diagnosing import diagnosis, diagnosis_of_layers

    formats = _formats(build)
    has_grids = any(each.is_fixed_point for each in formats)
    testbed = testbed_of(build, options, gets_grids=has_grids, needs_ranges=has_grids)
    found, accuracy = (diagnosis_of_layers if has_grids else diagnosis)(
        _fitter(build, testbed, formats), options.ranked
    )
    all_nodes = [(op.name, op.type, op.source or "") for op in build.frontend.view(build.model).ops]
    return dataclasses.replace(found, all_nodes=all_nodes), accuracy


def _formats(build: Build) -> list[Format]:
    if not build.narrows:
        return []
    from passwright.fitting.fitter import formats_needed

    return formats_needed(build.model, build.target, build.everywhere)


def testbed_of(
    build: Build,
    options: Options,
    *,
    gets_grids: bool,
    needs_ranges: bool,
    rounds: bool = True,
    made_for: InputRanges | None = None,
) -> Testbed:
    """Make the cases and the judge for inexact forms of the build's model. The keywords are those of `cases_for`."""
    from passwright.measuring.emulation import testbed_for
    from passwright.onnx.graph.quantisation import has_grids

    verifier, devices = verifier_of(build, options), build.target.backends
    original, samples, sequences = verifier.harness, verifier.samples, None
    if not samples:
        raise InputError(f"the error of inexact changes can't be measured: {verifier.baseline.doubt}")
    if (state := original.state(options.state or {}, samples[0].feed)) is not None:
        is_demanded = bool(options.state or build.scripts)
        sequences = Sequences(
            state, build.scripts, script_count(is_fixed_point=gets_grids), is_demanded, options.budget.l2_limit
        )
    cases = cases_for(
        original,
        samples,
        options.ranges or {},
        rounds=rounds,
        is_lenient=bool(devices) or gets_grids,
        is_fixed_point=gets_grids,
        needs_ranges=needs_ranges,
        sequences=sequences,
        made_for=made_for,
    )
    is_quantised = build.frontend.name == "onnx" and has_grids(build.model)
    judge = Judge(options.budget, cases, original.quantised_outputs(), has_grids=is_quantised, gets_grids=gets_grids)
    return testbed_for(devices, original, cases, judge)


def _fitter(build: Build, testbed: Testbed, formats: list[Format]) -> Fitter:
    from passwright.fitting.fitter import Fitter

    wrong = frozenset(culprit.step for culprit in build.left_out)
    settings = build.runner, build.pipeline, build.everywhere, wrong
    return Fitter(build.model, build.target, testbed, formats, *settings, minimizes=build.minimizes)
