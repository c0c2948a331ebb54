"""`compile` for Qualcomm's NPU. What it writes is judged in plain onnxruntime, on the emulator."""

import numpy as np
import pytest

import onnx
import passwright as pw
from fitting.fitting_models import decoder_block, distance, with_weights
from fitting.npu import QNN, compiled, error_alone, on_npu, qnn
from passwright.backends.runtimes.qnn.toolchain import own_chip
from passwright.testing import parse_model
from support import command, normal, run


@pytest.mark.parametrize("precompiled", [False, True])
def test_norms_that_overflow_come_out_right_in_one_partition(precompiled, tmp_path, caplog):
    model, feed = decoder_block(3000), {"h0": normal(4, 32)}
    assert error_alone(model, feed, tmp_path) > 0.1
    result, error, partitions, on_cpu = compiled(model, feed, tmp_path, precompiled=precompiled)
    assert (partitions, on_cpu, result.accuracy.measured_on) == (1, [], "qnn")
    assert error < 0.005
    assert ([node.op_type for node in result.model.graph] == ["EPContext"]) == precompiled
    assert "invalid" not in caplog.text


def test_erf_is_approximated_unasked(tmp_path):
    model = parse_model("(float[4,64] x) => (y) { a = Relu(x) e = Erf(x) y = Mul(a, e) }")
    _, error, partitions, on_cpu = compiled(model, {"x": 6 * normal(4, 64)}, tmp_path)
    assert (partitions, on_cpu, error < 0.002) == (1, [], True)


ROLL = """(float[1,56,56,24] x) => (y)
    <int64[1] zero = {0}, int64[1] three = {3}, int64[1] end = {56}, int64[1] down = {1}, int64[1] across = {2}> {
    a = Slice(x, three, end, down) b = Slice(x, zero, three, down) r = Concat<axis = 1>(a, b)
    c = Slice(r, three, end, across) d = Slice(r, zero, three, across) s = Concat<axis = 2>(c, d) y = Relu(s) }"""


def test_a_rewrite_that_the_device_miscomputes_in_context_is_undone(tmp_path):
    model, feed = parse_model(ROLL), {"x": normal(1, 56, 56, 24)}
    assert error_alone(pw.optimize(model).model, feed, tmp_path) > 0.5
    assert pw.diagnose(model, QNN, inputs=feed).error > 0.5
    result, error, partitions, on_cpu = compiled(model, feed, tmp_path)
    assert (partitions, on_cpu, error < 0.001) == (1, [], True)
    assert any("another form" in note for note in result.notes)


def test_nodes_that_need_float32_stay_on_the_cpu_in_plain_onnxruntime(tmp_path):
    model = parse_model("""(float[8] x, float[8] position) => (y) <float rate = {0.37}> {
        a = Mul(position, rate) w = Sin(a) t = Tanh(x) y = Mul(t, w) }""")
    _, error, _, on_cpu = compiled(model, {"x": normal(8), "position": np.arange(9001, 9009, dtype="f")}, tmp_path)
    assert (error < 0.005, "Sin" in on_cpu, "Tanh" in on_cpu) == (True, True, False)


def test_dynamic_shapes_are_refused_by_name(tmp_path, capsys):
    pw.save(parse_model("(float[batch,4] x) => (y) { y = Relu(x) }"), model := tmp_path / "in.onnx")
    printed = command(capsys, "compile", model, "-b", QNN, "-o", tmp_path / "out.onnx", "--range", "x=0,1")
    assert (printed.status, (printed.out + printed.err).count("set batch of x with --dim")) == (1, 1)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("qnn", "name the chip"),
        ("qnn:SM8851", "nearest are SM8850"),
        ("qnn:soc_model=9999", "soc_model=97"),
        ("qnn:soc_modle=87", "nearest are soc_model"),
        ("qnn:SM8850,soc_model=43", "two chips"),
    ],
)
def test_a_missing_or_unknown_chip_or_option_is_refused(backend, cause):
    with pytest.raises(pw.InputError, match=cause):
        pw.partition(parse_model(WAVE), backend)


@pytest.mark.parametrize("name", ["SM8850", "SM8450", "SM8635", "SM7325"])
def test_a_device_that_is_asked_gives_the_formats_that_are_listed_for_its_chip(name):
    listed = pw.backends.Qnn(name.lower()).chip
    options = {"backend_path": qnn.get_qnn_htp_path(), **listed.options}
    asked = own_chip(pw.backends.OnnxRuntime(qnn.EP_NAME, library=qnn.get_library_path(), **options))
    assert (asked.floats, asked.integers) == (listed.floats, listed.integers)


def test_it_is_asked_about_the_nodes_of_a_pytorch_program():
    import torch

    from fx.programs import export

    plan = pw.partition(export(lambda x: torch.erf(x.relu()).tanh().cumprod(0), torch.ones(4)), QNN)
    assert [each.op for each in plan.fallback] == ["aten.erf.default", "aten.cumprod.default"]


def test_a_quantised_residual_block_loads_once_it_is_fused(tmp_path):
    model = parse_model(
        """(float[1,4,8,8] x) => (y) <float s = {0.05}, uint8 z = {128}> {
        xq = QuantizeLinear(x, s, z) a = DequantizeLinear(xq, s, z) n = Neg(a) nq = QuantizeLinear(n, s, z)
        b = DequantizeLinear(nq, s, z) j = Sub(a, b) jq = QuantizeLinear(j, s, z) y = DequantizeLinear(jq, s, z) }""",
        opset=21,
    )
    _, error, partitions, _ = compiled(model, {"x": normal(1, 4, 8, 8)}, tmp_path)
    assert (partitions, error < 0.02) == (1, True)


def test_a_statically_quantised_model_is_no_worse_than_with_the_provider_alone(tmp_path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": normal(1, 4, 8, 8, seed=seed)} for seed in range(4)])

        def get_next(self):
            return next(self.feeds, None)

    text = """(float[1,4,8,8] x, float[4,4,3,3] w, float[4,4,1,1] v) => (float[1,4,8,8] y) {
        a = Conv<pads = [1,1,1,1]>(x, w) r = Relu(a) b = Conv(r, v) y = Add(r, b) }"""
    pw.save(with_weights(text, w=normal(4, 4, 3, 3), v=normal(4, 4, 1, 1)), source := tmp_path / "float.onnx")
    quantization.quantize_static(
        source, model := tmp_path / "int8.onnx", Samples(), activation_type=quantization.QuantType.QUInt8
    )
    feed = {"x": normal(1, 4, 8, 8)}
    outputs, partitions_alone, on_cpu_alone = on_npu(model, feed)
    _, error, partitions, on_cpu = compiled(onnx.load(model), feed, tmp_path)
    assert (partitions, len(on_cpu)) <= (partitions_alone, len(on_cpu_alone))
    assert error <= distance(run(model, feed), outputs) + 1e-6


def test_any_plug_in_provider_is_found_by_its_library():
    backend = (
        f"QNNExecutionProvider:library={qnn.get_library_path()},backend_path={qnn.get_qnn_htp_path()},soc_model=87"
    )
    plan = pw.partition(parse_model("(float[4] x) => (y) { r = Relu(x) y = Erf(r) }"), backend)
    assert [each.op for each in plan.fallback] == ["Erf"]


WAVE = "(float[1,8] x) => (y) { [relu] a = Relu(x) [sin] s = Sin(a) [tanh] y = Tanh(s) }"


@pytest.mark.parametrize("precompiled", [False, True])
def test_a_chip_with_a_rule_is_still_a_device(precompiled, tmp_path):
    model, feed = parse_model(WAVE), {"x": normal(1, 8)}
    device = pw.backends.Qnn(soc_model=87) & ~pw.ops("Sin", "Cos")
    result = pw.compile(model, device, inputs=feed, precompiled=precompiled, output=tmp_path / "out.onnx")
    outputs, partitions, on_cpu = on_npu(tmp_path / "out.onnx", feed)
    assert (partitions, "Sin" in on_cpu, result.accuracy.measured_on) == (2, True, "qnn")
    assert "excluded because Sin is listed" in [each.reason for each in result.plan.fallback]
    assert distance(run(model, feed), outputs) < 0.005


def test_an_excluded_node_is_off_the_npu(tmp_path):
    _, error, partitions, on_cpu = compiled(parse_model(WAVE), {"x": normal(1, 8)}, tmp_path, exclude="sin")
    assert (partitions, "Sin" in on_cpu, error < 0.005) == (2, True, True)


def test_an_excluded_node_on_a_scalar_is_off_the_npu(tmp_path):
    model = parse_model("(float[1,8] x) => (y) { a = ReduceMax<keepdims = 0>(x) [sin] s = Sin(a) y = Mul(s, x) }")
    assert "Sin" in compiled(model, {"x": normal(1, 8)}, tmp_path, exclude="sin")[3]


def test_a_node_that_is_pinned_elsewhere_is_off_the_npu(tmp_path):
    feed, out = {"x": normal(1, 8)}, tmp_path / "out.onnx"
    pw.compile(parse_model(WAVE), [QNN, "onnxruntime"], pin={"sin": "onnxruntime"}, inputs=feed, output=out)
    assert "Sin" in on_npu(out, feed)[2]


def test_a_chip_whose_emulator_does_not_round_is_held_to_float16_all_the_same():
    assert pw.compile(parse_model(WAVE), "qnn:SM8350", inputs={"x": normal(1, 8)}).accuracy.error > 1e-5


def test_a_fed_mask_and_silence_before_a_log_are_right_in_one_partition(tmp_path):
    model = parse_model("""(float[4,4] x, float[4,4] mask) => (p, l) <float least = {1e-10}> {
        z = MatMul(x, x) s = Add(z, mask) p = Softmax(s) q = Mul(x, x) a = Max(q, least) l = Log(a) }""")
    _, _, partitions, on_cpu = compiled(model, {"x": normal(4, 4), "mask": np.zeros((4, 4), "f")}, tmp_path)
    feed = {"x": normal(4, 4, seed=1) * np.float32([1, 1, 1, 0]), "mask": np.zeros((4, 4), "f")}
    feed["mask"][0, 1], feed["mask"][1], feed["mask"][2] = -np.inf, -1e9, -1e4
    assert (partitions, on_cpu) == (1, [])
    assert distance(run(model, feed), on_npu(tmp_path / "out.onnx", feed)[0]) < 0.01


def test_a_chip_is_measured_even_where_float32_is_asked_for():
    result = pw.compile(parse_model(WAVE), QNN, inputs={"x": normal(1, 8)}, precision="float32", precompiled=True)
    assert 1e-5 < result.accuracy.error < 0.005
