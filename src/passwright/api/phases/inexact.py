"""The phases that change results within the budget. They follow verification, so their error stands alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from passwright.accuracy.budget import Budget
from passwright.accuracy.cases import Cases, cases_for
from passwright.api.build import Build
from passwright.api.options import CompileOptions, DiagnoseOptions, OptimizeOptions
from passwright.api.phases.exact import verifier_of
from passwright.backends.device import Device
from passwright.base.errors import InputError
from passwright.passes.pipeline import parse_pipeline
from passwright.verification.inputs.samples import Samples
from passwright.verification.verifier import Verifier

if TYPE_CHECKING:
    from passwright.fitting.fitter import Fitter
    from passwright.onnx.precision.formats import Format
    from passwright.running.testbed import Testbed


def fit(build: Build, options: OptimizeOptions) -> Build:
    """Search for a recipe that gives the devices the number formats that they need, within the budget."""
    if not (build.narrows or build.must_measure):
        return build
    from passwright.fitting.search import Search

    formats = _formats(build)
    if not (formats or build.must_measure):
        return build
    build = dataclasses.replace(build, verifier=(verifier := verifier_of(build, options)))
    rounds = build.must_measure or options.approximate or not all(each.is_exact for each in formats)
    if not verifier.samples and not rounds:
        return build.noting(f"no dtype was narrowed, as the result can't be checked: {verifier.baseline.doubt}")
    testbed = _testbed(build, verifier, options, build.target.backends, rounds=rounds)
    search = Search(_fitter(build, testbed, formats), approximate=options.approximate, seconds=options.time_limit)
    best = search.best()
    accuracy = testbed.accepted(best.measured, best.kept, search.causes)
    build = build.after(best.result, accuracy=accuracy, testbed=testbed, measured=best.measured)
    return build.noting(*search.notes_on(best))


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
    accuracy = testbed.accepted(measured, causes=[f"'{step.node}' ({step.name})" for step in made])
    return build.after(result, accuracy=accuracy, testbed=testbed, measured=measured)


def attribute_error(build: Build, options: DiagnoseOptions) -> Build:
    """Run the model in the formats that the devices need, with no repairs, and rank its nodes by their error."""
    from passwright.fitting.diagnosing import diagnosis
    from passwright.running.testbed import Testbed

    original = (verifier := verifier_of(build, options)).harness
    cases = Cases(original, _samples(verifier), {}, edge_slack=None)
    budget = Budget(None, cases, original.quantised_outputs(), is_fixed_point=False)
    fitter = _fitter(build, Testbed(build.target.backends, original, cases, budget), _formats(build))
    return dataclasses.replace(build, diagnosis=diagnosis(fitter, options.ranked))


def _formats(build: Build) -> list[Format]:
    from passwright.fitting.fitter import formats_needed

    return formats_needed(build.model, build.target, build.everywhere) if build.narrows else []


def _samples(verifier: Verifier) -> Samples:
    if not verifier.samples:
        raise InputError(f"the error of inexact changes can't be measured: {verifier.baseline.doubt}")
    return verifier.samples


def _testbed(
    build: Build, verifier: Verifier, options: OptimizeOptions, devices: Sequence[Device], *, rounds: bool
) -> Testbed:
    from passwright.running.testbed import Testbed

    original = verifier.harness
    cases = cases_for(original, _samples(verifier), options.ranges or {}, rounds=rounds, is_lenient=bool(devices))
    is_quantised = any("QuantizeLinear" in op or "QLinear" in op for op in build.frontend.count(build.model))
    budget = Budget(options.max_error, cases, original.quantised_outputs(), is_fixed_point=is_quantised)
    fuses = isinstance(options, CompileOptions) and not options.precompiled
    return Testbed(devices, original, cases, budget, fuses=fuses)


def _fitter(build: Build, testbed: Testbed, formats: list[Format]) -> Fitter:
    from passwright.fitting.fitter import Fitter

    wrong = frozenset(culprit.step for culprit in build.left_out)
    return Fitter(build.model, build.target, testbed, formats, build.runner, build.pipeline, build.everywhere, wrong)
