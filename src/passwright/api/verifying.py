"""`verify`: compare any two models."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from passwright.api.options import VerifyOptions
from passwright.api.shipping.assessing import assess, assess_results
from passwright.api.shipping.built import edited_original, open_built
from passwright.api.shipping.packing import is_packed
from passwright.api.sourcing import with_sources
from passwright.base.errors import InputError
from passwright.base.files import StrPath, as_paths
from passwright.frontend.interface import Frontend, frontend_of
from passwright.sources.hub import model_file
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
    backend: object = None,
    max_error: float | None = None,
    metric: str | Callable[[Any, Any], float] | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    state: Mapping[str, str] | None = None,
    labels: StrPath | Sequence[Any] | None = None,
    score: str | Callable[[dict[str, Any], Any], float] | None = None,
    preprocess: str | Callable[[Any], Any] | None = None,
) -> Verification:
    """Compare two models on the reference runtime, and name the first value where they part.

    An inexact model that `optimize` or `compile` built is held to its own backend and budget instead, unless a
    `tolerance` is given, and the result is an `Assessment`. So is any ONNX model for which a `backend`, a budget,
    `ranges`, `labels` or a `score` is given, and a folder that `pack` wrote, by the results that came back in it.

    Either may be the manifest of a split model. `inputs` is one feed or a list of them: an `.npz` file, a mapping
    by name or a tuple by position. Without it inputs are generated, with `shapes` for those whose dynamic sizes
    matter. `timeout` is the seconds that one run of an ONNX model may take, and `custom_ops` are libraries of
    ops for onnxruntime to load. `trust` lets a `.pt2` file run code of its own.
    """
    shared: dict[str, Any] = {"inputs": inputs, "shapes": shapes, "timeout": timeout, "custom_ops": custom_ops}
    budget: dict[str, Any] = {
        "max_error": max_error,
        "metric": metric,
        "ranges": ranges,
        "labels": labels,
        "score": score,
    }
    options = VerifyOptions(original, backend, state=state, preprocess=preprocess, trust=trust, **shared, **budget)
    is_asked = backend is not None or any(each is not None for each in budget.values())
    if is_asked and tolerance is not None:
        raise InputError("a tolerance is for equal results, so it can't go with a backend or a budget")
    if is_packed(other):
        return assess_results(options, Path(other))
    are_whole = manifest_path(original) is None and manifest_path(other) is None
    if are_whole and frontend_of(other).name == "onnx" and frontend_of(original).name == "onnx":
        built = open_built(model_file(other))
        if is_asked or (tolerance is None and (built.promise is not None or built.is_precompiled)):
            return assess(options, built)
        if (description := built.description) is not None and (description.settings or description.graph):
            build, _ = edited_original(dataclasses.replace(options, tolerance=tolerance), built)
            assert build.verifier is not None
            return build.verifier.located(build.verifier.judge(built.model), built.model)
    elif is_asked:
        raise InputError("only an ONNX model that is not split can be held to a budget, against an ONNX original")
    options, source = with_sources(options)
    source.require_one_graph()
    original, other, inputs = options.model, model_file(other), options.inputs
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
