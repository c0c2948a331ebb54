"""The phases that place a model on its devices, and write it."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from passwright.api.build import Build, main_of
from passwright.api.models import priced
from passwright.api.options import CompileOptions, OptimizeOptions
from passwright.backends.device import Device
from passwright.base.errors import InputError
from passwright.base.files import atomic_write
from passwright.base.files_in_use import note_output
from passwright.base.progress import in_phase, report_progress
from passwright.base.wording import counted
from passwright.passes.catalog import rules_in
from passwright.planning.plan import Plan
from passwright.planning.planner import CoverageError, make_plan, with_inner_plans
from passwright.verification.inputs import stated_ranges
from passwright.verification.verdict import MismatchError

if TYPE_CHECKING:
    from passwright.fitting.description import Description


def take_demands(build: Build, options: CompileOptions) -> Build:
    """Add what the user demands of the plan to the target, and refuse now what can't be delivered."""
    devices = build.target.backends
    compiles = build.frontend.name == "onnx" and len(devices) == 1 and devices[0].toolchain is not None
    if options.precompiled and not compiles:
        raise InputError("a precompiled model needs an ONNX model and one backend that compiles, such as qnn")
    if options.precompiled and devices[0].toolchain and (suffix := devices[0].toolchain.suffix) != ".onnx":
        raise InputError(f"{devices[0].name} compiles to {suffix} files; give an output of that name instead")
    if not build.graph.is_alone and _is_vendor_file(build):
        raise InputError("several graphs, such as a prefill graph beside the main one, need an .onnx output")
    if not build.graph.is_alone and options.precompiled and options.output is None:
        raise InputError("two precompiled graphs share a file of compiled code, so they need an output")
    rounds = build.frontend.name == "onnx" and any(
        each.rounds_to or each.chip.name for each in devices if each.has_runtime
    )
    return dataclasses.replace(build, target=options.target(devices), must_measure=rounds or options.precompiled)


def _is_vendor_file(build: Build) -> bool:
    """Whether the output's name asks for the file that a toolchain compiles the model to."""
    toolchain = build.target.backends[0].toolchain if len(build.target.backends) == 1 else None
    suffix = Path(build.graph.output or "").suffix.lower()
    return toolchain is not None and toolchain.suffix != ".onnx" and suffix == toolchain.suffix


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
    target = priced(build.target, view, build.feeds)
    if build.fit is None or build.fit.candidate is None:
        plan = with_inner_plans(make_plan(view, target, require_all=options.require_all), target)
    else:
        from passwright.fitting.placing import plan_as_measured

        plan = plan_as_measured(view, target, build.fit.candidate, options.require_all)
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
    """Make each partition one function or submodule, unless the model goes to a compiler as it is."""
    assert build.plan is not None
    toolchains = [each.toolchain for each in build.target.backends if each.toolchain and build.frontend.name == "onnx"]
    if options.precompiled or not all(each.takes_functions for each in toolchains):
        return build
    return dataclasses.replace(build, model=build.frontend.fuse(build.model, build.plan), file=None)


def state_ranges(build: Build, options: OptimizeOptions) -> Build:
    """Write the ranges of inputs that an inexact model was made for into its metadata."""
    if build.fit is not None and build.fit.accuracy.ranges:
        build.frontend.state_ranges(build.model, stated_ranges.as_text(build.fit.accuracy.ranges))
    return build


def precompile(builds: list[Build], options: CompileOptions) -> list[Build]:
    """If the user wants that, replace each graph by the code that its runtime compiles it to."""
    if not options.precompiled:
        return builds
    from passwright.fitting.precompiling import precompiled

    runtime, name = builds[0].target.backends[0].runtime, Path(options.output or "compiled.onnx").name
    models, is_shared = [each.model for each in builds], len(builds) > 1
    if (compiled := precompiled(models, runtime, name, must_load=is_shared and options.verify)) is None:
        compiled = [new for each in models for new in precompiled([each], runtime, name, must_load=False) or ()]
        builds[-1] = builds[-1].noting(
            f"each graph holds its own weights, as {runtime.name} can't load shared code on this machine to check it; "
            "--no-verify shares them"
        )
    is_checked = options.verify or not is_shared
    return [dataclasses.replace(b, model=new, file=None, is_checked=is_checked) for b, new in zip(builds, compiled)]


def describe(builds: list[Build], options: OptimizeOptions) -> list[Build]:
    """Write into each ONNX model what it was built for, if it is inexact, or padded, or one of several."""
    for build in builds:
        if build.frontend.name == "onnx" and (build.fit or build.padding or not build.graph.is_alone):
            _description(build, options.for_graph(build.graph)).write(build.model)
    return builds


def _description(build: Build, options: OptimizeOptions) -> Description:
    from passwright.fitting import description

    devices, fit, graph, promise = build.target.backends, build.fit, build.graph, None
    if fit is not None and fit.rounds:
        cases, accuracy = fit.testbed.cases, fit.accuracy
        promise = description.Promise(
            metric=options.metric if isinstance(options.metric, str) else None,
            unit=accuracy.metric,
            max_error=accuracy.max_error,
            error=accuracy.error,
            holds_for=accuracy.variations,
            holds_whole_ranges=accuracy.holds_whole_ranges,
            is_quantised=fit.testbed.judge.is_fixed_point,
            samples=None if accuracy.on_generated_inputs else description.samples_digest(cases),
        )
    original = build.frontend.open(options.model, private=False)
    compilers = {each.runtime.name: each.runtime.version for each in devices if each.has_runtime}
    return description.Description(
        structure=description.structure_digest(build.model),
        original=description.original_digest(original, is_file=isinstance(options.model, str | os.PathLike)),
        devices=[
            f"{each.name} on {each.chip}" if each.has_runtime and each.chip.name else each.name for each in devices
        ],
        backends=description.designations(devices, options.backend),
        versions={"passwright": metadata.version("passwright"), **{k: v for k, v in compilers.items() if v}},
        settings=options.settings(),
        promise=promise,
        cost=fit.accuracy.cost if fit else None,
        padding=build.padding,
        graph=graph.name,
        prefill_tokens=graph.prefill_tokens,
        sizes={name: dict(sizes) for name, sizes in graph.sizes.items()},
    )


@in_phase("writing")
def write(builds: list[Build], options: OptimizeOptions) -> list[Build]:
    """Write the graphs to drafts, check those files, and rename them to the outputs. With none, check the models."""
    main = main_of(builds)
    if main.is_written:
        return builds
    if options.output is None:
        for build in builds:
            if build.plan is not None:  # without one, it is the very model that was verified or measured
                _check(build, None)
        return builds
    report_progress(str(options.output))
    if _is_vendor_file(main):
        from passwright.fitting.description import description_of, given_path
        from passwright.fitting.precompiling import compiled_files

        with compiled_files([main.model], main.target.backends[0].runtime, Path(options.output).name) as (path,):
            compiled = path.read_bytes()
        if (description := description_of(main.model)) is not None:
            msgspec.structs.replace(description, compiled=hashlib.sha256(compiled).hexdigest()).write(main.model)
        note_output(given := given_path(options.output), "the model that is compiled")
        with main.frontend.draft(main.model, given) as draft, atomic_write(options.output) as file:
            _check(main, draft.path)
            file.write(compiled)
            draft.publish()
        return [main.noting(f"keep {given.name} beside it, for `verify` and `pack`")]
    if len(builds) == 1:
        with main.frontend.draft(main.model, options.output) as draft:
            _check(main, draft.path)
            draft.publish()
    else:
        from passwright.onnx.io.sharing import drafted_together

        by_path = {Path(build.graph.output or ""): build for build in (main, *builds)}
        with drafted_together({path: build.model for path, build in by_path.items()}) as drafts:
            for path, build in by_path.items():
                _check(build, drafts.path_of(path))
            drafts.publish()
    return builds


def _check(build: Build, file: Path | None) -> None:
    """An inexact model must keep the budget, and an exact one must give the results that were verified."""
    if not build.is_checked:
        return
    if (fit := build.fit) is not None:
        fit.testbed.accepted(fit.testbed.confirm(build.model, file, fit.measured))
    elif build.verifier and (problem := build.verifier.check_copy(build.model, [file] if file else [])) is not None:
        raise MismatchError(problem, [], ["the passes were right, but the fused or written model is not"])
