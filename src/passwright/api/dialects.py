"""Registers the two IRs. Each is imported only when one of its models turns up."""

from passwright.base.errors import missing_extra
from passwright.passes.dialect import DIALECTS, Dialect, Registration


def register_dialects() -> None:
    onnx_types = (("onnx", "ModelProto"), ("onnx_ml_pb2", "ModelProto"), ("onnx_ir", "Model"))
    DIALECTS["onnx"] = Registration(_onnx, "", onnx_types)
    DIALECTS["fx"] = Registration(_fx, ".pt2", (("torch", "GraphModule"), ("torch", "ExportedProgram")))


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
