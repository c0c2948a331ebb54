"""The phases that place a model on its devices, and write it."""

import dataclasses
from pathlib import Path
from typing import Any

from passwright.api.build import Build
from passwright.api.models import priced
from passwright.api.options import CompileOptions, OptimizeOptions, prefill_path
from passwright.backends.device import Device
from passwright.base.errors import InputError
from passwright.base.progress import in_phase, report_progress
from passwright.base.wording import counted
from passwright.passes.catalog import rules_in
from passwright.planning.plan import Plan
from passwright.planning.planner import CoverageError, make_plan, with_inner_plans
from passwright.verification.inputs import stated_ranges
from passwright.verification.verdict import MismatchError


def take_demands(build: Build, options: CompileOptions) -> Build:
    """Add what the user demands of the plan to the target, and refuse now what can't be delivered."""
    devices = build.target.backends
    if options.precompiled:
        compiles = len(devices) == 1 and devices[0].has_runtime and devices[0].runtime.can_precompile
        if build.frontend.name != "onnx" or not compiles:
            raise InputError("a precompiled model needs an ONNX model and one backend that compiles, such as qnn")
    rounds = build.frontend.name == "onnx" and any(device.rounds_to or device.runtime.is_emulated for device in devices)
    return dataclasses.replace(build, target=options.target(devices), must_measure=rounds or options.precompiled)


def set_tail_aside(build: Build, options: CompileOptions) -> Build:
    """Keep the nodes after a size that depends on the data off a device that needs fixed shapes."""
    devices = build.target.backends
    if build.frontend.name != "onnx" or not devices[0].needs_static_shapes:
        return build
    from passwright.fitting.tails import BeforeTail, tail_of
    from passwright.onnx.analysis.view import OnnxView

    if (tail := tail_of(OnnxView(build.model))) is None:
        return build
    devices = [Device(each & BeforeTail()) if each.needs_static_shapes else each for each in devices]
    nodes = counted(len(tail.nodes), "node")
    note = f"{tail.reason}, so the {nodes} from there on run on the CPU, as one piece"
    return dataclasses.replace(build, target=build.target.with_backends(devices)).noting(note)


def place(build: Build, options: CompileOptions) -> Build:
    """Plan which nodes run on which device. A plan that places none is a failure."""
    report_progress("partitioning")
    view = build.frontend.view(build.model)
    target = priced(build.target, view, build.inputs)
    if build.measured is None:
        plan = with_inner_plans(make_plan(view, target, require_all=options.require_all), target)
    else:
        from passwright.fitting.placing import plan_as_measured

        kept = () if build.fitted is None else build.fitted.kept
        plan = plan_as_measured(view, target, build.measured.refusals, kept, options.require_all)
    if plan.fallback and not plan.partitions and options.minimize != "latency":
        raise CoverageError(plan)
    may_approximate = build.frontend.name == "onnx" and not options.approximate and len(plan.partitions) > 1
    return dataclasses.replace(build, plan=plan, remedies=_by_approximating(plan) if may_approximate else ())


def _by_approximating(plan: Plan) -> list[str]:
    """A remedy, if there are approximations for the ops that cut the most."""
    from passwright.onnx.lowering import approximations

    replaceable = {root for rule in rules_in([approximations]) for root in rule.roots}
    gains = plan.ranking()
    if not gains or not replaceable.issuperset(gains[0].ops):
        return []
    return [f"--approximate may replace {' and '.join(gains[0].ops)}, within the error budget"]


def fuse(build: Build, options: CompileOptions) -> Build:
    """Make each partition one function or submodule or, if the user wants it precompiled, the runtime's own code."""
    assert build.plan is not None
    if not options.precompiled:
        return dataclasses.replace(build, model=build.frontend.fuse(build.model, build.plan), file=None)
    from passwright.fitting.precompiling import precompiled, precompiled_together

    runtime = build.target.backends[0].runtime
    if build.is_prefill:  # it is compiled with the other graph
        return build
    if build.prefill is None:
        return dataclasses.replace(build, model=precompiled(build.model, runtime), file=None)
    assert options.output is not None
    builds = build.prefill, build
    sharing = precompiled_together(
        [b.model for b in builds], runtime, Path(options.output).name, must_load=options.verify
    )
    if sharing is None:
        build = build.noting(
            f"each graph holds its own weights, as {runtime.name} can't load shared code on this machine to check it; "
            "--no-verify shares them"
        )
    first, second = sharing or [precompiled(each.model, runtime) for each in builds]
    unchecked: dict[str, Any] = {} if options.verify else {"measured": None, "verifier": None}
    prefill = dataclasses.replace(builds[0], model=first, **unchecked)
    return dataclasses.replace(build, model=second, file=None, prefill=prefill, **unchecked)


def state_ranges(build: Build, options: OptimizeOptions) -> Build:
    """Write the ranges of inputs that an inexact model was made for into its metadata."""
    if build.accuracy is not None and build.accuracy.ranges:
        build.frontend.state_ranges(build.model, stated_ranges.as_text(build.accuracy.ranges))
    return build


@in_phase("writing")
def write(build: Build, options: OptimizeOptions) -> Build:
    """Write the model to a draft, check that file, and rename it to the output. With no output, check the model."""
    if build.is_written:
        return build
    builds = [build] if build.prefill is None else [build, build.prefill]
    if options.output is None:
        for each in builds if build.plan else ():  # without a plan, it is the very model that was verified or measured
            _check(each, None)
        return build
    report_progress(str(options.output))
    if build.prefill is None:
        with build.frontend.draft(build.model, options.output) as draft:
            _check(build, draft.path)
            draft.publish()
        return build
    from passwright.onnx.io.sharing import drafted_together

    targets = Path(options.output), prefill_path(options.output)
    with drafted_together({target: each.model for target, each in zip(targets, builds)}) as drafts:
        for target, each in zip(targets, builds):
            _check(each, drafts.path_of(target))
        drafts.publish()
    return build


def _check(build: Build, file: Path | None) -> None:
    """An inexact model must keep the budget, and an exact one must give the results that were verified."""
    if build.testbed is not None and build.measured is not None:
        build.testbed.accepted(build.testbed.confirm(build.model, file, build.measured))
    elif build.verifier and (problem := build.verifier.check_copy(build.model, [file] if file else [])) is not None:
        raise MismatchError(problem, [], ["the passes were right, but the fused or written model is not"])
