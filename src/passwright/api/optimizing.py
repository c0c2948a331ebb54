"""`optimize`: run a pipeline, verify what comes out, and find the culprit if it is wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from passwright.api.editing import edited, requested_edits, toward_opset
from passwright.api.fitting import (
    Fitted,
    Fitting,
    checked_precision,
    native_backend,
    never_worse,
    once_narrowed,
    with_native_ops,
)
from passwright.api.job import Job
from passwright.api.verifying import verifier_for, write_checked
from passwright.backends.targets import backends_from
from passwright.base.errors import InputError
from passwright.base.files import StrPath, check_folder, check_writable
from passwright.base.progress import report_progress
from passwright.base.wording import as_names
from passwright.frontend.interface import frontend_of
from passwright.passes.base import Pass
from passwright.passes.catalog import Catalog
from passwright.passes.instrument import Instrument
from passwright.passes.pipeline import (
    Pipeline,
    Result,
    is_plain,
    parse_pipeline,
    passes_inside,
    with_passes,
)
from passwright.planning.assign import Target

if TYPE_CHECKING:
    from passwright.verification.budget import Accuracy
    from passwright.verification.harness import Harness
    from passwright.verification.tolerance import Tolerance
    from passwright.verification.verdict import Culprit, Verification
    from passwright.verification.verifier import Verifier


@dataclass(frozen=True)
class Optimized(Result):
    """What `optimize` gives back."""

    verification: Verification | None = None
    """None if verification was turned off."""
    skipped: list[Culprit] = field(default_factory=list)
    """The steps that were left out because they changed the results."""
    approximation_error: float | None = None
    """The largest absolute error in any output, if inexact changes were made and verification ran."""
    verifier: Verifier | None = field(default=None, repr=False, compare=False)
    """It holds the original's results, and can `judge` further models against them."""
    accuracy: Accuracy | None = None
    """The error of the inexact changes against their budget, if any were made and measured."""


def optimize(
    model: Any,
    *,
    passes: str | Pass | Iterable[object] = "default",
    skip: str | Iterable[str] = (),
    plugins: Iterable[object] = (),
    backend: object = None,
    approximate: bool = False,
    opset: int | None = None,
    freeze_inputs: bool = False,
    fix_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    verify: bool = True,
    inputs: object = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    tolerance: Tolerance | None = None,
    on_mismatch: Literal["fail", "skip"] = "fail",
    reproducer: StrPath | None = None,
    instruments: Iterable[Instrument] = (),
    in_place: bool = False,
    output: StrPath | None = None,
    strict: bool = False,
    timeout: float | None = None,
    precision: Literal["auto", "float16", "float32"] | None = None,
    max_error: float | None = None,
    native_ops: bool = False,
    dims: Mapping[str, int] | None = None,
    dynamic_shapes: Mapping[str, Sequence[int | str]] | None = None,
    keep_inputs: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    channels_last: Sequence[str] = (),
    ir_version: int | None = None,
    external_data: bool | None = None,
    custom_ops: StrPath | Iterable[StrPath] = (),
) -> Optimized:
    """Run passes on a copy of the model, and check that its results are unchanged.

    `passes` is pipeline text or passes, less those named in `skip`; `plugins` add names to the text.
    With a `backend`, refused nodes are rewritten into ops that it takes, inexactly only if `approximate`.
    With `native_ops`, the backend's own fused ops are used where they are measured to be faster.
    `outputs`, `keep_inputs`, `dynamic_shapes`, `fix_shapes`, `dims`, `freeze_inputs`, `channels_last`, `rename`,
    `opset`, `ir_version` and `external_data` edit an ONNX model first, in that order.
    `inputs`, `shapes`, `tolerance`, `timeout` and `custom_ops` are as for `verify`, and describe the edited model.
    A mismatch raises a `MismatchError` or, with
    `on_mismatch="skip"`, leaves out the guilty steps; either way `reproducer` names a folder to write.
    With `in_place` the model given becomes the result, which spares a copy.
    With `output` the result is written, and it is that file which is verified before it takes the name.
    With `strict`, an inconclusive verification raises an `InconclusiveError`.
    A `precision` of "float16" narrows an ONNX model wherever the budget allows, and "auto" as far as the backend
    needs. `max_error` is that budget, 0.02 by default; giving it implies "auto". Missing it is a mismatch.
    """
    from passwright.verification.budget import checked_budget

    if on_mismatch not in ("fail", "skip"):
        raise InputError(f"on_mismatch must be 'fail' or 'skip', not {on_mismatch!r}")
    if strict and not verify:
        raise InputError("strict needs verification, which is turned off")
    if output is not None:
        check_writable(output)
    if reproducer is not None and verify:
        check_folder(reproducer)
    if approximate and backend is None:
        raise InputError("approximations are made only toward a backend; name one")
    frontend = frontend_of(model)
    catalog, backends = Catalog(frontend.name, plugins), [] if backend is None else backends_from(backend)
    dtypes = checked_precision(precision, max_error, frontend.name, has_backend=bool(backends))
    budget = checked_budget(max_error)
    edits = requested_edits(
        catalog,
        custom_ops=custom_ops,
        outputs=outputs,
        keep_inputs=keep_inputs,
        dynamic_shapes=dynamic_shapes,
        fix_shapes=fix_shapes,
        dims=dims,
        freeze_inputs=freeze_inputs,
        channels_last=channels_last,
        rename=rename,
        opset=opset,
        ir_version=ir_version,
        external_data=external_data,
    )
    pipeline = _assemble(passes, edits, catalog, lower=backend is not None)
    native = native_backend(backends, frontend.name) if native_ops else None
    job = Job(frontend, tuple(instruments), on_mismatch, reproducer, strict)
    if backends:
        job.target = Target(backends if dtypes == "float32" else once_narrowed(backends))
        job.lowerings = catalog.lowerings()
    for name in as_names(skip):
        is_listed = any(each.name == name for each in passes_inside(pipeline))
        if not is_listed and backend is not None and getattr(catalog.entries().get(name), "is_lowering", False):
            job.skipped.add(name)
        else:
            pipeline.remove(name)

    report_progress("reading the model")
    is_file = isinstance(model, str | os.PathLike)
    original = frontend.open(model, private=False)
    notes = frontend.advice(original) if not freeze_inputs else []
    steps = toward_opset(pipeline.passes, opset, original, catalog)
    edits = [each for each in steps if each.changes_interface]
    pipeline = with_passes(pipeline, [each for each in steps if not each.changes_interface])

    def verifier_before_edit(harness: Harness) -> Verifier:
        with contextlib.suppress(InputError):  # the user's inputs are for the edited model, and may not fit this one
            if (fed := verifier_for(harness, inputs, shapes, tolerance, timeout)).feeds:
                return fed
        return verifier_for(harness, None, None, tolerance, timeout)

    is_private = in_place or is_file or (verify and not edits)
    start, doubt = edited(job, edits, original, verifier_before_edit if verify else None, copy=not is_private)
    written = None if approximate or dtypes != "float32" else output

    def verifier_of(reference: Any, file: StrPath | None = None) -> Verifier:
        return verifier_for(frontend.harness(reference, file), inputs, shapes, tolerance, timeout)

    if verify:
        job.verifier = verifier_of(start.model, model if is_file and not start.changed else None)
        job.verifier.baseline.doubt = job.verifier.baseline.doubt or doubt
    pipeline, said = never_worse(job, pipeline, backends, start.model)
    notes += said
    if native is not None:
        pipeline, said = with_native_ops(job, pipeline, native, job.verifier or verifier_of(start.model))
        notes += said
    if verify:
        result, verification, skipped = job.verified(pipeline, written)
    else:
        result, verification, skipped, written = job.run(pipeline, start.model, copy=False), None, [], None
    done = Optimized(**vars(result), verification=verification, skipped=skipped, verifier=job.verifier)
    fitting = Fitting(job, backends, pipeline, approximate, budget, has_inputs=inputs is not None)
    if dtypes == "float16" or (dtypes == "auto" and fitting.needs_narrowing(done.model)):
        verifier = job.verifier or verifier_of(done.model)  # ranges must be measured, verified or not
        done = _with_fitted(done, fitting.narrowed(done.model, verifier, all_floats=dtypes == "float16"))
    elif approximate:
        done = _with_fitted(done, fitting.approximated(done.model, parse_pipeline("lower(approximate=True)", catalog)))
    if output is not None and written is None:
        write_checked(done.model, output, job.verifier)
    return dataclasses.replace(
        done,
        model=frontend.close(done.model, model, in_place=in_place),
        changed=start.changed or done.changed,
        trace=start.trace + done.trace,
        notes=notes + start.notes + done.notes,
    )


def _with_fitted(exact: Optimized, fitted: Fitted | None) -> Optimized:
    if fitted is None:
        return exact
    return dataclasses.replace(
        exact,
        model=fitted.model,
        changed=exact.changed or any(step.changed for step in fitted.trace),
        trace=exact.trace + fitted.trace,
        notes=exact.notes + fitted.notes,
        approximation_error=fitted.largest_error,
        accuracy=fitted.accuracy,
    )


def _assemble(
    passes: str | Pass | Iterable[object], edits: Sequence[Pass], catalog: Catalog, *, lower: bool
) -> Pipeline:
    if isinstance(passes, str):
        passes = parse_pipeline(passes, catalog)
    if isinstance(passes, Pipeline) and is_plain(passes):
        passes = passes.passes
    pipeline = Pipeline(passes if isinstance(passes, Iterable) else [passes])
    pipeline.passes[:0] = edits
    if lower and all(each.name != "lower" for each in passes_inside(pipeline)):
        pipeline.passes += parse_pipeline("lower", catalog).passes
    return pipeline
