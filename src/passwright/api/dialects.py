"""Registers the two IRs, and other libraries' rules. Each is imported only when it turns up."""

from typing import Any

from passwright.base.errors import missing_extra
from passwright.passes.base import FOREIGN_PASSES, Pass
from passwright.passes.dialect import DIALECTS, Dialect, Registration


def register_dialects() -> None:
    onnx_types = (("onnx", "ModelProto"), ("onnx_ml_pb2", "ModelProto"), ("onnx_ir", "Model"))
    DIALECTS["onnx"] = Registration(_onnx, "", onnx_types)
    DIALECTS["fx"] = Registration(_fx, ".pt2", (("torch", "GraphModule"), ("torch", "ExportedProgram")))
    FOREIGN_PASSES["onnxscript", "RewriteRule"] = FOREIGN_PASSES["onnxscript", "RewriteRuleSet"] = _onnxscript


def _onnxscript(given: Any) -> Pass:
    from passwright.onnx.rewriting.onnxscript_rules import adopted

    return adopted(given)


def _onnx() -> Dialect:
    from passwright.onnx.frontend.dialect import DIALECT

    return DIALECT


def _fx() -> Dialect:
    try:
        from passwright.fx.frontend.dialect import DIALECT
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise missing_extra("a PyTorch program", "torch") from error
    return DIALECT
