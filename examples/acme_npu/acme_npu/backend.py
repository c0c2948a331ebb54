"""The runtime. A real one would call the vendor's compiler; this one uses the evaluator in the onnx package."""

from onnx.reference import ReferenceEvaluator

import onnx
import passwright as pw
from acme_npu import TABLE
from acme_npu.formats import BFloat16

_OPS = pw.table(TABLE)
_ANY_DTYPE = pw.ops("Abs", "Add", "Cast", "Div", "MatMul", "Mul", "Relu")


class Acme(pw.Backend):
    name = "acme"
    version = "1.0"

    def check(self, op):
        return _OPS.check(op)

    def compile(self, piece):
        evaluator = ReferenceEvaluator(onnx.load(piece.path))
        return lambda inputs: evaluator.run(list(piece.outputs), inputs)


class AcmeLite(Acme):
    """The smaller chip, which takes the same ops, but only in bfloat16."""

    name = "acme_lite"
    formats = (BFloat16(),)

    def check(self, op):
        return (_ANY_DTYPE & ~pw.dtypes("float32")).check(op)
