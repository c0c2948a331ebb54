"""`verify`: compare any two models."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from passwright.base.errors import InputError
from passwright.base.files import StrPath, as_paths
from passwright.frontend.interface import Frontend, frontend_of
from passwright.stages.manifest import manifest_path
from passwright.verification.inputs.feeds import read_feeds
from passwright.verification.tolerance import Tolerance
from passwright.verification.verdict import Verification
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
    trust: bool = False,
) -> Verification:
    """Compare two models on the reference runtime, and name the first value where they part.

    Either may be the manifest of a split model. `inputs` is one feed or a list of them: an `.npz` file, a mapping
    by name or a tuple by position. Without it inputs are generated, with `shapes` for those whose dynamic sizes
    matter. `timeout` is the seconds that one run of an ONNX model may take, and `custom_ops` are libraries of
    ops for onnxruntime to load. `trust` lets a `.pt2` file run code of its own.
    """
    (frontend, first, files), (other_frontend, second, other_files) = _opened(original, trust), _opened(other, trust)
    if other_frontend is not frontend:
        raise InputError("both models must be ONNX, or both PyTorch")
    if libraries := as_paths(custom_ops):
        if frontend.name != "onnx":
            raise InputError("custom ops are for ONNX models only")
        from passwright.onnx.editing.storage import UseCustomOps

        UseCustomOps(libraries).run(first := frontend.clone(first))
    harness = frontend.harness(first)
    harness.files = [file.absolute() for file in files]
    verifier = Verifier(harness, read_feeds(inputs, harness), shapes, tolerance, timeout)
    verdict = verifier.judge(second, other_files)
    if verdict and inputs is None and not shapes:
        verifier, verdict = verifier.at_edges_of(second) or (verifier, verdict)
    return verifier.located(verdict, second)


def _opened(source: Any, trust: bool) -> tuple[Frontend, Any, list[Path]]:
    if (manifest := manifest_path(source)) is not None:
        from passwright.stages.joining import joined

        model, files = joined(manifest)
        return frontend_of(model), model, files
    frontend = frontend_of(source)
    return (
        frontend,
        frontend.open(source, private=False, trust=trust),
        [Path(source)] if isinstance(source, str | os.PathLike) else [],
    )
