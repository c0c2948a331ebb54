import pytest

import passwright as pw
from passwright.testing import assert_rewrites, parse_model

rewriter = pytest.importorskip("onnxscript.rewriter")

MODEL = "(float[N,3] x) => (y) { a = Neg(x) b = Neg(a) c = Abs(b) d = Neg(c) e = Neg(d) y = Add(e, x) }"


def rules():
    def cancel(op, x):
        return op.Identity(x)

    def rectify(op, x):
        return op.Relu(x)

    right = rewriter.pattern.RewriteRule(lambda op, x: op.Neg(op.Neg(x)), cancel)
    return right, rewriter.pattern.RewriteRule(lambda op, x: op.Abs(x), rectify)


def test_each_rewrite_is_a_step():
    result = pw.optimize(parse_model(MODEL), passes=[rules()[0]])
    assert result.verification and sum(step.name == "cancel" and step.atomic for step in result.trace) == 2


def test_the_wrong_rule_of_a_set_is_blamed_and_skipped():
    result = pw.optimize(parse_model(MODEL), passes=rewriter.pattern.RewriteRuleSet(rules()), on_mismatch="skip")
    ops = [node.op_type for node in result.model.graph]
    assert [each.step for each in result.skipped] == ["rectify"] and "Abs" in ops and "Neg" not in ops


def test_onnxscripts_own_rules_see_constants_and_shapes():
    from onnxscript.rewriter.rules import common

    scaled = "(float[2,3] x) => (y) { one = Constant<value_float=1.0>() a = Mul(x, one) y = Neg(a) }"
    assert pw.optimize(parse_model(scaled), passes=[common.mul_by_1_rule]).changed
    weighted = "(float[2,2] x, float[2,2] w, float[2] b) => (y) { m = MatMul(x, w) y = Add(m, b) }"
    assert_rewrites([common.matmul_add_to_gemm_rule], weighted, ["Gemm"])
