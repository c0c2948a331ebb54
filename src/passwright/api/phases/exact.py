"""The phases that change a model without changing its results, and that verify this."""

import dataclasses
import math

from passwright.api.build import Build
from passwright.api.options import OptimizeOptions, Options
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.progress import in_phase
from passwright.base.wording import counted
from passwright.passes.pipeline import Pipeline, with_passes
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.verification.rewrite_checks import RewriteChecks
from passwright.verification.verified_run import VerifiedRun
from passwright.verification.verifier import Verifier

_QUICK_TO_COUNT, _CLEARLY_FEWER = 300, 2
"""Counting takes a whole lowering. A larger original is spared that if its plan has twice the result's partitions."""


@in_phase("verifying")
def run_original(build: Build, options: Options) -> Build:
    """Record what the result is compared with: the edited model's outputs."""
    if not options.verify:
        return build
    verifier = verifier_of(build, options)
    verifier.baseline.doubt = verifier.baseline.doubt or build.doubt
    return dataclasses.replace(build, verifier=verifier)


def verifier_of(build: Build, options: Options) -> Verifier:
    """The build's verifier. With verification off, timing and fitting still need samples, so one is made for them."""
    if build.verifier is not None:
        return build.verifier
    harness = build.frontend.harness(build.model, build.file)
    return Verifier(harness, build.feeds, options.shapes, options.tolerance, options.timeout)


@in_phase("optimising")
def run_passes(build: Build, options: Options) -> Build:
    """Run the pipeline. With verification on, each rewrite is also cut out, to be checked by itself."""
    if build.verifier is None:
        may_run_again = _lowers_for_one_device(build)
        model = build.model if build.owns_model and not may_run_again else build.frontend.clone(build.model)
        return dataclasses.replace(build, unverified=build.runner.run(build.pipeline, model))

    checks = RewriteChecks(build.frontend, build.verifier)
    runner = dataclasses.replace(build.runner, site_check=checks.allows)
    result = runner.run(build.pipeline, build.verifier.copy_of_original(build.frontend))
    return dataclasses.replace(build, runner=runner, checks=checks, unverified=result)


@in_phase("optimising")
def never_cut_more(build: Build, options: Options) -> Build:
    """If the device has a partitioner of its own, and that cuts the result more than the original, run fewer passes."""
    assert build.unverified is not None
    if not _lowers_for_one_device(build):
        return build
    device, name = build.target.backends[0], build.target.backends[0].name
    if (after := device.count_partitions(build.unverified.model)) is None:
        return build
    if len((view := build.frontend.view(build.model)).ops) > _QUICK_TO_COUNT:
        planned = len(make_plan(view, Target([device])).partitions)
        if _CLEARLY_FEWER * after <= planned:
            return build.noting(f"{name} makes {counted(int(after), 'partition')}, where it made about {planned}")
    before = device.count_partitions(build.model)
    assert before is not None
    if math.isinf(before) and math.isinf(after):
        return build.noting(f"{name} fails on the original, so its partitions were not counted")
    if math.isinf(before):
        return build.noting(f"{name} fails on the original, and now makes {counted(int(after), 'partition')}")
    if after <= before:
        return build.noting(f"{name} makes {counted(int(after), 'partition')}, where it made {before}")
    return _without_lowerings(build, options, before)


def _without_lowerings(build: Build, options: Options, before: float) -> Build:
    """If the device still makes more partitions than `before`, run no pass at all."""
    device, kept = build.target.backends[0], [each for each in build.pipeline.passes if each.name != "lower"]
    build = run_passes(dataclasses.replace(build, pipeline=with_passes(build.pipeline, kept)), options)
    assert build.unverified is not None
    if (after := device.count_partitions(build.unverified.model)) is not None and after <= before:
        counts = f"{counted(int(after), 'partition')}, where it made {before}"
        return build.noting(f"{device.name} makes {counts}, with no lowerings, which would make it worse")
    build = run_passes(dataclasses.replace(build, pipeline=Pipeline()), options)
    return build.noting(f"no pass was run, as {device.name} would then fail, or make more than {before} partitions")


def _lowers_for_one_device(build: Build) -> bool:
    return len(build.target.backends) == 1 and build.runner.target is not None


@in_phase("optimising")
def add_native_ops(build: Build, options: OptimizeOptions) -> Build:
    """End the pipeline with those of the runtime's own fusions that make its result faster."""
    if not options.native_ops:
        return build
    from passwright.fitting.native_ops import NativeOps, faster_fusions

    devices, plain = build.target.backends, build.unverified
    if build.frontend.name != "onnx" or len(devices) != 1 or not devices[0].has_runtime:
        raise InputError("native ops need an ONNX model and one backend that runs it, such as onnxruntime")
    if not (runtime := devices[0].runtime).native_fusions():
        return build.noting(f"{runtime.name} offers no fusions into ops of its own")
    assert plain is not None
    if build.precedent is not None:
        kinds, notes = build.precedent.fusions or [], list[str]()
    elif (verifier := verifier_of(build.after(plain), options)).samples:
        trials = dataclasses.replace(build.runner, site_check=None).for_trials()
        kinds, notes = faster_fusions(plain.model, runtime, verifier.samples[0].feed, trials, build.pipeline)
    else:
        return build.noting(f"no native op was tried, as none can be timed: {verifier.baseline.doubt}")
    fusing = NativeOps([rule for kind, rules in runtime.native_fusions().items() if kind in kinds for rule in rules])
    result = plain.followed_by(build.runner.run([fusing], plain.model, after=build.pipeline))
    pipeline = with_passes(build.pipeline, [*build.pipeline.passes, fusing])
    return dataclasses.replace(build, pipeline=pipeline, unverified=result, fusions=kinds).noting(*notes)


def verify(build: Build, options: Options) -> Build:
    """Compare the result of the passes with the original. If it differs, find the steps that are to blame."""
    return _verified(build, options, None)


def verify_as_written(build: Build, options: OptimizeOptions) -> Build:
    """Like `verify`. If no later phase can change the model, write it now and verify the file, which saves a run."""
    is_final = not (build.narrows or options.approximate or build.padding) and build.graph.is_alone
    return _verified(build, options, options.output if is_final else None)


@in_phase("verifying")
def _verified(build: Build, options: Options, output: StrPath | None) -> Build:
    assert build.unverified is not None
    if build.verifier is None or build.checks is None:
        return build.after(build.unverified, unverified=None, owns_model=True)

    skips = options.on_mismatch == "skip"
    run = VerifiedRun(
        build.pipeline, build.runner, build.verifier, build.checks, skips, options.strict, options.reproducer
    )
    result, verification, left_out = run.settle(build.unverified, output)
    runner = dataclasses.replace(build.runner, site_check=None)
    build = build.after(result, unverified=None, verification=verification, left_out=left_out, runner=runner)
    return dataclasses.replace(build, owns_model=True, is_written=output is not None)
