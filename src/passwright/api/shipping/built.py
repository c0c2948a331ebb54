"""A model that was built earlier, by us or by another tool, and the testbed that holds it to a budget."""

from __future__ import annotations

import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.api import sourcing
from passwright.api.build import Build, run_job
from passwright.api.options import Graph, VerifyOptions
from passwright.api.phases import decoders, editing, exact, inexact, sizes
from passwright.backends.device import Device
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.interval import EMPTY
from passwright.frontend.interface import frontend_of
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.planning.planner import make_plan
from passwright.verification.harness import Harness
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.inputs.stated_ranges import InputRanges
from passwright.verification.observers import Ranges

if TYPE_CHECKING:
    from collections.abc import Mapping

    import onnx_ir as ir

    from passwright.fitting.description import Description, Promise
    from passwright.measuring.testbed import Testbed


@dataclass(frozen=True)
class Built:
    model: ir.Model
    file: Path | None
    description: Description | None
    is_precompiled: bool

    @property
    def promise(self) -> Promise | None:
        return self.description.promise if self.description else None

    @functools.cached_property
    def unfused(self) -> ir.Model:
        from passwright.backends.placed import unfused

        return unfused(self.model)

    @functools.cached_property
    def harness(self) -> Harness:
        return frontend_of(self.model).harness(self.unfused)

    def backends(self) -> list[str] | None:
        """The names of those that it was built for. None if it was built for none."""
        if self.description is not None and self.description.backends is not None:
            return self.description.backends or None
        if self.description is not None:
            devices = " and ".join(self.description.devices)
            raise InputError(
                f"the model was built for {devices}, with a file or options that it lacks; give that as -b"
            )
        if self.is_precompiled:
            raise InputError("the model holds compiled code, and does not say for which chip; name that with -b")
        return None

    def plan_on(self, device: Device, refusals: Mapping[str, str] | None = None) -> Plan:
        """Where the device's toolchain puts its nodes. It is asked, unless its `refusals` are known."""
        from passwright.backends.isolated import in_child
        from passwright.backends.placed import AsPlaced

        if refusals is None:
            try:
                with in_child(device.runtime, self.unfused, self.code_file, is_whole=True) as loaded:
                    refusals = loaded.artifact.refusals if loaded.artifact else {}
            except Failure as failure:
                raise InputError(f"{device.name} can't load the model: {failure.detail}") from failure
        return make_plan(self.harness.view, Target([AsPlaced(device, refusals)]))

    @property
    def code_file(self) -> Path | None:
        """Its file, if it must be loaded from there, as compiled code may lie beside that."""
        return self.file if self.is_precompiled else None


def open_built(source: Any) -> Built:
    from passwright.backends.placed import is_precompiled
    from passwright.fitting.description import description_of, runnable

    source = runnable(source)
    model = frontend_of(source).open(source, private=False)
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    return Built(model, file, description_of(model), is_precompiled(model))


def as_built(options: VerifyOptions, built: Built) -> VerifyOptions:
    """The options with the backend and the budget that the model was built for, unless they name others."""
    options = dataclasses.replace(options, backend=options.backend or built.backends())
    if (promise := built.promise) is None or options.max_error is not None or isinstance(options.metric, str):
        return options
    if promise.metric is not None and options.metric is None:
        return dataclasses.replace(options, metric=promise.metric)
    if promise.unit != "l2" and options.metric is None:
        raise InputError(f"the model was built for a metric of your own, '{promise.unit}'; give it, or another budget")
    is_same_unit = options.budget.unit == promise.unit
    return dataclasses.replace(options, max_error=promise.max_error) if is_same_unit else options


def testbed_for_built(options: VerifyOptions, built: Built, steps: Feeds | None = None) -> tuple[Build, Testbed]:
    """Edit the original as the build did, and derive the same kinds of cases. `steps` are feeds of the built model."""
    from passwright.fitting.description import samples_digest
    from passwright.measuring.testbed import Testbed
    from passwright.onnx.graph.quantisation import quantised_node

    promise = built.promise
    if promise is not None and promise.samples is not None and options.inputs is None and steps is None:
        raise InputError(
            "the model holds for inputs like its samples, which it does not store; pass some with --inputs"
        )
    build, options = edited_original(options, built, steps)
    is_quantised = promise.is_quantised if promise else quantised_node(built.unfused) is not None
    made_for = _ranges_for(build, built)
    testbed = inexact.testbed_of(build, options, gets_grids=is_quantised, needs_ranges=False, made_for=made_for)
    testbed.cases.are_unseen = promise is None or promise.samples != samples_digest(testbed.cases)
    if built.is_precompiled:  # no stand-in can run that, so the backend gets every case
        return build, Testbed(testbed.devices, testbed.original, testbed.cases, testbed.judge)
    return build, testbed


def edited_original(options: VerifyOptions, built: Built, steps: Feeds | None = None) -> tuple[Build, VerifyOptions]:
    """The original with the inputs and outputs of the built model, and with a verifier."""
    from passwright.fitting.description import original_digest

    description = built.description
    graph = (
        Graph(description.graph, prefill_tokens=description.prefill_tokens, sizes=description.sizes)
        if description
        else Graph()
    )
    # The edits were checked when the model was built.
    options = dataclasses.replace(options, verify=False, precision="auto")
    original = open_built(sourcing.model_of(options.model, graph.name))
    if original.is_precompiled:
        raise InputError("the first model is run on the CPU, so it can't hold compiled code; give the original")
    notes = []
    if description is not None:
        # One that takes and gives the same already, such as another build, needs no edits.
        is_edited = _interface(original) == _interface(built)
        settings = {k: each for k, each in description.settings.items() if not is_edited or k in ("ranges", "state")}
        options = options.with_settings(settings)
    if description is not None and original.description is None:
        digest = original_digest(original.model, is_file=original.file is not None)
        if digest != description.original and digest.partition(":")[0] == description.original.partition(":")[0]:
            notes.append("the second model was built from another file than the first")
    options, source = sourcing.with_sources(options)
    options = sourcing.for_part(options, source, graph.name)
    shapes = {spec.name: tuple(map(int, spec.dims or ())) for spec in built.harness.inputs if spec.is_static}

    def take_shapes(build: Build, options: VerifyOptions) -> Build:
        specs = build.frontend.harness(build.model).inputs
        wanted = {spec.name: shapes[spec.name] for spec in specs if spec.name in shapes and not spec.is_static}
        build = editing.edited(build, editing.edit_named(build, "fix_shapes", wanted), options) if wanted else build
        build = dataclasses.replace(build, feeds=steps or build.feeds)
        return dataclasses.replace(build, verifier=exact.verifier_of(build, options), notes=[*notes, *build.notes])

    phases = (
        editing.mend_export,
        editing.cut_out,
        functools.partial(sizes.fit_samples, shapes=shapes),
        editing.samples_as_pixels,
        editing.edit,
        decoders.make_cache_static,
        take_shapes,
    )
    (build,) = run_job(phases, (), options, [graph])
    return build, options


def _interface(built: Built) -> object:
    inputs = [(spec.name, spec.dtype, spec.dims) for spec in built.harness.inputs if not spec.default]
    return inputs, built.harness.result_names()


def _ranges_for(build: Build, built: Built) -> InputRanges:
    """Those that the model states or its quantisers have, widened to hold the samples, so that none is clipped."""
    limits = {spec.name: spec.limits for spec in built.harness.inputs if spec.limits and spec.bound is None}
    ranges = built.harness.stated_ranges() if built.promise else limits | built.harness.stated_ranges()
    assert build.verifier is not None
    if build.verifier.samples.are_typical:
        for feed, _ in build.verifier.samples.ordinary:
            for name in ranges.keys() & feed.keys():
                ranges[name] = ranges[name].hull(Ranges().measure(feed[name]) if feed[name].size else EMPTY)
    return ranges
