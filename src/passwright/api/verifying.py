"""`verify`, and how the other public functions verify what they write."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.api.editing import requested_edits
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.progress import report_progress
from passwright.frontend.interface import Frontend, frontend_of
from passwright.passes.catalog import Catalog
from passwright.stages.manifest import manifest_path
from passwright.verification.harness import Harness
from passwright.verification.verdict import MismatchError, Verification

if TYPE_CHECKING:
    from passwright.verification.tolerance import Tolerance
    from passwright.verification.verifier import Verifier


def verify(
    original: Any,
    other: Any,
    *,
    inputs: object = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    tolerance: Tolerance | None = None,
    timeout: float | None = None,
    custom_ops: StrPath | Iterable[StrPath] = (),
) -> Verification:
    """Compare two models on the reference runtime, and name the first value where they part.

    Either may be the manifest of a split model. `inputs` is one feed or a list of them: an `.npz` file, a mapping
    by name or a tuple by position. Without it inputs are generated, with `shapes` for those whose dynamic sizes
    matter. `timeout` is the seconds that one run of an ONNX model may take, and `custom_ops` are libraries of
    ops for onnxruntime to load.
    """
    (frontend, first, files), (other_frontend, second, other_files) = _opened(original), _opened(other)
    if other_frontend is not frontend:
        raise InputError("both models must be ONNX, or both PyTorch")
    for edit in requested_edits(Catalog(frontend.name), custom_ops=custom_ops):
        edit.run(first := frontend.clone(first))
    harness = frontend.harness(first)
    harness.files = files
    verifier = verifier_for(harness, inputs, shapes, tolerance, timeout)
    return verifier.located(verifier.judge(second, other_files), second)


def verifier_for(
    harness: Harness,
    inputs: object = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    tolerance: Tolerance | None = None,
    timeout: float | None = None,
) -> Verifier:
    from passwright.verification.verifier import Verifier

    if timeout is not None and not timeout > 0:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout}")
    harness.timeout = timeout
    return Verifier(harness, inputs, shapes, tolerance)


def write_checked(model: Any, path: StrPath | None, verifier: Verifier | None) -> None:
    """Check a form of the model that the verifier last accepted, and write it if there is a path."""

    def check(*files: Path) -> None:
        if verifier is not None and (verdict := verifier.check_copy(model, files)) is not None:
            raise MismatchError(verdict, [], ["the passes were right, but the fused or written model is not"])

    if path is None:
        check()
    else:
        report_progress(f"writing {path}")
        frontend_of(model).save(model, path, check)


def _opened(source: Any) -> tuple[Frontend, Any, list[Path]]:
    if (manifest := manifest_path(source)) is not None:
        from passwright.stages.joining import joined

        model, files = joined(manifest)
        return frontend_of(model), model, files
    frontend = frontend_of(source)
    return (
        frontend,
        frontend.open(source, private=False),
        [Path(source)] if isinstance(source, str | os.PathLike) else [],
    )
