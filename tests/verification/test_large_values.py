"""A rule of the user's that overflows is blamed, and one that only rounds otherwise is not."""

import pytest
import torch

import passwright as pw
from fx.programs import export
from passwright.fx import rule_from
from passwright.onnx import rule
from passwright.testing import parse_model


def naive_softmax(x, op):
    return op.Div(op.Exp(x), op.ReduceSum(op.Exp(x), axes=[-1]))


def stable_softmax(x, op):
    return naive_softmax(op.Sub(x, op.ReduceMax(x, axes=[-1])), op)


def optimised(op_type, replacement, dtype):
    @rule(op_type)
    def own(node, op):
        return replacement(node.inputs[0], op)

    model = parse_model(f"({dtype}[2,3] x) => (y) {{ small = Sin(x) y = {op_type}(small) }}")
    return pw.optimize(model, passes=[own], on_mismatch="skip")


@pytest.mark.parametrize(
    ("op_type", "replacement", "dtype", "is_right"),
    [
        ("Softmax", naive_softmax, "float", False),
        ("Softmax", naive_softmax, "double", False),
        ("Softplus", lambda x, op: op.Log(op.Add(op.Exp(x), 1.0)), "float", False),
        ("Sigmoid", lambda x, op: op.Div(op.Exp(x), op.Add(op.Exp(x), 1.0)), "float", False),
        ("Softmax", stable_softmax, "float", True),
        ("Softmax", stable_softmax, "float16", True),
        ("Sigmoid", lambda x, op: op.Reciprocal(op.Add(op.Exp(op.Neg(x)), 1.0)), "float", True),
        ("Softplus", lambda x, op: op.Add(op.Relu(x), op.Log(op.Add(op.Exp(op.Neg(op.Abs(x))), 1.0))), "float", True),
        ("Tanh", lambda x, op: op.Sub(op.Mul(op.Sigmoid(op.Mul(x, 2.0)), 2.0), 1.0), "float", True),
    ],
)
def test_an_onnx_rule_is_tried_on_large_values(op_type, replacement, dtype, is_right):
    assert [each.step for each in optimised(op_type, replacement, dtype).skipped] == ([] if is_right else ["own"])


@pytest.mark.parametrize(
    ("pattern", "replacement", "is_right"),
    [
        (lambda a: a.logsumexp(-1), lambda a: a.exp().sum(-1).log(), False),
        (lambda a: a.tanh(), lambda a: (a.exp() - (-a).exp()) / (a.exp() + (-a).exp()), False),
        (lambda a: a.tanh(), lambda a: 2 * (2 * a).sigmoid() - 1, True),
        (lambda a: a.exp() / a.exp().sum(-1, keepdim=True), lambda a: a.softmax(-1), True),
        (lambda a: a.softmax(-1).log(), lambda a: a.log_softmax(-1), True),
        (lambda a: (a / 3).sin(), lambda a: (a * (1 / 3)).sin(), True),
    ],
)
def test_a_torch_rule_is_tried_on_large_values(pattern, replacement, is_right):
    own = rule_from(pattern, replacement, name="own")
    result = pw.optimize(export(pattern, torch.ones(2, 3)), passes=[own], on_mismatch="skip")
    assert (result.changed, [each.step for each in result.skipped]) == (is_right, [] if is_right else ["own"])
