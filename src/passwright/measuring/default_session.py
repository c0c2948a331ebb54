"""onnxruntime as a user loads it. Its optimisations may round the inputs of a quantised layer further."""

from collections.abc import Sequence

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.verification.harness import Compiled


class DefaultSession(Backend):
    name = "onnxruntime"

    def __init__(self, libraries: Sequence[str]) -> None:
        """`libraries` hold the model's custom ops."""
        self.libraries = libraries

    def compile(self, piece: Piece) -> Compiled:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for library in self.libraries:
            options.register_custom_ops_library(library)
        session = onnxruntime.InferenceSession(piece.path, options, providers=["CPUExecutionProvider"])
        return lambda feed: session.run(list(piece.outputs), feed)
