"""Models that tempt float16, and an independent way to measure what came of them."""

import numpy as np
import onnx.inliner
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

import onnx
from passwright.testing import parse_model
from support import as_proto, normal, run


def with_weights(text, opset=18, **weights):
    """Large weights are given as arrays, and are inputs in the text."""
    model = parse_model(text, opset=opset)
    for value in [value for value in model.graph.inputs if value.name in weights]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[value.name], name=value.name)
        model.graph.initializers.add(value)
    return model


def flat(model):
    return onnx.inliner.inline_local_functions(as_proto(model))


def distance(wanted, got):
    return max(np.linalg.norm(b.astype(float) - a) / np.linalg.norm(a) for a, b in zip(wanted, got, strict=True))


def rounded_error(original, other, feed):
    """ONNX's own evaluator computes in NumPy, and so rounds each float16 value."""
    onnx.checker.check_model(as_proto(other), full_check=True)
    with np.errstate(all="ignore"):
        return distance(run(original, feed), ReferenceEvaluator(flat(other)).run(None, feed))


def wide_ops(model):
    """The op types that still give float32, other than casts."""
    graph = onnx.shape_inference.infer_shapes(flat(model)).graph
    wide = {
        v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    return [node.op_type for node in graph.node if node.output[0] in wide and node.op_type not in ("Cast", "Constant")]


def decoder_block(gain):
    """Two layers on a residual stream of about `gain`, each behind a norm that is written out."""
    layer = """q{n} = Pow(h{n}, two) m{n} = ReduceMean(q{n}, last) e{n} = Add(m{n}, eps) r{n} = Sqrt(e{n})
        i{n} = Reciprocal(r{n}) n{n} = Mul(h{n}, i{n}) a{n} = MatMul(n{n}, w{n}) b{n} = Relu(a{n})
        h{next} = Add(h{n}, b{n})"""
    return with_weights(
        f"""(float[4,32] h0, float[32,32] w0, float[32,32] w1, float[32] g) => (float[4,32] y)
        <float two = {{2}}, float eps = {{1e-6}}, int64[1] last = {{-1}}> {{
        {layer.format(n=0, next=1)} {layer.format(n=1, next=2)} y = LayerNormalization(h2, g) }}""",
        w0=normal(32, 32, seed=1) * np.float32(gain / 6),
        w1=normal(32, 32, seed=2) * np.float32(gain / 6),
        g=normal(32, seed=3),
    )
