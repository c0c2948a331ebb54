"""`precision="float16"`: what overflows is rescaled or repaired, and only then kept in float32."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from fitting.fitting_models import decoder_block, flat, rounded_error, wide_ops, with_weights
from passwright.testing import parse_model
from support import command, normal, op_types, saved, weighty_model

SEEN, UNSEEN = ({"h0": normal(4, 32, seed=seed)} for seed in (7, 8))


@settings(max_examples=8)
@given(st.integers(-3, 7))
def test_a_residual_stream_of_any_size_needs_no_float32(digits):
    model = decoder_block(10.0**digits)
    result = pw.optimize(model, precision="float16", inputs=SEEN)
    assert (wide_ops(result.model), result.accuracy.kept) == ([], ())
    assert op_types(result.model).count("Cast") == 2
    assert rounded_error(model, result.model, UNSEEN) < 0.005


def test_the_scale_of_a_stream_goes_into_the_weights():
    result = pw.optimize(decoder_block(1e5), precision="float16", inputs=SEEN)
    products = [node for node in result.model.graph if node.op_type == "MatMul"]
    assert [[user.op_type for user in node.outputs[0].consumers()] for node in products] == [["Relu"], ["Relu"]]


ATTENTION = """(float[6,5,5] x, int64[6,1,5] visible) => (float[6,5,5] y)
    <float one = {{1}}, float zero = {{0}}, float fill = {{{fill}}}, int64[2] size = {{5, 5}}, int64 above = {{1}}> {{
    all = Expand(fill, size) causal = Trilu(all, above) v = Cast<to = 1>(visible) b = Cast<to = 9>(visible) {body} }}"""
MASKED = {
    "multiplied": ("-3.4e38", "h = Sub(one, v) m = Mul(h, fill) s = Add(x, m) y = Softmax(s)"),
    "twice": ("-3.4e38", "m = Where(b, zero, fill) s = Add(x, m) t = Add(s, causal) y = Softmax(t)"),
    "subtracted": ("1e30", "h = Sub(one, v) m = Mul(h, fill) s = Sub(x, m) y = Softmax(s)"),
    "selected": ("-1e9", "s = Where(b, x, fill) y = Softmax(s)"),
    "closed rows give zeros": (
        "-inf",
        "m = Where(b, zero, fill) s = Add(x, m) p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)",
    ),
    "an idle guard": (
        "-3.4e38",
        "m = Where(b, zero, fill) s = Add(x, m) p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)",
    ),
}


@pytest.mark.parametrize(("fill", "body"), MASKED.values(), ids=MASKED)
def test_masks_stay_right_for_padding_that_the_samples_lack(fill, body):
    model = parse_model(ATTENTION.format(fill=fill, body=body))
    result = pw.optimize(model, precision="float16", inputs={"x": normal(6, 5, 5), "visible": np.ones((6, 1, 5), int)})
    visible = np.array([[0] * 5, [0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 1, 0, 1], [1] * 5, [0, 0, 0, 0, 1]])
    assert wide_ops(result.model) == []
    assert rounded_error(model, result.model, {"x": 5 * normal(6, 5, 5, seed=1), "visible": visible[:, None]}) < 0.005


def test_a_large_gain_before_a_softmax_is_no_mask():
    model = parse_model("(float[8,4] x) => (float[8,4] y) <float gain = {1e5}> { s = Mul(x, gain) y = Softmax(s) }")
    result = pw.optimize(model, precision="float16", inputs={"x": normal(8, 4) / 1e5})
    assert rounded_error(model, result.model, {"x": normal(8, 4, seed=1) / 1e5}) < 0.02


@pytest.mark.parametrize("guard", ["Max", "Add"])
def test_an_epsilon_still_guards_a_row_of_zeros(guard):
    model = parse_model(f"""(float[3,8] x) => (float[3,8] y) <float eps = {{1e-12}}, int64[1] last = {{-1}}> {{
        n = ReduceL2(x, last) safe = {guard}(n, eps) y = Div(x, safe) }}""")
    result = pw.optimize(model, precision="float16", inputs={"x": normal(3, 8)})
    assert wide_ops(result.model) == []
    assert rounded_error(model, result.model, {"x": normal(3, 8) * np.float32([[1], [0], [2]])}) < 0.005


POSITIONS = """(float[8] x, int64[8] position) => (float[8] y) <float rate = {0.37}> {
    r = Cast<to = 1>(position) p = Abs(r) [angle] a = Mul(p, rate) [wave] w = Sin(a) t = Tanh(x) y = Mul(t, w) }"""


def test_only_the_nodes_that_need_it_stay_in_float32():
    feed = {"x": normal(8), "position": np.arange(9001, 9009)}
    result = pw.optimize(model := parse_model(POSITIONS), precision="float16", inputs=feed)
    assert ("Sin" in wide_ops(result.model), "Tanh" in wide_ops(result.model)) == (True, False)
    assert {"angle", "wave"} <= set(result.accuracy.kept)
    assert rounded_error(model, result.model, feed | {"position": np.arange(7001, 7009)}) < 0.005


def test_an_output_beyond_float16_is_scaled_back_in_float32():
    model = with_weights("(float[4,8] x, float[8,8] w) => (float[4,8] y) { y = MatMul(x, w) }", w=normal(8, 8) * 1e6)
    result = pw.optimize(model, precision="float16", inputs={"x": normal(4, 8)})
    assert wide_ops(result.model) == ["Mul"]
    assert rounded_error(model, result.model, {"x": normal(4, 8, seed=1)}) < 0.005


def test_a_branch_reads_outer_values_as_they_were():
    model = parse_model("""(float[4] x, bool c) => (float[4] y) <float gain = {1e5}, float less = {1e-5}> {
        t = Tanh(x) h = Mul(t, gain)
        y = If(c) <then_branch = a () => (float[4] p) { p = Mul(h, less) }, else_branch = b () => (float[4] q) {
        q = Neg(t) }> }""")
    result = pw.optimize(model, precision="float16", inputs={"x": normal(4), "c": np.array(False)})
    assert "y" in result.accuracy.kept
    assert rounded_error(model, result.model, {"x": normal(4, seed=1), "c": np.array(True)}) < 0.005


def test_the_command_halves_the_weights_and_gives_its_ranges(tmp_path, capsys):
    onnx.save(weighty_model(width=128), before := tmp_path / "in.onnx")
    words = ["optimize", before, "-o", after := tmp_path / "out.onnx", "--precision", "FLOAT16", "--range", "h0=-1, 2"]
    assert "holds for   h0 from -1 to 2" in command(capsys, *words).out
    printed = command(capsys, *words, "--json")
    assert printed.json["accuracy"]["ranges"] == {"h0": [-1, 2]}
    assert 0 < printed.json["accuracy"]["error"] < printed.json["accuracy"]["max_error"] == 0.02
    assert after.stat().st_size < 0.51 * before.stat().st_size


def test_a_budget_that_a_table_cannot_meet_names_the_nodes_and_writes_nothing(tmp_path, capsys):
    onnx.save(weighty_model(layers=12), before := tmp_path / "in.onnx")
    (table := tmp_path / "half.toml").write_text('ops = "*"\ndtypes = ["float16"]')
    words = ["-b", table, "-o", tmp_path / "out.onnx", "--max-error", "1e-6", "--range", "h0=-3,3"]
    printed = command(capsys, "compile", before, *words)
    assert (printed.status, (tmp_path / "out.onnx").exists()) == (1, False)
    assert re.search(r"worst node  '[mh]\d", printed.out)


@pytest.mark.parametrize("budget", ["0", "-1", "nan"])
def test_a_budget_must_be_positive(budget, tmp_path, capsys):
    model = saved(tmp_path / "in.onnx", "(float[2] x) => (y) { y = Relu(x) }")
    printed = command(capsys, "optimize", model, "-o", tmp_path / "out.onnx", f"--max-error={budget}")
    assert (printed.status, "must be a positive number" in printed.err) == (2, True)


def test_diagnose_ranks_the_overflow_first_and_gives_its_cause(tmp_path, capsys):
    pw.save(decoder_block(300), model := tmp_path / "in.onnx")
    np.savez(feed := tmp_path / "feed.npz", **SEEN)
    found = command(capsys, "diagnose", model, "--inputs", feed, "--json", "--report", page := tmp_path / "d.html").json
    assert found["error"] > 0.1
    assert (found["nodes"][0]["node"], found["ops"][0]["op"]) == ("q1", "Pow")
    assert [(each["node"], "'h1'" in each["cause"]) for each in found["overflows"]] == [("q1", True)]
    assert "<code>q1</code>" in page.read_text()
    assert "q1 (Pow) reaches" in command(capsys, "diagnose", model, "--inputs", feed).out


@pytest.mark.parametrize("scaling", ["Identity(s)", "Mul(s, eighth)", "Div(s, eighth)"])
def test_attention_stays_in_one_piece_and_a_closed_row_stays_right(scaling):
    """A compiler fuses attention only if nothing comes between the mask and the Softmax."""
    model = parse_model(f"""(float[3,2,6,8] q, float[3,2,8,6] k, bool[3,1,1,6] keep) => (y)
        <float zero = {{0}}, float fill = {{-3e38}}, float eighth = {{0.125}}> {{
        mask = Where(keep, zero, fill) s = MatMul(q, k) t = {scaling} m = Add(t, mask) p = Softmax(m)
        y = MatMul(p, q) }}""")
    feed = {"q": normal(3, 2, 6, 8), "k": normal(3, 2, 8, 6, seed=1) / 4, "keep": np.ones((3, 1, 1, 6), bool)}
    result = pw.optimize(model, precision="float16", inputs=feed)
    makers = {node.output[0]: node for node in flat(result.model).graph.node}
    assert [makers[node.input[0]].op_type for node in makers.values() if node.op_type == "Softmax"] == ["Add"]
    keep = np.arange(6) < np.array([6, 1, 0]).reshape(3, 1, 1, 1)
    assert rounded_error(model, result.model, feed | {"keep": keep}) < 0.005
