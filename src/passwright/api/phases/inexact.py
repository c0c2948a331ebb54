"""The phases that change results within the budget. They follow verification, so their error stands alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from passwright.api.build import Build
from passwright.api.options import CompileOptions, DiagnoseOptions, OptimizeOptions, Options
from passwright.api.phases.editing import edited
from passwright.api.phases.exact import verifier_of
from passwright.backends.device import Device
from passwright.base.errors import InputError
from passwright.base.progress import in_phase
from passwright.measuring.budget import Budget
from passwright.measuring.inputs.cases import Cases, Sequences, cases_for, script_count
from passwright.measuring.metrics import Metric, metric_from
from passwright.passes.pipeline import parse_pipeline, passes_inside, with_passes
from passwright.verification.diagnosis import ErrorSource
from passwright.verification.inputs.samples import Samples
from passwright.verification.verifier import Verifier

if TYPE_CHECKING:
    from passwright.fitting.fitter import Fitter
    from passwright.measuring.testbed import Testbed
    from passwright.onnx.precision.formats import Format


def prepare_to_quantise(build: Build, options: Options) -> Build:
    """Refuse what can't be quantised, and raise the opset to one that has 16-bit integers and whole norms."""
    if not build.narrows:
        return build
    from passwright.fitting.quantising import preparing
    from passwright.onnx.editing.opset import UpgradeOpset
    from passwright.onnx.precision.choosing import integers_among

    devices, is_asked = build.target.backends, integers_among([build.everywhere]) is not None
    integers = integers_among([build.everywhere, *(each for device in devices for each in device.formats)])
    if integers is None:
        return build
    if is_asked and (node := preparing.quantised_node(build.model)) is not None:
        raise InputError(f"the model is quantised already, as '{node}' shows; give the one in floats, or no precision")
    is_native = isinstance(options, OptimizeOptions) and options.native_ops and len(devices) == 1
    if is_asked and is_native and integers.adapts and devices[0].has_runtime and devices[0].runtime.native_formats():
        build = dataclasses.replace(build, everywhere=dataclasses.replace(integers, activation_bits=None))
    if (opset := preparing.opset_for(build.model, options.opset)) is not None:
        build = edited(build, UpgradeOpset(opset), options)
    pipeline = with_passes(build.pipeline, build.pipeline.passes)
    for name in {each.name for each in passes_inside(pipeline)}.intersection(preparing.HIDING_FUSIONS):
        pipeline.remove(name)
    return dataclasses.replace(build, pipeline=pipeline)


@in_phase("fitting")
def fit(build: Build, options: OptimizeOptions) -> Build:
    """Search for a recipe that gives the devices the number formats that they need, within the budget."""
    if not (build.narrows or build.must_measure):
        return build
    from passwright.fitting.search import Search, plain_recipe

    formats = _formats(build)
    if not (formats or build.must_measure):
        return build
    build = dataclasses.replace(build, verifier=(verifier := verifier_of(build, options)))
    rounds = build.must_measure or options.approximate or not all(each.is_exact for each in formats)
    if not verifier.samples and not rounds:
        return build.noting(f"no dtype was narrowed, as the result can't be checked: {verifier.baseline.doubt}")
    testbed = _testbed(build, verifier, options, build.target.backends, rounds=rounds, formats=formats)
    start = plain_recipe(fitter := _fitter(build, testbed, formats), approximate=options.approximate)
    search = Search(fitter, start, options.time_limit)
    lead = build.prefill or build
    if lead.fitted is not None:
        best = search.following(lead.fitted)
    elif build.recipe is not None:
        best = fitter.measured(build.recipe.applied(fitter, start))
    else:
        best = search.best()
    accuracy = search.accepted(best)
    if lead.accuracy is not None and not accuracy.layers:
        accuracy = dataclasses.replace(accuracy, layers=lead.accuracy.layers, attempts=lead.accuracy.attempts)
    build = build.after(best.result, accuracy=accuracy, testbed=testbed, measured=best.measured, fitted=best)
    return build.noting(*search.notes_on(best))


@in_phase("fitting")
def approximate(build: Build, options: OptimizeOptions) -> Build:
    """Make the approximations, for either IR, if fitting has not. Their error is measured on the reference."""
    if not options.approximate or build.accuracy is not None:
        return build
    verifier = verifier_of(build, options)
    lowering = parse_pipeline("lower(approximate=True)", build.catalog)
    result = build.runner.run(lowering, build.frontend.clone(build.model), after=build.pipeline)
    if not result.changed:
        return build
    testbed = _testbed(build, verifier, options, [], rounds=True)
    measured = testbed.measure(result.model)
    made = [step for step in result.trace if step.node and getattr(step.owner, "is_lowering", False)]
    causes = [ErrorSource(step.name, (str(step.node),), math.nan) for step in made]
    accuracy = testbed.accepted(measured, causes=causes, remedies=["a larger --max-error accepts the error"])
    return build.after(result, accuracy=accuracy, testbed=testbed, measured=measured)


@in_phase("diagnosing")
def attribute_error(build: Build, options: DiagnoseOptions) -> Build:
    """Run the model in the formats that the devices need, with no repairs, and rank its nodes by their error."""
    from passwright.fitting.diagnosing import diagnosis, diagnosis_of_layers
    from passwright.measuring.emulation import testbed_for
    from passwright.onnx.precision.choosing import integers_among

    original, formats = (verifier := verifier_of(build, options)).harness, _formats(build)
    if quantises := integers_among(formats) is not None:
        cases = cases_for(original, _samples(verifier), {}, rounds=True, is_lenient=True, quantises=True)
    else:
        cases = Cases(original, _samples(verifier), {}, edge_slack=None)
    budget = Budget(Metric(options.max_error), cases, original.quantised_outputs(), is_fixed_point=quantises)
    fitter = _fitter(build, testbed_for(build.target.backends, original, cases, budget, fuses=False), formats)
    found = diagnosis_of_layers(fitter) if quantises else diagnosis(fitter, options.ranked)
    found = dataclasses.replace(found, nodes=found.nodes[: options.ranked], node_count=len(build.model.graph))
    return dataclasses.replace(build, ranking=found)


def _formats(build: Build) -> list[Format]:
    from passwright.fitting.fitter import formats_needed

    return formats_needed(build.model, build.target, build.everywhere) if build.narrows else []


def _samples(verifier: Verifier) -> Samples:
    if not verifier.samples:
        raise InputError(f"the error of inexact changes can't be measured: {verifier.baseline.doubt}")
    return verifier.samples


def _testbed(
    build: Build,
    verifier: Verifier,
    options: OptimizeOptions,
    devices: Sequence[Device],
    *,
    rounds: bool,
    formats: Sequence[Format] = (),
) -> Testbed:
    from passwright.fitting.quantising.preparing import check_samples
    from passwright.measuring.emulation import testbed_for
    from passwright.onnx.precision.choosing import integers_among

    original, samples = verifier.harness, _samples(verifier)
    if quantises := integers_among(formats) is not None:
        check_samples(samples, original.inputs)
    is_lenient = bool(devices) or quantises
    sequences = None
    if (state := original.state(options.state or {}, samples[0].feed)) is not None:
        is_demanded = bool(options.state or build.scripts)
        sequences = Sequences(state, build.scripts, script_count(quantises=quantises), is_demanded)
    cases = cases_for(
        original,
        samples,
        options.ranges or {},
        rounds=rounds,
        is_lenient=is_lenient,
        quantises=quantises,
        sequences=sequences,
    )
    has_grids = quantises or any("QuantizeLinear" in op or "QLinear" in op for op in build.frontend.count(build.model))
    metric = metric_from(options.metric, options.max_error)
    budget = Budget(metric, cases, original.quantised_outputs(), is_fixed_point=has_grids)
    fuses = isinstance(options, CompileOptions) and not options.precompiled
    return testbed_for(devices, original, cases, budget, fuses=fuses)


def _fitter(build: Build, testbed: Testbed, formats: list[Format]) -> Fitter:
    from passwright.fitting.fitter import Fitter

    wrong = frozenset(culprit.step for culprit in build.left_out)
    lead = build.prefill.fitted.recipe if build.prefill and build.prefill.fitted else None
    return Fitter(
        build.model, build.target, testbed, formats, build.runner, build.pipeline, build.everywhere, wrong, lead
    )
