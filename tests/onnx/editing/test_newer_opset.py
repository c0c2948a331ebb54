"""Raising a model's opset no further than the installed onnxruntime loads. The oldest one shows most here."""

import numpy as np
import pytest

import onnx
import passwright as pw
from passwright.testing import parse_model
from support import as_proto, normal, session


def test_a_quantised_rms_norm_loads():
    text = """(float[4,16] x) => (y) <float tiny = {1e-6}> { s = Mul(x, x) m = ReduceMean<axes=[-1]>(s)
        a = Add(m, tiny) r = Sqrt(a) n = Div(x, r) t = Transpose(x) y = MatMul(n, t) }"""
    model, x = as_proto(parse_model(text, opset=17)), normal(4, 16)
    result = pw.optimize(model, precision="int8", inputs={"x": x}, max_error=0.1)
    want, got = (session(each).run(None, {"x": x})[0] for each in (model, result.model))
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


def test_an_opset_that_the_runtime_lacks_is_refused_unless_nothing_is_checked():
    model, newest = parse_model("(float[2] x) => (y) { y = Relu(x) }"), onnx.defs.onnx_opset_version()
    unchecked = as_proto(pw.optimize(model, opset=newest, verify=False).model)
    try:
        session(unchecked)
    except Exception:
        with pytest.raises(pw.InputError, match="onnxruntime loads opsets up to"):
            pw.optimize(model, opset=newest)
    else:
        assert pw.optimize(model, opset=newest).verification.outcome == "equal"
