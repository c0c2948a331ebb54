"""The phases that settle which passes run, and that make the edits which the user asks for."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from passwright.api.build import Build
from passwright.api.options import OptimizeOptions, Options
from passwright.base.errors import InputError
from passwright.base.files import as_paths
from passwright.base.progress import in_phase
from passwright.base.wording import as_names, counted
from passwright.passes.base import Pass
from passwright.passes.errors import PassError
from passwright.passes.pipeline import parse_pipeline, passes_inside, with_passes
from passwright.planning.assign import Target
from passwright.verification.edits import Edit, EditTrial, check_edit
from passwright.verification.verdict import InconclusiveError, MismatchError, Verification


def take_over_model(build: Build, options: OptimizeOptions) -> Build:
    """Let the passes change the user's own model, if that is to become the result anyway."""
    return dataclasses.replace(build, owns_model=build.owns_model or build.graph.in_place)


def aim_at_devices(build: Build, options: Options) -> Build:
    """End the pipeline with `lower`, which rewrites the nodes that the devices refuse."""
    if not (devices := build.target.backends):
        return build
    aim: Any = Target(devices, exclude=build.target.exclude)
    if build.narrows:
        from passwright.onnx.precision.choosing import OnceNarrowed

        aim = aim.with_backends([OnceNarrowed(device, device.formats) for device in devices])
    pipeline = build.pipeline
    if all(each.name != "lower" for each in passes_inside(pipeline)):
        pipeline = with_passes(pipeline, [*pipeline.passes, *parse_pipeline("lower", build.catalog).passes])
    runner = dataclasses.replace(build.runner, target=aim, lowerings=build.catalog.lowerings())
    return dataclasses.replace(build, pipeline=pipeline, runner=runner)


def leave_out_skipped(build: Build, options: Options) -> Build:
    """Take the passes that the user skips out of the pipeline, and bar the lowerings."""
    pipeline, lowerings = with_passes(build.pipeline, build.pipeline.passes), set()
    for name in as_names(options.skip):
        is_listed = any(each.name == name for each in passes_inside(pipeline))
        if not is_listed and build.runner.target and getattr(build.catalog.entries().get(name), "is_lowering", False):
            lowerings.add(name)
        else:
            pipeline.remove(name)
    runner = dataclasses.replace(build.runner, skipped=frozenset(lowerings))
    return dataclasses.replace(build, pipeline=pipeline, runner=runner)


def mend_export(build: Build, options: Options) -> Build:
    """Mend what an exporter wrote against the standard, so that the reference can run the model."""
    if build.frontend.name != "onnx":
        return build
    from passwright.onnx.editing.mending import MendExport, mislabelled_norms

    if not (norms := mislabelled_norms(build.model)):
        return build
    note = f"took spatial=0 for a slip in {counted(len(norms), 'BatchNormalization')}, with a scale for each channel"
    return edited(build, MendExport(), options).noting(note)


@in_phase("editing")
def cut_out(build: Build, options: Options) -> Build:
    """Make the edits of the options that settle which part of the model is wanted, and which sizes it takes."""
    for each in _cutting_edits(build, options):
        build = edited(build, each, options)
    return build


def samples_as_pixels(build: Build, options: Options) -> Build:
    """For camera input, turn the samples that are for the model as it was given into pixels."""
    if not options.camera:
        return build
    camera, specs = _camera_edit(build, options), {s.name: s for s in build.frontend.harness(build.model).inputs}
    try:
        feeds = build.feeds.conformed(list(specs.values()))
    except InputError:
        return build
    feeds = feeds.mapped(lambda feed: {name: camera.as_pixels(each, specs[name]) for name, each in feed.items()})
    return dataclasses.replace(build, feeds=feeds)


@in_phase("editing")
def edit(build: Build, options: Options) -> Build:
    """Make the other edits of the options, and those in the pipeline. Each is checked against the model before it."""
    passes = build.pipeline.passes
    edits = [*_requested_edits(build, options), *(each for each in passes if each.changes_interface)]
    exact = with_passes(build.pipeline, [each for each in passes if not each.changes_interface])
    for each in edits:
        build = edited(build, each, options)
    return dataclasses.replace(build, pipeline=exact)


def freeze_weights(build: Build, options: Options) -> Build:
    """For a chip or for integers, make constants of the inputs with defaults that nothing feeds: they are weights."""
    is_for_chip = any(device.chip.name for device in build.target.backends)
    if build.frontend.name != "onnx" or not (is_for_chip or any(each.is_fixed_point for each in build.formats_offered)):
        return build
    harness = build.frontend.harness(build.model)
    if not (optional := {spec.name for spec in harness.inputs if spec.default}):
        return build
    fed = {*(options.ranges or ()), *(options.state or {}).values()}
    with contextlib.suppress(InputError):  # prompts are no whole feeds
        fed.update(name for feed in build.feeds.for_model(harness) for name in feed)
    if not (frozen := optional - fed):
        return build
    build = dataclasses.replace(build, notes=[each for each in build.notes if "--freeze-inputs" not in each])
    build = edited(build, edit_named(build, "freeze_inputs", tuple(sorted(optional & fed))), options)
    return build.noting(f"made constants of {counted(len(frozen), 'input')} with defaults, which no sample feeds")


def store_weights(build: Build, options: OptimizeOptions) -> Build:
    """Put the weights beside the model or in it, if the user says which."""
    if options.external_data is None:
        return build
    return edited(build, edit_named(build, "store_weights", options.external_data), options)


@in_phase("editing")
def settle_opset(build: Build, options: Options) -> Build:
    """Convert an ONNX model to the opset that suits its number formats, as far as its device's compiler takes that."""
    if build.frontend.name != "onnx" or (present := build.model.opset_imports.get("")) is None:
        return build
    wishes = [each.opsets(build.model) for each in build.formats_offered]
    needed, better = (max(each) for each in zip((1, 1), *wishes))
    device = next((each for each in build.target.backends if each.toolchain and each.chip.opsets), None)
    first, last = device.chip.opsets if device and device.chip.opsets else (1, max(better, present))
    wanted = options.opset or min(max(present, better, first), last)
    try:
        if wanted < needed:
            raise InputError(f"quantising needs opset {needed} or later, not {wanted}")
        edit = edit_named(build, "downgrade_opset" if wanted < present else "upgrade_opset", wanted)
        return build if wanted == present else edited(build, edit, options)
    except (InputError, InconclusiveError, MismatchError, PassError):
        if build.alternative is None:
            raise
        return settle_opset(dataclasses.replace(build, alternative=None), options)


def edited(build: Build, edit: Pass, options: Options) -> Build:
    """The build after one edit, which is checked against the model before it."""
    before, is_checked = build.model, options.verify and isinstance(edit, Edit)
    may_change = build.owns_model and not is_checked
    result = build.runner.run([edit], before if may_change else build.frontend.clone(before))
    if options.verify and isinstance(edit, Edit) and result.changed:
        settings = build.feeds, options.shapes, options.tolerance, options.timeout
        trial = EditTrial(build.frontend.harness(before), result.model, *settings)
        if (doubt := check_edit(edit, trial)) and not options.unchecked_edits:
            raise InconclusiveError(Verification("inconclusive", doubt), ["--unchecked-edits makes the edit anyway"])
        build = dataclasses.replace(build, doubt=doubt or build.doubt)
    return build.after(result, owns_model=True)


def edit_named(build: Build, name: str, *arguments: object) -> Any:
    if (kind := build.catalog.entries().get(name)) is None:
        raise InputError(f"'{name}' is for ONNX models only")
    return kind(*arguments)  # type: ignore[operator]


def _camera_edit(build: Build, options: Options) -> Any:
    scale, swap = (
        1 / 255 if options.pixel_scale is None else options.pixel_scale,
        options.camera != (options.pixel_order or "rgb"),
    )
    return edit_named(
        build, "camera_input", scale, tuple(options.pixel_mean or [0]), tuple(options.pixel_std or [1]), swap
    )


def _cutting_edits(build: Build, options: Options) -> Iterator[Pass]:
    made = functools.partial(edit_named, build)
    if libraries := as_paths(options.custom_ops):
        yield made("use_custom_ops", libraries)
    if options.outputs is not None:
        yield made("keep_outputs", as_names(options.outputs))
    if options.keep_inputs:
        yield made("keep_inputs", as_names(options.keep_inputs))
    if options.set_inputs:
        yield made("set_inputs", dict(options.set_inputs))
    if options.dynamic_shapes:
        yield made("dynamic_shapes", {name: tuple(shape) for name, shape in options.dynamic_shapes.items()})


def _requested_edits(build: Build, options: Options) -> Iterator[Pass]:
    """In an order in which each refers to the original's names and axes."""
    made = functools.partial(edit_named, build)
    if options.fix_shapes:
        yield made("fix_shapes", {name: tuple(map(int, shape)) for name, shape in options.fix_shapes.items()})
    if options.dims:
        yield made("fix_dimensions", *options.sizes())
    if options.freeze_inputs:
        yield made("freeze_inputs")
    if options.channels_last:
        yield made("channels_last", as_names(options.channels_last))
    if options.camera:
        yield _camera_edit(build, options)
    if options.non_empty:
        yield made("assume_non_empty")
    if options.rename:
        yield made("rename", dict(options.rename))
    if (opset := options.opset) is not None:
        is_older = opset < getattr(build.model, "opset_imports", {}).get("", opset)
        yield made("downgrade_opset" if is_older else "upgrade_opset", opset)
    if options.ir_version is not None:
        yield made("set_ir_version", options.ir_version)
