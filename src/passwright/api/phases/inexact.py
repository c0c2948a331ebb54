"""The phases that change results within the budget. They follow verification, so their error stands alone."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from passwright.api.build import Build
from passwright.api.options import DiagnoseOptions, OptimizeOptions, Options
from passwright.api.phases.exact import verifier_of
from passwright.base.errors import InputError
from passwright.passes.pipeline import parse_pipeline
from passwright.verification.budget import Budget

if TYPE_CHECKING:
    from passwright.fitting.fitter import Fitter
    from passwright.onnx.precision.formats import Format


def fit(build: Build, options: OptimizeOptions) -> Build:
    """Search for a recipe that gives the devices the number formats that they need, within the budget."""
    if not (build.narrows or build.must_measure):
        return build
    from passwright.fitting.search import Search

    formats = _formats(build)
    if not (formats or build.must_measure):
        return build
    build = dataclasses.replace(build, verifier=(verifier := verifier_of(build, options)))
    if not verifier.samples and build.everywhere is None:
        return build.noting(f"no dtype was narrowed, as the error can't be measured: {verifier.baseline.doubt}")
    fitter = _fitter(build, options, formats, Budget.of(options.max_error))
    search = Search(fitter, approximate=options.approximate, seconds=options.time_limit)
    best = search.best()
    accuracy = fitter.testbed.accepted(best.measured, best.kept, search.causes)
    build = build.after(best.result, accuracy=accuracy, testbed=fitter.testbed, measured=best.measured)
    return build.noting(*search.notes_on(best))


def approximate(build: Build, options: OptimizeOptions) -> Build:
    """Make the approximations, for either IR, if fitting has not. Their error is measured on the reference."""
    if not options.approximate or build.accuracy is not None:
        return build
    from passwright.running.testbed import Testbed

    lowering = parse_pipeline("lower(approximate=True)", build.catalog)
    result = build.runner.run(lowering, build.model, after=build.pipeline)
    if not result.changed:
        return build
    if build.verifier is None or not build.verifier.samples:
        return build.after(result, verifier=None).noting("approximations were made, and their error was not measured")
    testbed = Testbed([], build.verifier, Budget.of(options.max_error))
    measured = testbed.measure(result.model)
    made = [step for step in result.trace if step.node and getattr(step.owner, "is_lowering", False)]
    accuracy = testbed.accepted(measured, causes=[f"'{step.node}' ({step.name})" for step in made])
    return build.after(result, accuracy=accuracy, testbed=testbed, measured=measured)


def attribute_error(build: Build, options: DiagnoseOptions) -> Build:
    """Run the model in the formats that the devices need, with no repairs, and rank its nodes by their error."""
    from passwright.fitting.diagnosing import diagnosis

    fitter = _fitter(build, options, _formats(build), Budget())
    return dataclasses.replace(build, diagnosis=diagnosis(fitter, options.ranked))


def _formats(build: Build) -> list[Format]:
    from passwright.fitting.fitter import formats_needed

    return formats_needed(build.model, build.target, build.everywhere) if build.narrows else []


def _fitter(build: Build, options: Options, formats: list[Format], budget: Budget) -> Fitter:
    from passwright.fitting.fitter import Fitter
    from passwright.running.testbed import Testbed

    if not (verifier := verifier_of(build, options)).samples:
        raise InputError(f"the error of narrower dtypes can't be measured: {verifier.baseline.doubt}")
    testbed = Testbed(build.target.backends, verifier, budget)
    return Fitter(build.model, build.target, testbed, formats, build.runner, build.pipeline, build.everywhere)
