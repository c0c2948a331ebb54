import numpy as np
import onnx_ir as ir
import pytest

import passwright as pw
from passwright.testing import parse_model
from support import normal


def verify(original, other, **options):
    return pw.verify(parse_model(original), parse_model(other), **options)


def pair(template, right, wrong):
    return template.replace("?", right), template.replace("?", wrong)


@pytest.mark.parametrize(
    ("template", "right", "wrong"),
    [
        ("(float[16] x) => (y) <float e = {?}> { r = Relu(x) s = Add(r, e) y = Log(s) }", "1e-9", "0"),
        ("(float[16] x) => (y) <float e = {?}> { r = Abs(x) s = Add(r, e) y = Log(s) }", "1e-9", "0"),
        ("(float[16] x) => (y) <float k = {?}> { y = Mul(x, k) }", "1e-12", "1.01e-12"),
        ("(float[N,3] x) => (y) <int64[1] a = {0}> { y = ?(x, a) }", "ReduceMean", "ReduceSum"),
        ("(float[N,3] x) => (float[] y) { y = ?(x) }", "Identity", "Squeeze"),
        ("(float[N,M] x) => (y) { y = Shape<start=?>(x) }", "0, end=1", "1"),
        ("(float[3] x, float[3] w = {1, 1, 1}) => (y) { y = ?(x, w) }", "Mul", "Div"),
        ("(int64[9] x) => (y) <int64 k = {2}> { y = Mod<fmod=?>(x, k) }", "0", "1"),
        ("(float[9] x) => (y) { y = Cast<to=?>(x) }", "1", "11"),
        ("(float[9] x) => (?) { ? = Neg(x) }", "y", "z"),
        ("(float[9] x, bool c) => (y) { n = Neg(x) y = Where(c, x, ?) }", "n", "x"),
        ("(float[8] x) => (y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, ?) }", "b", "a"),
        ("(bfloat16[8] x) => (y) { f = Cast<to=1>(x) g = ?(f) y = Cast<to=16>(g) }", "Relu", "Abs"),
        ("(float[8] x) => (seq(float[8]) y) { n = Neg(x) y = SequenceConstruct(x, ?) }", "x", "n"),
        (
            "(float[8] x) => (y) <float[8] m = {0, 0, 0, 0, 0, -3e38, -3e38, -3e38}> { r = ?(x) y = Add(r, m) }",
            "Sin",
            "Tanh",
        ),
        ("(float[32] x) => (y) <float top = {?}> { y = Min(x, top) }", "4", "1e9"),
        ("(int64[16] x) => (y) <int64 pad = {50256}> { y = ?(x, pad) }", "Equal", "Greater"),
        ("(bool a, bool b) => (y) { y = ?(a, b) }", "And", "Or"),
        ("(float[N,M] x, int64[N] lengths) => (y) { y = ?(lengths) }", "ReduceMax", "ReduceMin"),
    ],
)
def test_generated_inputs_show_the_difference(template, right, wrong):
    original, other = pair(template, right, wrong)
    assert verify(original, original).outcome == "equal"
    assert verify(original, other).outcome == "different"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("(float[3] x) => (y) { e = Exp(x) n = Neg(e) y = Sqrt(n) }", "all NaN"),
        ("(float[N] x) => (y) <int64[2] s = {37, 3}> { y = Reshape(x, s) }", "pass --inputs or --shape"),
        ("(float[3] x) => (y) { n = IsNaN(x) y = NonZero(n) }", "all empty"),
        ("(float[] x) => (float[] y) { y = Neg(x) }", "no declared shape"),
        ("(float[100000,100000] x) => (y) { y = Neg(x) }", "over the limit of 1 GiB"),
        ("(float[3] x) => (float[3] y) { y = NoSuchOp(x) }", "can't load the original"),
    ],
)
def test_what_proves_nothing_is_inconclusive(text, advice):
    verdict = verify(text, text)
    assert (verdict.outcome, bool(verdict)) == ("inconclusive", False)
    assert advice in verdict.reason


def test_a_shape_can_be_given():
    text = "(float[N] x) => (y) <int64[2] s = {37, 3}> { y = Reshape(x, s) }"
    assert verify(text, text, shapes={"x": [111]})
    with pytest.raises(pw.InputError, match="does not fit 'x'"):
        verify(text, text, shapes={"x": [1, 111]})


def test_generated_indices_stay_within_their_table_and_reach_its_end():
    template = """(int32[B,S] ids) => (y) <float[5] table = {1, 2, 3, 4, ?}, int64[1] flat = {-1}> {
        r = Reshape(ids, flat) i = Cast<to=7>(r) y = Gather(table, i) }"""
    assert verify(*pair(template, "5", "6")).outcome == "different"


def test_the_first_value_where_two_models_part_is_named():
    template = "(float[8] x) => (y) { a = Tanh(x) [second] b = ?(a) c = Exp(b) y = Neg(c) }"
    verdict = verify(*pair(template, "Sin", "Cos"))
    assert (verdict.first_value, verdict.first_node) == ("b", "second")


def test_tolerances_follow_the_dtype_and_can_be_set():
    template = "(float[8] x) => (y) <float k = {?}> { y = Mul(x, k) }"
    models = pair(template, "1", "1.002")
    assert not verify(*models)
    assert verify(*models, tolerance=pw.Tolerance(rtol=0.01))
    assert verify(*(text.replace("y = Mul(x, k)", "m = Mul(x, k) y = Cast<to=10>(m)") for text in models))
    assert not verify(*pair(template, "1", "1.000001"), tolerance=pw.Tolerance(0, 0))


def test_a_model_that_computes_in_float16_gets_its_tolerance_whatever_it_returns():
    template = "(float16[8] x) => (y) <float k = {?}> { t = Tanh(x) f = Cast<to=1>(t) y = Mul(f, k) }"
    assert verify(*pair(template, "1", "1.002"))
    assert not verify(*pair(template, "1", "1.1"))


def test_a_random_op_that_never_draws_is_no_twin_of_one_that_does():
    model = parse_model("""(float[8] x) => (y) <bool yes = {1}> { unused = RandomUniformLike(x)
        y = If(yes) <then_branch = t () => (float[8] p) { r = RandomNormalLike(x) p = Identity(r) },
                     else_branch = e () => (float[8] q) { q = RandomUniformLike(x) }> }""")
    assert pw.optimize(model).verification.largest_difference == 0


def test_random_ops_in_functions_draw_the_same_once_inlined():
    model = parse_model("""<ir_version: 9, opset_import: ["" : 18, "local" : 1]>
        g (float[8] x) => (float[8] y) { a = local.Noise(x) b = local.Noise(x) y = Sub(a, b) }
        <domain: "local", opset_import: ["" : 18]> Noise (v) => (w) { r = RandomUniformLike(v) w = Add(v, r) }""")
    assert pw.optimize(model).verification.largest_difference == 0


MODEL = "(float[N,2] x, int32[1] i) => (y) { y = Gather(x, i) }"
X, INDEX = normal(3, 2), np.array([2], np.int32)


@pytest.mark.parametrize(
    "inputs",
    [{"x": X, "i": INDEX}, (X, INDEX), [X, INDEX], [{"x": X.astype(float), "i": [2]}, (X, INDEX)]],
    ids=range(4),
)
def test_inputs_in_any_form(inputs):
    assert verify(MODEL, MODEL, inputs=inputs)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array named 'i'"),
        ({"x": X.T, "i": INDEX}, r"has shape \[2, 3\], and the model takes \[N, 2\]"),
        ({"x": X, "i": np.array([0.5])}, "don't fit the model's int32"),
        ({"x": X, "i": np.array([2**40])}, "don't fit the model's int32"),
        ({"x": X, "i": np.array([{}])}, "cannot read the arrays"),
    ],
)
def test_a_bad_feed_file_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "feed.npz", **arrays)
    with pytest.raises(pw.InputError, match=message):
        verify(MODEL, MODEL, inputs=tmp_path / "feed.npz")


def test_inputs_that_the_model_refuses_prove_nothing():
    assert verify(MODEL, MODEL, inputs=(X, INDEX + 5)).outcome == "inconclusive"


def test_verifying_leaves_both_models_as_they_were():
    original, other = map(parse_model, pair("(float[8] x) => (y) { r = RandomNormalLike(x) y = ?(r) }", "Sin", "Cos"))
    before = [ir.to_proto(model) for model in (original, other)]
    assert not pw.verify(original, other)
    assert [ir.to_proto(model) for model in (original, other)] == before
