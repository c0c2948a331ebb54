"""`optimize`: run a pipeline, verify what comes out, and find the culprit if it is wrong."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from passwright.api.fitting import Fitted, Fitting, checked_precision, once_narrowed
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
) -> Optimized:
    """Run passes on a copy of the model, and check that its results are unchanged.

    `passes` is pipeline text or passes, less those named in `skip`; `plugins` add names to the text.
    With a `backend`, refused nodes are rewritten into ops that it takes, inexactly only if `approximate`.
    `opset`, `freeze_inputs`, `fix_shapes` and `outputs` prepare an ONNX model first.
    `inputs`, `shapes`, `tolerance` and `timeout` are as for `verify`.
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
    preparations = {
        "keep_outputs": None if outputs is None else {"names": as_names(outputs)},
        "fix_shapes": {"shapes": {name: tuple(dims) for name, dims in fix_shapes.items()}} if fix_shapes else None,
        "freeze_inputs": {} if freeze_inputs else None,
        "upgrade_opset": None if opset is None else {"version": opset},
    }
    pipeline = _assemble(passes, preparations, catalog, lower=backend is not None)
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
    editing = Pipeline(each for each in pipeline.passes if each.changes_interface)
    start = job.run(editing, original, copy=not (in_place or is_file) and (bool(editing.passes) or not verify))
    pipeline = with_passes(pipeline, [each for each in pipeline.passes if not each.changes_interface])
    written = None if approximate or dtypes != "float32" else output

    def verifier_of(reference: Any, file: StrPath | None = None) -> Verifier:
        return verifier_for(frontend.harness(reference, file), inputs, shapes, tolerance, timeout)

    if verify:
        job.verifier = verifier_of(start.model, model if is_file and not start.changed else None)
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
    passes: str | Pass | Iterable[object], preparations: Mapping[str, Any], catalog: Catalog, *, lower: bool
) -> Pipeline:
    if isinstance(passes, str):
        passes = parse_pipeline(passes, catalog)
    if isinstance(passes, Pipeline) and is_plain(passes):
        passes = passes.passes
    pipeline = Pipeline(passes if isinstance(passes, Iterable) else [passes])
    for name, options in reversed(list(preparations.items())):
        if options is not None:
            kind: Any = catalog.entries().get(name)
            if kind is None:
                raise InputError(f"'{name}' is for ONNX models only")
            pipeline.passes.insert(0, kind(**options))
    if lower and all(each.name != "lower" for each in passes_inside(pipeline)):
        pipeline.passes += parse_pipeline("lower", catalog).passes
    return pipeline
