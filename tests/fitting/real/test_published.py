"""Faults that published models showed, each cut down to a tiny one."""

import os

import numpy as np
import pytest

import onnx
import passwright as pw
from fitting.fitting_models import distance, flat, with_weights
from fitting.npu import QNN, on_npu
from passwright.testing import parse_model
from support import as_proto, normal, op_types, run

INTEGERS = "qnn:SM8635"
LAYERS = (
    "({0}[4,64] x, {0}[64,64] w, {0}[64,64] v) => ({0}[4,64] y) {{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }}"
)


def samples(*shape, count=8, dtype=np.float32):
    return [{"x": normal(*shape, seed=seed).astype(dtype)} for seed in range(count)]


def two_layers(dtype=np.float32):
    weights = {name: (normal(64, 64, seed=seed) / 8).astype(dtype) for seed, name in enumerate("wv")}
    return as_proto(with_weights(LAYERS.format("float16" if dtype == np.float16 else "float"), **weights))


def whole(model, chip, feeds, tmp_path, **options):
    """Build from all feeds but the last, and give the result with the error on that one."""
    result = pw.compile(model, chip, inputs=feeds[:-1], output=tmp_path / "out.onnx", **options)
    outputs, partitions, on_cpu = on_npu(tmp_path / "out.onnx", feeds[-1], 87 if chip == QNN else 68)
    assert partitions == 1 and set(on_cpu) <= {"Cast", "QuantizeLinear", "DequantizeLinear"}
    return result, distance(run(model, feeds[-1]), outputs)


def test_weights_that_are_listed_as_inputs_are_constants_unless_they_are_fed():
    model = two_layers()
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, [64, 64]) for name in "wv")
    frozen = pw.compile(model, INTEGERS, inputs=samples(4, 64), max_error=0.05).model
    assert [each.name for each in frozen.graph.input] == ["x"] and frozen.ByteSize() < 0.7 * model.ByteSize()
    fed = [feed | {"v": normal(64, 64, seed=at) / 8} for at, feed in enumerate(samples(4, 64))]
    assert [each.name for each in pw.compile(model, QNN, inputs=fed[:2]).model.graph.input] == ["x", "v"]


def test_a_float16_model_is_quantised(tmp_path):
    model, feeds = two_layers(np.float16), samples(4, 64, count=9, dtype=np.float16)
    assert whole(model, INTEGERS, feeds, tmp_path, max_error=0.05)[1] < 0.05
    result = pw.optimize(model, precision="int8", inputs=feeds, max_error=0.1)
    assert result.outcome.level == "pass" and result.model.ByteSize() < 0.8 * model.ByteSize()


@pytest.mark.parametrize(
    "body",
    [
        """y = If(flag) <then_branch = t () => (float[4,64] a) { a = MatMul(x, w) },
            else_branch = e () => (float[4,64] b) { b = MatMul(x, v) }>""",
        """y = Scan<num_scan_inputs=1, body = s (float[64] row) => (float[64] b) {
            a = MatMul(row, w) b = MatMul(a, v) }>(x)""",
    ],
)
def test_layers_in_bodies_are_quantised(body):
    text = f"(float[4,64] x, bool flag, float[64,64] w, float[64,64] v) => (float[4,64] y) {{ {body} }}"
    model = as_proto(with_weights(text, w=normal(64, 64) / 8, v=normal(64, 64, seed=1) / 8))
    *seen, feed = (each | {"flag": np.array(at % 3 == 0)} for at, each in enumerate(samples(4, 64, count=9)))
    result = pw.optimize(model, precision="int8", inputs=seen, max_error=0.05)
    assert result.outcome.level == "pass" and result.model.ByteSize() < 0.4 * model.ByteSize()
    assert distance(run(model, feed), run(result.model, feed)) < 0.05


def test_a_float16_model_that_needs_16_bit_integers_is_no_pass():
    text = "(float[4,64] x, float[64,64] w) => (y) { y = MatMul(x, w) }"
    model = pw.optimize(with_weights(text, w=normal(64, 64)), precision="float16", inputs=samples(4, 64, count=1)).model
    outcome = pw.optimize(model, precision="int8", inputs=samples(4, 64, count=8), max_error=0.004).outcome
    assert outcome.kind == "not_quantised" and "16 of their 16 bits" in outcome.verdict


def test_older_chips_with_short_multipliers_err_no_more_than_newer_ones():
    pytest.importorskip("onnxruntime_qnn")
    model = with_weights("(float[4,128] x, float[128,128] w) => (y) { y = MatMul(x, w) }", w=normal(128, 128) / 11)
    older, newer = (
        pw.compile(model, f"qnn:{chip}", inputs=samples(4, 128, count=8), precision="w8a16", max_error=0.2).accuracy
        for chip in ("QCS6490", "SM8635")
    )
    assert older.error < 1.1 * newer.error


def test_quantising_nothing_is_no_pass():
    model = parse_model("(int64[4] x) => (y) { y = Neg(x) }")
    outcome = pw.optimize(model, precision="int8", inputs={"x": np.arange(4)}).outcome
    assert (outcome.kind, outcome.level) == ("not_quantised", "warning")


def test_a_batch_norm_as_mxnet_wrote_it():
    text = """(float[1,2,3,3] x) => (float[1,2,3,3] y) <float[2] s = {{2, 3}}, float[2] b = {{1, 0}}> {{
        y = BatchNormalization<spatial={}>(x, s, b, b, s) }}"""
    result, feed = pw.optimize(parse_model(text.format(0), opset=8), opset=13), {"x": normal(1, 2, 3, 3)}
    assert result.outcome.level == "pass"
    assert distance(run(parse_model(text.format(1), opset=8), feed), run(result.model, feed)) < 1e-6


def test_a_first_layer_on_pixels_stays_on_the_npu(tmp_path):
    """Its filters find edges, so on a flat picture they cancel, and what rounding leaves of them is large."""
    weight = normal(8, 3, 3, 3) / 4
    weight -= 0.995 * weight.mean((1, 2, 3), keepdims=True)
    model = with_weights("(uint8[1,3,12,12] x, float[8,3,3,3] w) => (y) { f = Cast<to=1>(x) y = Conv(f, w) }", w=weight)
    feeds = [{"x": np.uint8(150 + normal(1, 3, 12, 12, seed=seed))} for seed in range(4)]
    result, error = whole(model, QNN, feeds, tmp_path, precision="float16")
    assert error < 0.005 and any("more digits" in note for note in result.notes)


def test_centring_is_exact_at_the_borders(tmp_path):
    """The first layer adds a large bias, which the second takes away again."""
    text = """(float[1,4,9,9] x, float[4,4,1,1] w, float[4] b, float[6,2,3,3] v) => (y) {
        a = Conv(x, w, b) r = Relu(a) c = Conv<group=2, pads=[1,1,1,1], strides=[2,2]>(r, v) y = Tanh(c) }"""
    second = normal(6, 2, 3, 3) / 4
    second -= second.mean((2, 3), keepdims=True)
    model = with_weights(text, w=normal(4, 4, 1, 1) / 8, b=np.full(4, 60, np.float32), v=second)
    result, error = whole(model, QNN, samples(1, 4, 9, 9, count=4), tmp_path, precision="float16", max_error=0.01)
    assert error < 0.01 and "Max" in op_types(flat(result.model))


@pytest.mark.parametrize("chip", [QNN, INTEGERS])
def test_small_scores_after_a_sigmoid_keep_their_digits(chip, tmp_path):
    text = "(float[1,64] x) => (y) <float low = {-8}> { t = Tanh(x) s = Add(t, low) y = Sigmoid(s) }"
    assert whole(parse_model(text), chip, samples(1, 64, count=9), tmp_path)[1] < 0.02


@pytest.mark.parametrize("ending", ["y = Log(e)", "r = Sqrt(e) y = Tanh(r)"])
def test_a_spectrum_that_spans_many_decades_keeps_its_digits(ending, tmp_path):
    text = f"""(float[1,64,2] x) => (y) <int64[1] last = {{2}}, float eps = {{1e-3}}> {{
        q = Mul(x, x) p = ReduceSum(q, last) e = Add(p, eps) {ending} }}"""
    levels = np.geomspace(30, 0.1, 64, dtype=np.float32)[:, None]
    feeds = [{"x": each["x"] * levels} for each in samples(1, 64, 2, count=9)]
    assert whole(parse_model(text), INTEGERS, feeds, tmp_path, max_error=0.05)[1] < 0.03


def test_a_log_of_tiny_numbers(tmp_path):
    text = "(float[1,64] x) => (y) <float eps = {1e-7}> { s = Sigmoid(x) t = Mul(s, eps) e = Add(t, eps) y = Log(e) }"
    assert whole(parse_model(text), INTEGERS, samples(1, 64, count=9), tmp_path)[1] < 0.005


@pytest.mark.parametrize("settings", ["group=2, strides=[1,2]", "group=4"])
def test_a_grouped_conv_transpose_in_integers(settings, tmp_path):
    outer = 3 if "2" in settings else 1
    text = f"""(float[1,4,5,5] x, float[4,{outer},3,3] w, float[{6 if outer > 1 else 4}] b) => (y) {{
        y = ConvTranspose<{settings}>(x, w, b) }}"""
    model = with_weights(text, w=normal(4, outer, 3, 3), b=normal(6 if outer > 1 else 4))
    assert whole(model, INTEGERS, samples(1, 4, 5, 5, count=9), tmp_path, max_error=0.05)[1] < 0.05


def test_a_channel_shuffle_is_one_pick():
    from passwright.onnx.lowering.quicker import QuickerForm

    model = parse_model("""(float[1,8,3,3] x) => (y)
        <int64[3] rows = {4,2,9}, int64[5] back = {2,1,4,3,3}, int64 odd = {1}> {
        a = Reshape(x, rows) t = Transpose<perm=[1,0,2]>(a) b = Reshape(t, back) y = Gather(b, odd) }""")
    assert op_types(pw.optimize(model, passes=[QuickerForm("shuffles_as_picks")]).model) == ["Slice"]


@pytest.mark.parametrize(("name", "has_floats"), [("QCS6490", False), ("sm8845", True), ("soc_model=91", False)])
def test_any_chip_that_the_compiler_knows_can_be_named(name, has_floats):
    result = pw.compile(two_layers(), f"qnn:{name}", inputs=samples(4, 64, count=2), max_error=0.2)
    assert result.outcome.level == "pass" and ("QuantizeLinear" in op_types(flat(result.model))) != has_floats


class Brittle(pw.backends.Toolchain):
    """It dies on a whole model that has one of the ops, though it takes each by itself."""

    runs_on = "device"

    def __init__(self, *ops):
        self.ops = ops

    def compile(self, piece, chip):
        ops = {node.op_type for node in onnx.load(piece.path).graph.node}
        if piece.inputs == ("x",) and len(ops) > 1 and ops.intersection(self.ops):
            os.abort()
        return pw.backends.Artifact(handle=pw.backends.OnnxRuntime().compile(piece))

    def load(self, artifact):
        return artifact.handle


def test_a_compiler_that_crashes_on_several_nodes_gets_other_forms_or_a_verdict():
    model = parse_model("(float[8] x) => (y) { a = Sin(x) b = HardSwish(a) c = Reciprocal(x) y = Add(b, c) }")
    chip, feed = pw.backends.Chip(name="brittle"), {"x": 2 + np.abs(normal(8))}
    result = pw.compile(
        model, pw.backends.Accelerator(Brittle("HardSwish", "Reciprocal"), chip), inputs=feed, ranges={"x": (1, 9)}
    )
    assert {"HardSwish", "Reciprocal"}.isdisjoint(op_types(flat(result.model)))
    with pytest.raises(pw.PasswrightError) as raised:
        pw.compile(model, pw.backends.Accelerator(Brittle("Sin", "Cos"), chip), inputs=feed, ranges={"x": (1, 9)})
    assert (raised.value.outcome.kind, raised.value.outcome.exit_status) == ("not_compiled", 1)


def test_the_log_of_a_magnitude_keeps_its_digits_in_float16(tmp_path):
    model = parse_model("""(float[1,64] x, float[1,64] z) => (y) <float eps = {1e-8}> {
        a = Mul(x, x) b = Mul(z, z) p = Add(a, b) m = Sqrt(p) e = Add(m, eps) y = Log(e) }""")
    levels = np.geomspace(1000, 0.01, 64, dtype=np.float32)
    feeds = [{"x": normal(1, 64, seed=at) * levels, "z": normal(1, 64, seed=at + 9) * levels} for at in range(3)]
    assert whole(model, QNN, feeds, tmp_path)[1] < 0.002


def test_a_quantised_clip_keeps_a_floor_above_zero(tmp_path):
    model = parse_model("(float[1,64] x) => (y) <float low = {0.25}> { q = Mul(x, x) c = Clip(q, low) y = Log(c) }")
    result, error = whole(model, INTEGERS, samples(1, 64, count=9), tmp_path)
    assert error < 0.005 and not any("another form" in note for note in result.notes)
