import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from passwright.instruments import Checks
from passwright.testing import parse_model
from random_graphs import graphs
from support import NNAPI_OPS, assert_same_results, normal, op_types

UNARY = [
    *"Abs Neg Relu Sigmoid Tanh LeakyRelu Softplus Softmax Elu HardSwish Softsign Cos Selu".split(),  # noqa: SIM905
    "{1} = LayerNormalization({0}, w, w)",
    "{1} = Gather<axis=1>({0}, order)",
    "{1} = Pad({0}, pads)",
    "{1} = Pow({0}, two)",
    "{1}a = Abs({0}) {1}b = Add({1}a, two) {1} = Reciprocal({1}b)",
    "{1}a = ReduceSum({0}, last) {1}b = Shape({0}) {1} = Expand({1}a, {1}b)",
    "{1}a, {1}b = Split<axis=1, num_outputs=2>({0}) {1} = Tile({1}b, twice)",
]
LISTED = """Abs Add Cast Clip Concat ConstantOfShape Div Exp Expand Gather HardSigmoid Less Log MatMul Max Min Mul Neg
    Pad Pow PRelu Reciprocal ReduceMax ReduceMean ReduceSum Relu Reshape Shape Sigmoid Sin Slice Softmax Split Sqrt
    Squeeze Sub Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905


def count(model, backend):
    return len(pw.partition(model, backend).partitions)


@settings(max_examples=70)
@given(graphs(10, UNARY), st.sets(st.sampled_from(LISTED), max_size=20))
def test_any_table(model, missing):
    backend = pw.ops(*set(LISTED) - missing)
    unlowered = pw.optimize(model, backend=backend, skip="lower", verify=False).model
    lowered = pw.optimize(model, backend=backend, verify=False, instruments=[Checks()]).model
    plan = pw.partition(lowered, backend)
    assert len(plan.partitions) <= min(count(unlowered, backend), max(1, count(model, backend)))
    assert {node.op_type for partition in plan.partitions for node in partition.nodes} <= set(LISTED) - missing
    assert_same_results(model, pw.fuse(lowered, plan), {"x": normal(3, 4)})
    assert not pw.optimize(lowered, backend=backend, verify=False).changed


def test_lowerings_chain_until_the_table_takes_them():
    model = parse_model("(float[4] x) => (y) { a = Tanh(x) b = Abs(a) y = Tanh(b) }")
    result = pw.optimize(model, backend=pw.ops("Tanh", "Min", "Div"))
    assert set(op_types(result.model)) == {"Tanh", "Min", "Div"}
    assert [(step.name, step.node) for step in result.trace if step.node][:1] == [("abs_as_max", "b")]


def test_a_lowering_is_kept_only_where_the_plan_gets_better():
    model = parse_model(
        "(float[4] x) => (y) { a = Neg(x) b = Tanh(a) c = Neg(b) d = Tanh(c) e = Neg(d) f = Erf(e) y = Tanh(f) }"
    )
    lowered = pw.optimize(model, backend=pw.ops("Tanh", "Mul")).model
    assert op_types(lowered) == ["Neg", "Tanh", "Mul", "Tanh", "Neg", "Erf", "Tanh"]


def test_a_lowering_that_rounds_holds_back_before_a_step_function():
    text = "(float[4] x) => (y) {{ a = Exp(x) s = Sigmoid(a) y = {}(s) }}"
    backend = ~pw.ops("Sigmoid")
    for last, partitions in (("Sin", 1), ("Round", 2)):
        assert count(pw.optimize(parse_model(text.format(last)), backend=backend).model, backend) == partitions


def test_softplus_stays_positive_far_below_zero():
    model = parse_model("(float[3] x) => (y) { a = Neg(x) s = Softplus(a) y = Log(s) }")
    lowered = pw.optimize(model, backend=~pw.ops("Softplus")).model
    assert "Softplus" not in op_types(lowered)
    assert_same_results(model, lowered, {"x": np.array([10, 20, 60], np.float32)})


def test_no_refused_op_is_made_out_of_supported_ones():
    model = parse_model("(float[2,2] x) => (y) { m = MatMul(x, x) y = Add(m, x) }")
    assert op_types(pw.optimize(model).model) == ["Gemm"]
    assert op_types(pw.optimize(model, backend=pw.ops("MatMul", "Add")).model) == ["MatMul", "Add"]


def test_shape_arithmetic_moves_up_front():
    model = parse_model("""(float[B,S,4] x) => (y) <int64[2] rows = {-1, 4}, int64[1] two = {2}> {
        f = Reshape(x, rows) t = Tanh(f) n = Shape<end=1>(t) s = Concat<axis=0>(two, n, two) y = Reshape(t, s) }""")
    backend = pw.ops("Reshape", "Tanh", "Concat", "Mul")
    result = pw.optimize(model, passes=[], backend=backend)
    assert (count(model, backend), count(result.model, backend)) == (2, 1)
    assert result.verification


def test_constraints_steer_the_search(tmp_path):
    (table := tmp_path / "npu.toml").write_text('ops = ["Conv", "Relu", "Reshape"]\n[op.Conv]\nranks = [4]')
    model = parse_model("(float[N,1,5] x) => (y) <float[1,1,2] w = {1, -2}> { a = Relu(x) c = Conv(a, w) y = Relu(c) }")
    assert op_types(pw.optimize(model, backend=table).model) == ["Relu", "Reshape", "Conv", "Reshape", "Relu"]


@pytest.mark.parametrize(
    ("node", "listed", "bound"),
    [
        ("Erf(a)", ["Tanh"], 4e-4),
        ("Erf(a)", ["Sigmoid", "Sub"], 4e-4),
        ("Sigmoid(a)", ["Tanh"], 1e-6),
        ("Where(c, a, x)", ["Cast", "Sub"], 1e-6),
    ],
)
def test_approximations_are_opt_in_and_measured(node, listed, bound):
    model = parse_model(f"(float[64] x, bool[64] c) => (y) {{ a = Add(x, x) b = {node} y = Sin(b) }}")
    backend = pw.ops("Add", "Mul", "Sin", *listed)
    assert count(pw.optimize(model, backend=backend).model, backend) == 2
    result = pw.optimize(model, backend=backend, approximate=True, ranges={"x": (-4, 4)})
    assert count(result.model, backend) == 1
    largest = pw.verify(model, result.model, tolerance=pw.Tolerance(0, 1)).largest_difference
    assert (1e-5 if "Erf" in node else 0) <= largest <= bound
    assert (result.accuracy.measured_on, result.accuracy.error <= 10 * bound) == ("the reference", True)


def test_the_standards_own_body_lowers_attention():
    text = "(float[B,2,S,4] x) => (y) { q = Tanh(x) a = Attention<is_causal=1>(q, x, x) y = Tanh(a) }"
    result = pw.optimize(parse_model(text, opset=23), backend=~pw.ops("Attention"))
    assert "Attention" not in op_types(result.model)
    assert result.verification


def test_the_optimiser_does_not_move_shape_arithmetic_back():
    model = parse_model("""(float[B,S] x) => (y) <int64[1] flat = {-1}> {
        f = Reshape(x, flat) t = Tanh(f) n = Shape(t) c = Cast<to=1>(n) y = Mul(t, c) }""")
    lowered = pw.optimize(model, backend=NNAPI_OPS).model
    assert count(lowered, NNAPI_OPS) == 1
    assert not pw.optimize(lowered, backend=NNAPI_OPS).changed
