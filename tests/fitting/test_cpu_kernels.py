"""The CPU's own integer kernels, and the choice among them."""

import time

import numpy as np
import onnxruntime
import pytest

import onnx
import passwright as pw
from fitting.fitting_models import distance, with_weights
from passwright.backends import OnnxRuntime
from support import as_proto, normal, op_types, run

KERNELS = {each.name: each for each in OnnxRuntime().native_formats()}
WIDTH = 128

by_cpu_time = pytest.mark.skipif(
    time.get_clock_info("process_time").resolution >= 1e-6, reason="the clock of CPU time is too coarse"
)


def weight(seed, rows=WIDTH):
    return normal(rows, WIDTH, seed=seed) / np.float32(np.sqrt(rows))


def layer(matrix, shape="16"):
    text = f"(float[{shape},{len(matrix)}] x, float[{len(matrix)},{WIDTH}] w) => (y) {{ y = MatMul(x, w) }}"
    return with_weights(text, w=matrix)


def feeds(count, first=0, shape=(16, WIDTH), offset=0):
    return [{"x": normal(*shape, seed=seed) + np.float32(offset)} for seed in range(first, first + count)]


def quantised(model, kernel, samples):
    return pw.optimize(model, "onnxruntime", precision=KERNELS[kernel], inputs=samples, max_error=10).model


def error(model, other, feed):
    """In a session with all the default optimisations, as its user would run it."""
    session = onnxruntime.InferenceSession(as_proto(other).SerializeToString())
    return distance(run(model, feed), session.run(None, feed))


def constants(model):
    return [onnx.numpy_helper.to_array(each) for each in as_proto(model).graph.initializer]


def test_the_names_that_recipes_store_stay():
    dynamic = {"dynamic w7", "dynamic w8", "dynamic w7 by rows", "dynamic w8 by rows"}
    assert KERNELS.keys() >= {*dynamic, "blocks of 128 w8", "blocks of 32 w8", "blocks of 32 w4", "w8a8"}
    assert len(KERNELS) == len(OnnxRuntime().native_formats())


def test_a_rotation_spreads_outliers_that_are_in_another_channel_each_time():
    samples = feeds(9)
    for seed, feed in enumerate(samples):
        feed["x"][np.arange(16), np.random.default_rng(seed).integers(0, WIDTH, 16)] = 40
    model, unseen = layer(weight(1)), samples.pop()
    plain, rotated = (
        error(model, quantised(model, kernel, samples), unseen)
        for kernel in ("dynamic w8 by rows", "dynamic w8 rotated 128 by rows")
    )
    assert rotated < 0.7 * plain


@pytest.mark.parametrize("bias", ["float[128] b", "float[16,128] b"])
@pytest.mark.parametrize("kernel", ["dynamic w8 rotated 32", "dynamic w8 in pairs rotated 32 by rows"])
def test_the_mean_of_an_input_costs_no_levels_and_goes_into_the_bias(kernel, bias):
    matrix = weight(1)
    values = normal(*((16, WIDTH) if "," in bias else (WIDTH,))) - 50 * matrix.sum(1)
    text = f"(float[16,128] x, float[128,128] w, {bias}) => (y) {{ y = Gemm<transB=1>(x, w, b) }}"
    model = with_weights(text, w=matrix, b=values)
    assert error(model, quantised(model, kernel, feeds(8, offset=50)), *feeds(1, 50, offset=50)) < 0.02


@pytest.mark.parametrize("count", [1, 8])
def test_a_rotated_layer_takes_any_number_of_rows(count):
    model = layer(weight(1), "batch,length")
    result = quantised(model, "dynamic w8 rotated 32 by rows", feeds(count, shape=(2, 8, WIDTH)))
    assert error(model, result, *feeds(1, 50, shape=(3, 5, WIDTH))) < 0.02
    assert run(result, {"x": np.zeros((3, 0, WIDTH), np.float32)})[0].shape == (3, 0, WIDTH)


def test_layers_that_read_one_value_share_its_rotation():
    text = "(float[16,128] x, float[128,128] a, float[128,128] b) => (y, z) { y = MatMul(x, a) z = MatMul(x, b) }"
    model = with_weights(text, a=weight(1), b=weight(2))
    result = quantised(model, "dynamic w8 rotated 32 by rows", feeds(8))
    assert [op_types(result).count(each) for each in ("MatMul", "ReduceMax", "DynamicQuantizeMatMul")] == [1, 1, 2]
    assert error(model, result, *feeds(1, 50)) < 0.02


@pytest.mark.parametrize("count", [1, 8], ids=["nearest", "compensated"])
@pytest.mark.parametrize("width", [WIDTH, 65])
def test_signed_weights_of_8_bits_cannot_overflow_a_pair_of_products(count, width):
    model = layer(weight(1, width))
    result = quantised(model, "dynamic w8 in pairs", feeds(count, shape=(16, width)))
    (levels,) = (each.astype(int) for each in constants(result) if each.dtype == np.int8)
    assert np.abs(levels[:-1:2] + levels[1::2]).max() * 255 < 2**15 and np.abs(levels).max() > 100
    # Each input is at the top of its grid, where a CPU without VNNI would saturate.
    assert error(model, result, {"x": np.ones((16, width), np.float32)}) < 0.03


def test_weights_in_pairs_err_less_than_those_of_7_bits():
    model, samples, (unseen,) = layer(weight(1)), feeds(8), feeds(1, 50)
    seven, paired = (error(model, quantised(model, k, samples), unseen) for k in ("dynamic w7", "dynamic w8 in pairs"))
    assert paired < 0.9 * seven


def on_a_pretended_cpu(seconds, asleep=()):
    """onnxruntime, where each op type works for so many further seconds, and those `asleep` lose the core a while."""

    class Pretended(OnnxRuntime):
        def native_fusions(self):
            return {}

        def native_formats(self):
            names = "dynamic w7", "dynamic w8", "dynamic w8 rotated 32", "blocks of 32 w4"
            return [each for each in super().native_formats() if each.name in names]

        def compile(self, piece):
            compiled = super().compile(piece)
            ops = [node.op_type for node in onnx.load(piece.path, load_external_data=False).graph.node]

            def call(feed):
                end = time.process_time() + sum(seconds.get(op, 0) for op in ops)
                while time.process_time() < end:
                    pass
                time.sleep(0.01 * sum(op in asleep for op in ops))
                return compiled(feed)

            return call

    return Pretended()


def chosen(model, backend, precision, max_error):
    options = {"precision": precision, "native_ops": True, "inputs": feeds(8), "max_error": max_error}
    return {each.node: each.format for each in pw.optimize(model, backend, **options).accuracy.layers}


def loud_and_faint():
    text = """(float[16,128] x, float[128,128] a, float[128,128] b) => (y) {
        [loud] l = Gemm(x, a) [faint] f = Gemm(x, b) s = Abs(l) t = Abs(f) y = Add(s, t) }"""
    return with_weights(text, a=weight(1), b=weight(2) / 1000)


@by_cpu_time
def test_time_in_which_another_program_has_the_core_does_not_count():
    seconds = {"Gemm": 0.004, "MatMul": 0.004, "MatMulNBits": 0.004, "DynamicQuantizeMatMul": 0.002}
    backend = on_a_pretended_cpu(seconds, asleep=["DynamicQuantizeMatMul"])
    assert chosen(loud_and_faint(), backend, "int8", 0.1) == {"loud": "dynamic w8", "faint": "dynamic w8"}


@by_cpu_time
def test_int4_keeps_4_bits_only_where_it_is_faster_and_smaller_than_any_int8():
    backend = on_a_pretended_cpu({"Gemm": 0.006, "MatMul": 0.006, "DynamicQuantizeMatMul": 0.002})
    assert chosen(loud_and_faint(), backend, "int4", 0.05) == {"loud": "dynamic w8", "faint": "blocks of 32 w4"}
    assert chosen(loud_and_faint(), backend, "int4", 0.002) == {"loud": "float32", "faint": "dynamic w8"}


@pytest.mark.parametrize(("other", "becomes"), [("float[1,4,8]", "Sum"), ("float[8]", "Add")])
def test_a_residual_sum_is_kept_from_being_fused_with_its_norm(other, becomes):
    text = f"(float[1,4,8] x, {other} r, float[8] g) => (y) {{ s = Add(x, r) y = LayerNormalization(s, g) }}"
    result = pw.optimize(with_weights(text, g=normal(8)), passes=OnnxRuntime().native_fusions()["sums before norms"])
    assert result.verification and op_types(result.model) == [becomes, "LayerNormalization"]
