"""Converting a partition to what a backend takes: an ONNX model, and arrays."""

from typing import Any, cast

from passwright.backends.base import Backend
from passwright.backends.onnxruntime import OnnxRuntime
from passwright.verification.harness import Compiled, Harness, Members, Values


class Handover:
    """For an ONNX model, which needs no conversion. Its fallback is onnxruntime."""

    trials = 1000
    """How many trials may go into finding the faults of one partition. If it still fails, it is given up whole."""

    def __init__(self, harness: Harness) -> None:
        self.harness, self.view = harness, harness.view
        self.fallback: Backend | None = OnnxRuntime() if self.view.ir == "onnx" else None
        """None where the fallback is the reference itself."""

    def piece(self, members: Members, values: Values) -> Any:
        """The group as an ONNX model, with the same names at its edges. Raise a `Failure` if ONNX can't say it."""
        return cast(Any, self.harness).piece(members, values)

    def arrays(self, values: Values) -> Values:
        """The values as a piece takes and gives them."""
        return values

    def adapted(self, members: Members, compiled: Compiled) -> Compiled:
        """Make a compiled piece take and give the IR's own types."""
        return compiled
