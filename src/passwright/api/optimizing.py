"""`optimize`: run a pipeline, verify what comes out, and find the culprit if it is wrong."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from passwright.backends.targets import backends_from
from passwright.base.errors import InputError
from passwright.base.files import StrPath, check_folder
from passwright.base.wording import as_names
from passwright.frontend.interface import Frontend, frontend_of
from passwright.passes.base import Pass
from passwright.passes.catalog import Catalog
from passwright.passes.context import Context
from passwright.passes.instrument import Instrument
from passwright.passes.pipeline import (
    Pipeline,
    Result,
    is_plain,
    parse_pipeline,
    passes_inside,
    run_pipeline,
    with_passes,
)
from passwright.passes.rules import Rule
from passwright.planning.assign import Target

if TYPE_CHECKING:
    from passwright.verification.blame import Culprit
    from passwright.verification.tolerance import Tolerance
    from passwright.verification.verifier import Verification, Verifier

_CULPRITS_SOUGHT = 2
"""When the run fails anyway, further culprits are not worth the wait."""


@dataclass(frozen=True)
class Optimized(Result):
    """What `optimize` gives back."""

    verification: Verification | None = None
    """None if verification was turned off."""
    skipped: list[Culprit] = field(default_factory=list)
    """The steps that were left out because they changed the results."""
    approximation_error: float | None = None
    """The largest absolute error in any output, if approximations were made and verification ran."""
    verifier: Verifier | None = field(default=None, repr=False, compare=False)
    """It holds the original's results, and can `judge` further models against them."""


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
) -> Optimized:
    """Run passes on a copy of the model, and check that its results are unchanged.

    `passes` is pipeline text or passes, less those named in `skip`; `plugins` add names to the text.
    With a `backend`, refused nodes are rewritten into ops that it takes, inexactly only if `approximate`.
    `opset`, `freeze_inputs`, `fix_shapes` and `outputs` prepare an ONNX model first.
    `inputs`, `shapes` and `tolerance` are as for `verify`. A mismatch raises a `MismatchError` or, with
    `on_mismatch="skip"`, leaves out the guilty steps; either way `reproducer` names a folder to write.
    With `in_place` the model given becomes the result, which spares a copy.
    """
    if on_mismatch not in ("fail", "skip"):
        raise InputError(f"on_mismatch must be 'fail' or 'skip', not {on_mismatch!r}")
    if approximate and backend is None:
        raise InputError("approximations are made only toward a backend; name one")
    frontend = frontend_of(model)
    catalog = Catalog(frontend.name, plugins)
    preparations = {
        "keep_outputs": None if outputs is None else {"names": as_names(outputs)},
        "fix_shapes": {"shapes": {name: tuple(dims) for name, dims in fix_shapes.items()}} if fix_shapes else None,
        "freeze_inputs": {} if freeze_inputs else None,
        "upgrade_opset": None if opset is None else {"version": opset},
    }
    pipeline = _assemble(passes, preparations, catalog, lower=backend is not None)
    for name in as_names(skip):
        pipeline.remove(name)
    job = _Job(
        frontend,
        None if backend is None else Target(backends_from(backend)),
        tuple(instruments),
        [] if backend is None else catalog.lowerings(),
    )

    original, owned = frontend.open(model, private=False), in_place or isinstance(model, str | os.PathLike)
    notes = frontend.advice(original) if not freeze_inputs else []
    redefining = Pipeline(each for each in pipeline.passes if each.changes_interface)
    start = job.run(redefining, original, copy=not owned and (bool(redefining.passes) or not verify))
    pipeline = with_passes(pipeline, [each for each in pipeline.passes if not each.changes_interface])
    verifier = None
    if verify:
        from passwright.verification.verifier import Verifier

        verifier = Verifier(frontend.harness(start.model), inputs, shapes, tolerance)
        done = job.verified(pipeline, verifier, on_mismatch, reproducer)
    else:
        done = Optimized(**vars(job.run(pipeline, start.model, copy=False)))
    if approximate:
        done = job.approximated(done, parse_pipeline("lower(approximate=True)", catalog), verifier)
    return dataclasses.replace(
        done,
        model=frontend.close(done.model, model, in_place=in_place),
        changed=start.changed or done.changed,
        trace=start.trace + done.trace,
        notes=notes + start.notes + done.notes,
        verifier=verifier,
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


@dataclass(frozen=True)
class _Job:
    frontend: Frontend
    target: Target | None
    instruments: tuple[Instrument, ...]
    lowerings: list[Rule]

    def run(self, pipeline: Pipeline, model: Any, *, copy: bool = True, under: Instrument | None = None) -> Result:
        """A run `under` an instrument is a rehearsal, in which the user's own may veto but see nothing."""
        instruments = self.instruments if under is None else [_Vetoes(self.instruments), under]
        context = Context(self.frontend, instruments, self.target, self.lowerings)
        return run_pipeline(pipeline, self.frontend.clone(model) if copy else model, context)

    def verified(self, pipeline: Pipeline, verifier: Verifier, on_mismatch: str, folder: StrPath | None) -> Optimized:
        from passwright.verification import reproducer
        from passwright.verification.blame import CulpritSearch, MismatchError

        if folder is not None:
            check_folder(folder)
        original = verifier.harness.model
        result = self.run(pipeline, original)
        verdict = verifier.judge(result.model)
        if verdict.outcome != "different":
            return Optimized(**vars(result), verification=verdict)

        search = CulpritSearch(verifier, lambda veto: self.run(pipeline, original, under=veto))
        found = search.run(result, verdict, None if on_mismatch == "skip" else _CULPRITS_SOUGHT)
        notes = []
        if folder is not None and found.findings:
            try:
                reproducer.write_reproducer(folder, found.findings[0], verifier, self._rehearsed, self.frontend.save)
            except InputError as error:  # the culprit matters more than the folder
                notes.append(f"no reproducer was written: {error}")
        culprits = [finding.culprit for finding in found.findings]
        if on_mismatch == "fail" or found.verification.outcome == "different":
            raise MismatchError(verdict, culprits, notes)
        found.result.notes.extend(notes)
        return Optimized(**vars(found.result), verification=found.verification, skipped=culprits)

    def _rehearsed(self, pipeline: Pipeline, model: Any) -> Any:
        return self.run(pipeline, model, under=Instrument()).model

    def approximated(self, exact: Optimized, lowering: Pipeline, verifier: Verifier | None) -> Optimized:
        """Approximations come last, so that all before them is verified, and their error stands alone."""
        rough = self.run(lowering, exact.model, copy=False)
        if not rough.changed:
            return exact
        error = verifier.measure(rough.model) if verifier else None
        size = "was not measured" if error is None else f"in the outputs is up to {error:.3g}"
        return dataclasses.replace(
            exact,
            model=rough.model,
            changed=True,
            trace=exact.trace + rough.trace,
            notes=[*exact.notes, f"approximations were made, and their error {size}"],
            approximation_error=error,
        )


class _Vetoes(Instrument):
    def __init__(self, instruments: Sequence[Instrument]) -> None:
        self._instruments = instruments

    def allow(self, step: Any) -> bool:
        return all(instrument.allow(step) for instrument in self._instruments)
