"""An inexact model is right on a stated range of inputs, and not only on its samples."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from fitting.fitting_models import rounded_error, wide_ops, with_weights
from passwright.testing import parse_model
from support import command, normal, saved


def half(model, inputs=None, **options):
    return pw.optimize(model, precision="float16", inputs=inputs, **options)


LOOKUP = """(int64[4] ids, int64[4] mask, uint8[4] bytes, float[4] x) => (y) <float[3] w = {1, 2, 3}> {
    g = Gather(w, ids) m = Cast<to = 1>(mask) b = Cast<to = 1>(bytes) y = Sum(g, m, b, x) }"""


def test_a_range_is_the_users_else_the_graphs_else_the_samples_with_headroom():
    feed = {
        "ids": np.zeros(4, int),
        "mask": np.ones(4, int),
        "bytes": np.ones(4, "u1") * 7,
        "x": np.float32([-1, 0, 1, 2]),
    }
    result = half(parse_model(LOOKUP), feed)
    assert result.accuracy.ranges == {"ids": (-3, 2), "mask": (0, 1), "bytes": (0, 255), "x": (-8, 8)}
    assert json.loads(result.model.metadata_props["passwright.input_ranges"])["x"] == [-8, 8]
    assert half(parse_model(LOOKUP), feed, ranges={"x": (0, 1)}).accuracy.ranges["x"] == (0, 1)


@pytest.mark.parametrize("sample", [None, np.zeros((2, 4), "f"), np.zeros((0, 4), "f")])
def test_without_a_range_that_can_be_known_it_refuses(sample):
    model = parse_model("(float[N,4] x) => (y) { r = Relu(x) y = ReduceSum(r) }")
    with pytest.raises(pw.InputError, match="--inputs"):
        half(model, None if sample is None else {"x": sample})


@pytest.mark.parametrize(
    ("words", "cause"),
    [("z=0,1", "no numeric input"), ("x=2,1", "lower first"), ("x=0,inf", "finite"), ("x=1", "two"), ("x=a,b", "two")],
)
def test_a_bad_range_is_named(words, cause, tmp_path, capsys):
    model = saved(tmp_path / "m.onnx", "(float[2] x) => (y) { y = Relu(x) }")
    printed = command(capsys, "optimize", model, "-o", tmp_path / "o.onnx", "--precision", "float16", "--range", words)
    assert (printed.status, cause in printed.err) == (2, True)


def test_a_state_that_starts_as_zeros_gets_the_range_of_its_output():
    model = parse_model("(float[2] x, float[40] h) => (n) { s = ReduceSum(x) n = Add(h, s) }")
    assert half(model, {"x": np.float32([1, 2]), "h": np.zeros(40, "f")}).accuracy.ranges["h"] == (0, 6)


def test_the_runner_refuses_an_input_outside_the_range_also_after_a_rename():
    made = half(parse_model("(float[2] x) => (y) { y = Mul(x, x) }"), ranges={"x": (-0.1, 0.1)}).model
    runner = pw.Runner(pw.optimize(made, rename={"x": "audio"}).model, check=False)
    runner({"audio": np.float32([0.1, -0.1])})
    with pytest.raises(pw.InputError, match=r"'audio' holds values from 0 to 300, but .* -0.1 to 0.1"):
        runner({"audio": np.float32([0, 300])})


def test_a_stated_range_outranks_a_quiet_sample():
    model = parse_model("(float[1,64] x) => (y) { s = Mul(x, x) e = ReduceMean(s) y = Sqrt(e) }")
    result = half(model, {"x": normal(1, 64) * 100}, ranges={"x": (-32768, 32767)})
    assert all(rounded_error(model, result.model, {"x": normal(1, 64, seed=1) * gain}) < 0.005 for gain in (100, 8000))


SCORES = """(float[2,4,4] x, int64[2,1,4] mask) => (y) <float one = {{1}}, float fill = {{{}}}> {{
    z = MatMul(x, x) k = Cast<to = 1>(mask) n = Sub(one, k) b = Mul(n, fill) s = Add(z, b) {} }}"""


@pytest.mark.parametrize(
    ("fill", "end"), [(-1e4, "y = Softmax(s)"), (-1e5, "y = Softmax(s)"), (-1e9, "l = LogSoftmax(s) y = Mul(l, k)")]
)
def test_moderate_fills_and_log_shares_are_repaired(fill, end):
    model = parse_model(SCORES.format(fill, end))
    result = half(model, {"x": normal(2, 4, 4) / 2, "mask": np.ones((2, 1, 4), int)})
    feed = {"x": normal(2, 4, 4, seed=1) / 2, "mask": np.array([[[1, 1, 0, 1]], [[0] * 4]])}
    assert (wide_ops(result.model), rounded_error(model, result.model, feed) < 0.005) == ([], True)


@pytest.mark.parametrize("guard", ["Add", "Max"])
@pytest.mark.parametrize("shape", [(50, 32), (1, 50, 32)], ids=["folded into a bias", "apart"])
def test_silence_before_a_log(guard, shape):
    model = with_weights(
        f"""(float{list(shape)} x, float[32,16] mel) => (y) <float least = {{1e-10}}> {{
        p = Mul(x, x) z = MatMul(p, mel) a = {guard}(z, least) y = Log(a) }}""",
        mel=np.abs(normal(32, 16)),
    )
    result, x = half(model, {"x": normal(*shape)}), normal(*shape, seed=1)
    x[..., 40:, :] = 0
    assert (wide_ops(result.model), rounded_error(model, result.model, {"x": x}) < 0.005) == ([], True)


@pytest.mark.parametrize(
    ("inputs", "positions", "sample", "later"),
    [
        ("int64[8] at", "p = Cast<to = 1>(at)", np.arange(8), np.arange(2000, 2008)),
        ("float[S] at", "n = Size(at) r = Range(zero, n, one) p = Cast<to = 1>(r)", normal(8), normal(5000)),
    ],
)
def test_a_later_position(inputs, positions, sample, later):
    model = parse_model(f"""({inputs}) => (y) <float rate = {{0.37}}, int64 zero = {{0}}, int64 one = {{1}}> {{
        {positions} a = Mul(p, rate) s = Sin(a) y = Tanh(s) }}""")
    assert rounded_error(model, half(model, {"at": sample}).model, {"at": later}) < 0.005


def test_scores_too_large_for_a_smaller_fill_keep_their_mask():
    model = with_weights(
        """(float[8,32] x, float[8,8] causal) => (y) <float gain = {300}> {
        q = Mul(x, gain) k = Transpose(q) z = MatMul(q, k) s = Add(z, causal) p = Softmax(s) y = MatMul(p, x) }""",
        causal=np.triu(np.full((8, 8), -1e9, "f"), 1),
    )
    feed = {"x": np.abs(normal(8, 32)) * np.arange(1, 9, dtype="f").reshape(8, 1)}
    assert rounded_error(model, half(model, feed).model, feed) < 0.02


LAYERS = {
    "linear": "{y} = MatMul({x}, w)",
    "relu": "{y} = Relu({x})",
    "square": "{y} = Mul({x}, {x})",
    "gain": "{y} = Mul({x}, gain)",
    "residual": "{y}m = MatMul({x}, w) {y} = Add({x}, {y}m)",
    "norm": """{y}s = Mul({x}, {x}) {y}m = ReduceMean({y}s, last) {y}e = Add({y}m, eps) {y}r = Sqrt({y}e)
        {y} = Div({x}, {y}r)""",
    "log power": "{y}s = Mul({x}, {x}) {y}m = MatMul({y}s, positive) {y}e = Add({y}m, eps) {y} = Log({y}e)",
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=4), st.integers(-3, 4), st.integers(-2, 3))
def test_inputs_within_the_stated_range_keep_the_budget(layers, input_digits, gain_digits):
    body = " ".join(LAYERS[each].format(x=f"h{at}", y=f"h{at + 1}") for at, each in enumerate(layers))
    model = with_weights(
        f"""(float[8,16] h0, float[16,16] w, float[16,16] positive) => (h{len(layers)})
        <float gain = {{1e{gain_digits}}}, float eps = {{1e-10}}, int64[1] last = {{-1}}> {{ {body} }}""",
        w=normal(16, 16) / 4,
        positive=np.abs(normal(16, 16)),
    )
    result, rng = half(model, {"h0": normal(8, 16) * np.float32(10.0**input_digits)}), np.random.default_rng(0)
    low, high = result.accuracy.ranges["h0"]
    for share in (1, 0.3, 0.05):
        x = np.float32(rng.uniform(low, high, (8, 16)) * share)
        x[-1] = 0
        assert rounded_error(model, result.model, {"h0": x}) <= 0.02
