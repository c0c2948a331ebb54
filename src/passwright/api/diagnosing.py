"""`diagnose`: rank a model's nodes by the error that each adds on a backend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from passwright.api.fitting import Fitting, checked_precision
from passwright.api.job import Job
from passwright.api.optimizing import optimize
from passwright.backends.targets import backends_from
from passwright.base.errors import InputError
from passwright.frontend.interface import frontend_of
from passwright.passes.base import Pass
from passwright.passes.pipeline import Pipeline

if TYPE_CHECKING:
    from passwright.verification.diagnosis import Diagnosis


def diagnose(
    model: Any,
    backend: object = None,
    *,
    precision: Literal["auto", "float16"] | None = None,
    passes: str | Pass | Iterable[object] = "default",
    fix_shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: object = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranked: int = 20,
) -> Diagnosis:
    """Run an ONNX model on a backend, in the dtypes that it needs but without repairs, and say where it goes wrong.

    Without a backend, or with a `precision` of "float16", all that can be is computed in float16. The exact `passes`
    run first, as many compilers fail without them. `ranked` is how many nodes to rank; the rest is as for `optimize`.
    """
    frontend, backends = frontend_of(model), [] if backend is None else backends_from(backend)
    if frontend.name != "onnx":
        raise InputError("diagnose is for ONNX models only")
    if ranked < 1:
        raise InputError(f"the number of nodes to rank must be at least 1, not {ranked}")
    from passwright.fitting.diagnosing import diagnosis

    all_floats = checked_precision(precision, None, "onnx", has_backend=True) == "float16" or not backends
    opened = frontend.open(model, private=False)
    exact = optimize(opened, passes=passes, fix_shapes=fix_shapes, inputs=inputs, shapes=shapes)
    assert exact.verifier is not None
    fitting = Fitting(Job(frontend, (), "fail", None, False), backends, Pipeline([]), False, 0, inputs is not None)
    notes = ["it was measured on generated inputs; pass real ones with --inputs"] * (inputs is None)
    return diagnosis(fitting.workshop(exact.model, exact.verifier, all_floats=all_floats), ranked, notes)
