"""The runtime. A real one would call the vendor's compiler; this one uses the evaluator in the onnx package."""

from onnx.reference import ReferenceEvaluator

import onnx
import passwright as pw
from acme_npu import TABLE
from acme_npu.formats import Single

_OPS = pw.table(TABLE)


class Acme(pw.Backend):
    name = "acme"
    version = "1.0"
    formats = (Single(),)

    def check(self, op):
        return _OPS.check(op)

    def compile(self, piece):
        evaluator = ReferenceEvaluator(onnx.load(piece.path))
        return lambda inputs: evaluator.run(list(piece.outputs), inputs)
