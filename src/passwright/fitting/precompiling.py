"""A model that holds the code which its backend compiled it to, and so loads without compiling."""

import onnx_ir as ir

import onnx
from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.fitting.device import Device
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.io import reader
from passwright.verification.budget import Accuracy, checked_budget, over_budget, relative_error
from passwright.verification.verifier import Verifier


def precompile(model: ir.Model, backend: Backend, verifier: Verifier | None, max_error: float | None) -> ir.Model:
    """The reference can't run the result, so it is held to the budget on the backend."""
    try:
        result = _compiled(model, backend)
        if verifier is not None and (count := verifier.baseline.ordinary):
            assert isinstance(verifier.harness, OnnxHarness)
            report_progress("running the precompiled model")
            outputs = Device([backend], verifier.harness).run(result, verifier.feeds[:count]).outputs
            accuracy = Accuracy(
                relative_error(verifier.baseline.expected, outputs), checked_budget(max_error), backend.name, False
            )
            if accuracy.error > accuracy.max_error:
                raise over_budget(accuracy)
    except Failure as failure:
        raise InputError(f"{backend.name} can't precompile the model: {failure.detail}") from failure
    return result


def _compiled(model: ir.Model, backend: Backend) -> ir.Model:
    report_progress(f"compiling for {backend.name}")
    with on_disk(model) as piece:
        backend.call_in_child(trials.precompile, piece, path := piece.path.with_name("compiled.onnx"))
        if not path.exists():
            raise Failure("refused", "it compiles no part of it")
        return reader.from_proto(onnx.load(path))  # the folder goes, so nothing may stay on disk
