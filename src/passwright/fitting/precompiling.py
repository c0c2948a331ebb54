"""A model that holds the code which its backend compiled it to, and so loads without compiling."""

import onnx_ir as ir

import onnx
from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.onnx.io import reader


def precompiled(model: ir.Model, runtime: Backend) -> ir.Model:
    report_progress(f"compiling for {runtime.name}")
    with on_disk(model) as piece:
        path = piece.path.with_name("compiled.onnx")
        try:
            runtime.call_in_child(trials.precompile, piece, path)
        except Failure as failure:
            raise InputError(f"{runtime.name} can't precompile the model: {failure.detail}") from failure
        if not path.exists():
            raise InputError(f"{runtime.name} can't precompile the model: it compiles no part of it")
        return reader.from_proto(onnx.load(path))  # the folder goes, so nothing may stay on disk
