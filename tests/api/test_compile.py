import pytest
import torch

import onnx
import passwright as pw
from fx.programs import export
from passwright.onnx.rewriting.patterns import rule
from passwright.testing import parse_model
from support import as_proto, assert_same_results, normal

MODEL = "(float[N,3] x) => (y) { a = Relu(x) i = Identity(a) n = Neg(i) e = Erf(n) y = Relu(e) }"
NPU = pw.ops("Relu", "Mul").named("npu")


def test_it_optimises_for_the_backend_and_fuses():
    original = as_proto(parse_model(MODEL))
    result = pw.compile(original, NPU, inputs={"x": normal(2, 3)}, approximate=False)
    assert isinstance(result.model, onnx.ModelProto) and result.verification
    assert [node.domain for node in result.model.graph.node].count("passwright.npu") == len(result.plan.partitions) == 2
    assert_same_results(original, result.model, {"x": normal(5, 3)})


def test_it_takes_the_options_of_partition_and_of_optimize():
    assert len(pw.compile(parse_model(MODEL), NPU, exclude="y", verify=False).plan.partitions) == 1
    with pytest.raises(pw.CoverageError):
        pw.compile(parse_model(MODEL), NPU, require_all=True)
    with pytest.raises(pw.MismatchError, match="wrong"):
        pw.compile(parse_model(MODEL), NPU, passes=[rule("Neg")(wrong)])


def wrong(node, op):
    return node.inputs[0]


def test_a_pytorch_program():
    x = torch.randn(2, 3)
    result = pw.compile(export(lambda x: (-x.relu()).relu() + 1, x), pw.ops("relu", "mul", "add"))
    assert len(result.plan.partitions) == 1 and result.verification
    torch.testing.assert_close(result.model.module()(x), torch.ones(2, 3))


def test_the_next_step_names_an_approximation_that_would_mend_the_cut():
    model = parse_model("(float[4,8] x) => (y) { a = Sigmoid(x) b = Erf(a) y = Sigmoid(b) }")
    feed = {"x": normal(4, 8)}
    assert pw.compile(model, "nnapi", inputs=feed).outcome.next_step.startswith("--approximate may replace Erf")
    assert pw.compile(model, "nnapi", inputs=feed, approximate=True).outcome.level == "pass"
