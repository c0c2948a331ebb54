"""onnxruntime as the reference: on the CPU, with its own optimisations off."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.graph import weights
from passwright.onnx.io.writer import large_weights, skeleton, write_data

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_IN_MEMORY = 2**20
"""Weights beyond this many bytes reach the runtime through a file, which it maps."""


def session_from(model: bytes | str, *, threads: int = 0) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy every weight, for a run or two
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def session_for(model: ir.Model) -> Any:
    large = large_weights(model)
    if sum(tensor.nbytes for tensor in large.values()) <= _IN_MEMORY:
        if all(isinstance(tensor, weights.Weight | ir.Tensor) for tensor in large.values()):
            return session_from(ir.serde.serialize_model(model).SerializeToString(), threads=1)
    folder = tempfile.TemporaryDirectory(prefix="passwright-", ignore_cleanup_errors=True)
    try:
        path = Path(folder.name, "model.onnx")
        try:
            with path.with_name("weights").open("wb") as file:
                offsets = write_data(large, file)
            path.write_bytes(skeleton(model, "weights", offsets).SerializeToString())
        except OSError as error:
            raise InputError(f"cannot write a copy to verify in {tempfile.gettempdir()}: {error.strerror}") from error
        session = session_from(str(path))
    except BaseException:
        folder.cleanup()
        raise
    weakref.finalize(session, folder.cleanup)
    return session
