"""Faults that random inputs miss, and originals that would blind, hang or crash a verifier."""

import numpy as np
import pytest

import onnx
import passwright as pw
from passwright.onnx import rule
from passwright.testing import parse_model
from support import NNAPI_OPS, assert_same_results, command, needs, normal, op_types, saved, weighty_model


def dropping(op_type, position=0):
    @rule(op_type)
    def dropped(node, op):
        return node.inputs[position]

    return dropped


@pytest.mark.parametrize(
    ("op_type", "position", "body"),
    [
        ("Clip", 0, "y = Clip(x, low, high)"),
        ("Max", 0, "y = Max(x, low)"),
        ("Min", 0, "a = Tanh(x) b = Min(a, high) y = Neg(b)"),
        ("Where", 2, "c = Greater(x, high) y = Where(c, low, x)"),
    ],
)
def test_a_dropped_bound_is_seen_where_random_inputs_never_reach_it(op_type, position, body):
    model = parse_model(f"(float[6] x) => (y) <float low = {{-700}}, float high = {{900}}> {{ {body} }}")
    with pytest.raises(pw.MismatchError) as caught:
        pw.optimize(model, passes=[dropping(op_type, position)])
    assert caught.value.culprits[0].step == "dropped"


def test_a_rewrite_that_is_wrong_twice_at_one_node_is_named_once():
    @rule("Sub")
    def swapped(node, op):
        swaps = node.metadata_props.get("swaps", "")
        if len(swaps) == 2:
            return None
        result = op.copy(node, *node.inputs[::-1])
        result.producer().metadata_props["swaps"] = swaps + "x"
        return result

    model = parse_model("(float[6] x) => (y) { a = Sin(x) b = Cos(x) [gap] y = Sub(a, b) }")
    result = pw.optimize(model, passes=[swapped], on_mismatch="skip")
    assert [(each.step, each.node) for each in result.skipped] == [("swapped", "gap")]


def test_the_verdict_names_a_bound_that_nothing_reached():
    model = parse_model("(float[6] x) => (y) <float high = {9}> { a = Tanh(x) y = Min(a, high) }")
    verdict = pw.verify(model, model)
    assert verdict
    assert "never exercised" in str(verdict)
    assert len(verdict.untested) == 1


@pytest.mark.parametrize("inside_a_branch", [False, True])
def test_float16_is_rounded_after_every_node(inside_a_branch):
    square = "s = Mul(h, h) r = Sqrt(s)"
    if inside_a_branch:
        square = f"""r = If(go) <then_branch = t () => (float16[2] r) {{ {square} }},
            else_branch = e () => (float16[2] q) {{ q = Abs(h) }}>""".replace("r = If", "picked = If")
    last = "picked" if inside_a_branch else "r"
    narrow = f"(float[2] x) => (y) <bool go = {{1}}> {{ h = Cast<to=10>(x) {square} y = Cast<to=1>({last}) }}"
    wide = parse_model("(float[2] x) => (y) { y = Abs(x) }")
    verdict = pw.verify(wide, parse_model(narrow), inputs={"x": np.float32([1, 512])})
    assert verdict.outcome == "different"
    assert "inf" in verdict.reason


def test_dimensions_of_one_name_may_differ():
    model = parse_model("(float[N] a, float[N] b) => (y) { s = Shape(a) t = Shape(b) y = Sub(s, t) }")
    assert_same_results(model, pw.optimize(model).model, {"a": normal(7), "b": normal(3)})


@pytest.mark.parametrize("allowed", ["Tile", "Mul"])
def test_a_rewrite_is_not_checked_at_sizes_that_its_model_cannot_give_it(allowed):
    model = parse_model(
        """(float[N,1] x, float[1,M] t) => (y) { column = Sin(x) grid = Add(x, t)
        shape = Shape(grid) wide = Expand(column, shape) y = Concat<axis=1>(wide, grid) }"""
    )
    result = pw.optimize(model, backend=pw.ops(allowed, "Add", "Concat", "ConstantOfShape", "Shape", "Sin"))
    assert not result.skipped
    assert "Expand" not in op_types(result.model)
    assert_same_results(model, result.model, {"x": normal(3, 1), "t": normal(1, 4)})


@needs(onnx="1.19")  # for quoted names in the text
def test_a_dimension_that_is_a_sum_needs_no_inputs():
    model = parse_model(
        """(float[1,past] cache, float[1,new] x, float[1,"past + new"] mask) => (y) {
        all = Concat<axis=1>(cache, x) y = Mul(all, mask) }"""
    )
    assert pw.optimize(model).verification


ENDLESS = """(float x) => (y) <bool go = {1}> { y = Loop(, go, x) <body = b (int64 n, bool c, float v) =>
    (bool more, float w) { w = Sin(v) more = Identity(c) }> }"""
CRASHING = """(int64[1] x) => (y) <int64 low = {-9223372036854775808}, int64 one = {1}> {
    z = Sub(x, x) a = Add(z, low) b = Sub(z, one) y = Div(a, b) }"""


def test_an_endless_loop_is_inconclusive():
    verdict = pw.optimize(parse_model(ENDLESS), timeout=1).verification
    assert verdict.outcome == "inconclusive"
    assert "does not finish" in verdict.reason


def test_a_crash_of_the_runtime_leaves_this_process_able_to_verify():
    assert pw.optimize(parse_model(CRASHING), passes="dead_code").verification.outcome != "different"
    assert pw.optimize(weighty_model()).verification


@pytest.mark.parametrize("verb", [["optimize"], ["compile", "-b", NNAPI_OPS]])
def test_strict_writes_nothing_unless_verified(verb, tmp_path, capsys):
    model = saved(
        tmp_path / "in.onnx", "(float[2] x) => (y) { a = Abs(x) n = Neg(a) e = Exp(a) m = Sub(n, e) y = Log(m) }"
    )
    np.savez(tmp_path / "feed.npz", x=normal(2))
    words = [*verb, model, "-o", tmp_path / "out.onnx", "--inputs", tmp_path / "feed.npz"]
    assert command(capsys, *words, "--strict").status == 3
    assert sorted(each.name for each in tmp_path.iterdir()) == ["feed.npz", "in.onnx"]
    assert command(capsys, *words).status == 0


def test_a_split_model_is_verified_from_its_files(tmp_path):
    pw.split(model := weighty_model(), tmp_path / "stages", stages=2)
    assert pw.verify(model, tmp_path / "stages" / "manifest.json")
    stage = onnx.load(tmp_path / "stages" / "stage1.onnx")
    next(node for node in stage.graph.node if node.op_type == "Tanh").op_type = "Sin"
    onnx.save(stage, tmp_path / "stages" / "stage1.onnx")
    assert not pw.verify(model, tmp_path / "stages" / "manifest.json")


@pytest.mark.parametrize(
    "after",
    [
        "y = Sign(q)",
        "y, scale, zero = DynamicQuantizeLinear(q)",
        "p = If(go) <then_branch = t () => (float[4] u) { u = Neg(q) }, else_branch = e () => (float[4] v) "
        "{ v = Abs(q) }> y = Floor(p)",
    ],
)
def test_no_lowering_rounds_otherwise_before_a_step(after):
    model = parse_model(f"(float[4] x, float[4] d, bool go) => (y) {{ a = Relu(x) q = Div(a, d) {after} }}")
    assert "Div" in op_types(pw.optimize(model, backend=~pw.ops("Div")).model)


@pytest.mark.parametrize(("inputs", "joined"), [("a", "Identity(a)"), ("ab", "Concat<axis = 1>(a, b)")])
def test_one_name_for_height_and_width_where_both_must_be_even(inputs, joined):
    model = parse_model(f"""({", ".join(f"float[1,1,S,S] {name}" for name in inputs)}) => (y) {{
        j = {joined} u = SpaceToDepth<blocksize = 2>(j) t = ReduceSum(u) h = Shape<start = 2, end = 3>(a)
        w = Shape<start = 3>(a) n = Mul(h, w) c = Cast<to = 1>(n) y = Div(t, c) }}""")
    assert_same_results(model, pw.optimize(model).model, dict.fromkeys(inputs, normal(1, 1, 4, 8)))
