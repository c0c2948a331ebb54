"""Qualcomm's NPU, through the plug-in provider `onnxruntime-qnn`. On x86 Linux that brings an emulator."""

from collections.abc import Mapping, Sequence
from typing import Any

from passwright.backends.piece import Piece
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.base.errors import missing_extra
from passwright.passes.rules import Rule
from passwright.planning.support import Verdict
from passwright.planning.tables.table import Constraints
from passwright.planning.view import Op
from passwright.verification.tolerance import DEFAULT_RTOL, Tolerance

_STATIC = Constraints(static_shapes=True)
_SMALLEST_MODEL = '<ir_version: 8, opset_import: ["" : 17]> idle (float[1] x) => (float[1] y) { y = Relu(x) }'
_idle_sessions: dict[str, Any] = {}


class Qnn(OnnxRuntime):
    """The `options` are the provider's own, such as `soc_model=87`."""

    precision = "float16"
    compiles_to_answer = True
    tolerance = Tolerance(DEFAULT_RTOL["float16"])

    def __init__(self, **options: Any) -> None:
        try:
            import onnxruntime_qnn as plugin
        except ImportError:
            raise missing_extra("the backend 'qnn'", "qnn") from None
        if "backend_type" not in options:
            options = {"backend_path": plugin.get_qnn_htp_path()} | options
        super().__init__(plugin.EP_NAME, library=plugin.get_library_path(), **options)
        self.version = f"{self.version} {plugin.__version__}"

    def check(self, op: Op) -> Verdict:
        problem = _STATIC.broken_by(op)
        return Verdict(False, f"{op.type}: {problem}") if problem else super().check(op)

    def native_fusions(self) -> Mapping[str, Sequence[Rule]]:
        """Its compiler finds the patterns by itself, and the emulator's times say nothing about a device."""
        return {}

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """The compiler is unloaded with the last session, and loading it takes six times as long as a question."""
        if self.cache_identity() not in _idle_sessions:
            import onnx.parser

            model = onnx.parser.parse_model(_SMALLEST_MODEL).SerializeToString()
            _idle_sessions[self.cache_identity()] = self.session(model, self.settings(optimize=False))
        return super().refusals(piece)
