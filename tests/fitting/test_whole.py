"""Models with ops that an NPU refuses or miscomputes end as one partition, from one sample and no shapes."""

import time

import numpy as np
import pytest

import onnx
import passwright as pw
from fitting.fitting_models import distance, rounded_error, wide_ops, with_weights
from fitting.npu import QNN, compiled, error_alone, on_npu
from passwright.backends import Qnn
from passwright.base.progress import progress_shown
from passwright.onnx import rule
from passwright.testing import parse_model
from support import as_proto, command, normal, op_types, run, saved

AWKWARD = {
    "pool that rounds up": """(float[1,3,9,9] x) => (y) { r = Abs(x)
        y = AveragePool<kernel_shape=[4,4], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(r) }""",
    "volume": "(float[1,2,4,4,6] x) => (y) { r = Tanh(x) y = AveragePool<kernel_shape=[2,3,2], strides=[2,1,2]>(r) }",
    "resize": """(float[1,2,5,9] x) => (y) <float[4] s = {1, 1, 2.5, 0.7}> { r = Tanh(x)
        y = Resize<mode="linear">(r, , s) }""",
    "rank 6": """(float[2,3,16] x) => (y) <int64[6] s = {1,2,3,2,2,4}, int64[1] axes = {2}> { r = Reshape(x, s)
        t = Transpose<perm=[0,3,1,4,2,5]>(r) p = Softmax(t) y = ReduceMax<keepdims=0>(p, axes) }""",
    "steep tangent": "(float[4,8] x) => (y) <float k = {6000}> { m = Mul(x, k) y = Atan(m) }",
    "through integers": """(float[4,8] x) => (y) <float k = {3}> { m = Mul(x, k) i = Cast<to=6>(m) c = Cast<to=1>(i)
        y = Add(c, m) }""",
    "einsum": '(float[2,3,4,5] x) => (y) { r = Tanh(x) y = Einsum<equation="abcd,aecd->abe">(r, x) }',
    "fused": "(float[2,8] x) => (y) { r = Tanh(x) y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(r, x) }",
    "tied": """(float[1,2,9] x) => (y) <float[2,1,3] w = {1, -2, 0.5, 0.3, 0.1, 2}> {
        c = Conv<group=2>(x, w) r = Tanh(c) y = ConvTranspose<group=2>(r, w) }""",
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_op_ends_whole_and_right_on_an_unseen_input(name, tmp_path):
    model = parse_model(AWKWARD[name])
    shape = model.graph.inputs[0].shape.numpy()
    _, _, partitions, on_cpu = compiled(model, {"x": normal(*shape)}, tmp_path)
    assert (partitions, on_cpu) == (1, [])
    unseen = {"x": normal(*shape, seed=1)}
    assert distance(run(model, unseen), on_npu(tmp_path / "out.onnx", unseen)[0]) < 0.01


def test_many_questions_share_a_compilation_and_are_not_asked_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWRIGHT_CACHE", str(tmp_path))
    model, reports = parse_model("(float[3,7] x) => (y) { a = Tanh(x) b = Erf(a) c = Sigmoid(b) y = Exp(c) }"), []
    with progress_shown(reports.append):
        plans = [pw.partition(model, QNN) for _ in range(2)]
    assert [[each.op for each in plan.fallback] for plan in plans] == [["Erf"]] * 2
    assert [each.doing for each in reports if each.doing.startswith("asking")] == ["asking qnn about 4 kinds of node"]


def test_a_quantised_node_that_is_taken_is_only_asked_about_in_small(tmp_path, monkeypatch):
    class Watched(Qnn):
        def refusals(self, piece):
            graph = onnx.load(piece.path, load_external_data=False).graph
            if any(node.op_type == "QuantizeLinear" for node in graph.node):
                with (tmp_path / "lengths").open("a") as lengths:
                    print(graph.input[0].type.tensor_type.shape.dim[1].dim_value, file=lengths)
            return super().refusals(piece)

    monkeypatch.setenv("PASSWRIGHT_CACHE", str(tmp_path))
    model = parse_model("(float[1,48,8] q, float[1,8,48] k) => (y) { y = MatMul(q, k) }")
    result = pw.compile(model, Watched("SM8635"), inputs={"q": normal(1, 48, 8), "k": normal(1, 8, 48)}, max_error=0.2)
    assert len(result.plan.partitions) == 1
    assert set((tmp_path / "lengths").read_text().split()) == {"32"}


def test_a_node_that_stays_in_float32_is_not_said_to_have_a_dynamic_shape():
    model = parse_model("""(float[4,16] x) => (y) <float k = {3000}> {
        t = Tanh(x) [angle] a = Mul(x, k) [wave] s = Sin(a) y = Add(s, t) }""")
    result = pw.compile(model, QNN, inputs={"x": normal(4, 16)})
    reasons = {each.name: each.reason for each in result.plan.fallback}
    assert reasons["wave"].startswith("it stays in float32")
    assert not any("dynamic" in reason for reason in reasons.values())


def test_a_node_that_the_device_miscomputes_is_refused_for_that():
    (refusal,) = pw.partition(parse_model(AWKWARD["pool that rounds up"]), QNN).fallback
    assert (refusal.op, "wrongly" in refusal.reason) == ("AveragePool", True)


def test_equal_scores_keep_their_order(tmp_path):
    model = parse_model("(float[1,12] x) => (v, i) <int64[1] k = {4}> { s = Sigmoid(x) v, i = TopK(s, k) }")
    compiled(model, {"x": normal(1, 12)}, tmp_path)
    tied = {"x": np.float32([np.arange(12) % 2])}
    assert on_npu(tmp_path / "out.onnx", tied)[0][1].tolist() == [[1, 3, 5, 7]]


@pytest.mark.parametrize("call", ["Exp(x)", "Softplus(x)", "Mish(x)", "LogSoftmax(x)", "Pow(two, x)"])
def test_a_very_negative_exponent_stays_on_the_npu_and_is_right(call, tmp_path):
    model = parse_model(f"(float[1,8] x) => (y) <float two = {{2}}> {{ y = {call} }}")
    _, _, partitions, on_cpu = compiled(model, {"x": normal(1, 8)}, tmp_path, ranges={"x": (-3000, 4)})
    low = {"x": np.float32([[1, 0, -2, -90, -100, -128, -500, -3000]])}
    assert (partitions, on_cpu) == (1, [])
    np.testing.assert_allclose(on_npu(tmp_path / "out.onnx", low)[0][0], run(model, low)[0], rtol=0.01, atol=0.02)


@pytest.mark.parametrize("how", ["dynamic", "operators"])
def test_integer_ops_of_onnxruntimes_quantisers_end_whole(how, tmp_path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": normal(1, 4, 6, 6, seed=seed)} for seed in range(4)])

        def get_next(self):
            return next(self.feeds, None)

    text = """(float[1,4,6,6] x, float[4,4,3,3] w, float[4] b, float[6,5] m) => (float[1,4,6,5] y) {
        c = Conv<pads = [1,1,1,1]>(x, w, b) a = Add(c, x) y = MatMul(a, m) }"""
    pw.save(with_weights(text, w=normal(4, 4, 3, 3) / 6, b=normal(4), m=normal(6, 5)), source := tmp_path / "f.onnx")
    if how == "dynamic":
        quantization.quantize_dynamic(source, model := tmp_path / "q.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        settings = {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": quantization.QuantType.QUInt8,
        }
        quantization.quantize_static(source, model := tmp_path / "q.onnx", Samples(), **settings)
    _, error, partitions, on_cpu = compiled(onnx.load(model), {"x": normal(1, 4, 6, 6)}, tmp_path, max_error=0.04)
    assert (partitions, error < 0.04) == (1, True)
    assert set(on_cpu) <= {"DequantizeLinear", "QuantizeLinear"}


def test_a_rule_that_does_harm_is_found_and_left_out(tmp_path):
    @rule("Neg")
    def negate_by_way_of_a_long_sum(node, op):
        """Exact in float32, while float16 loses all."""
        return op.Sub(op.Sub(4096.0, node.inputs[0]), 4096.0)

    model = parse_model("(float[1,8] x) => (y) { a = Abs(x) b = Abs(a) r = Round(b) n = Neg(r) y = Tanh(n) }")
    feed = {"x": np.float32([[0.1, 0.9, 1.1, 2.1, -0.9, -1.2, 0.2, 3.1]])}
    assert error_alone(model, feed, tmp_path) < 0.005
    passes = [pw.Pipeline.parse("default"), negate_by_way_of_a_long_sum]
    result, error, partitions, on_cpu = compiled(model, feed, tmp_path, passes=passes)
    assert (partitions, on_cpu, error < 0.005) == (1, [], True)
    assert any("left out negate_by_way_of_a_long_sum" in note for note in result.notes)


SWITCH = """(float[N,4] x, int64 mode) => (float[N,4] y) <int64 one = {1}> { e = Equal(mode, one)
    y = If(e) <then_branch = a () => (float[N,4] p) { p = Tanh(x) },
               else_branch = b () => (float[N,4] q) { q = Erf(x) }> }"""


def test_one_command_fixes_the_shapes_and_folds_a_branch(tmp_path, capsys):
    np.savez(feed := tmp_path / "feed.npz", x=normal(3, 4), mode=1)
    words = ["compile", saved(tmp_path / "in.onnx", SWITCH), "-b", QNN, "--inputs", feed, "-o", tmp_path / "out.onnx"]
    printed = command(capsys, *words, "--set-input", "mode=1")
    assert (printed.status, "x to [3, 4]" in printed.err) == (0, True)
    (y,), partitions, on_cpu = on_npu(tmp_path / "out.onnx", {"x": normal(3, 4)})
    assert (partitions, on_cpu) == (1, [])
    np.testing.assert_allclose(y, np.tanh(normal(3, 4)), atol=0.005)


@pytest.mark.parametrize(
    ("values", "cause"), [({"mod": 1}, "did you mean 'mode'"), ({"mode": 1.5}, "can't hold"), ({"x": [1, 2, 3]}, "fit")]
)
def test_an_input_that_cannot_be_set_is_named(values, cause):
    with pytest.raises(pw.PassError, match=cause):
        pw.optimize(parse_model(SWITCH), set_inputs=values)


def test_samples_of_two_shapes_are_refused_for_a_device_with_fixed_ones():
    with pytest.raises(pw.InputError, match=r"both \[2, 4\] and \[3, 4\]"):
        pw.compile(parse_model(SWITCH), QNN, inputs=[{"x": normal(rows, 4), "mode": 1} for rows in (2, 3)])


def test_the_tail_after_a_size_that_depends_on_data_is_one_piece_on_the_cpu(tmp_path):
    model = with_weights(
        """(float[8,64] x, float[64,64] w) => (y) <int64[1] last = {1}, float half = {0.5}> {
        m = MatMul(x, w) s = Sigmoid(m)
        r = ReduceMean<keepdims=0>(s, last) g = Greater(r, half) i = NonZero(g) p = Gather(r, i)
        t = ReduceSum(p) y = Tanh(t) }""",
        w=normal(64, 64) / 8,
    )
    result, error, partitions, on_cpu = compiled(model, {"x": normal(8, 64)}, tmp_path)
    assert (partitions, "Tanh" in on_cpu, error < 0.02) == (1, True, True)
    assert any("(NonZero) depend on the data" in note for note in result.notes)


def test_angles_of_a_bounded_integer_come_from_a_table():
    model = parse_model("""(int64[1,3] t) => (y) <float[1,2,1] rates = {1, 0.31}, int64[1] one = {1}> {
        u = Unsqueeze(t, one) f = Cast<to=1>(u) a = MatMul(rates, f) p = Transpose<perm=[0,2,1]>(a)
        c = Concat<axis=2>(p, p) y = Cos(c) }""")
    result = pw.optimize(model, precision="float16", inputs={"t": np.array([[0, 1, 2]])}, ranges={"t": (0, 5000)})
    assert ("Cos" in op_types(result.model), wide_ops(result.model)) == (False, [])
    assert rounded_error(model, result.model, {"t": np.array([[4999, 17, 3001]])}) < 0.001


def test_the_faint_bins_of_a_spectrogram_keep_their_logarithms():
    model = parse_model("(float[64] x) => (y) <float eps = {1e-10}> { p = Mul(x, x) a = Add(p, eps) y = Log(a) }")
    feed = {"x": np.logspace(-4.5, -0.5, 64, dtype=np.float32)}
    result = pw.optimize(model, precision="float16", inputs=feed, ranges={"x": (1e-5, 0.5)})
    assert (result.accuracy.kept, rounded_error(model, result.model, feed) < 0.005) == ((), True)


LOOP = """(float[4] x, int64 n) => (float[4] y) <bool go = {1}, float gain = {GAIN}> {
    y = Loop<body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
        d = Identity(c) m = Mul(v, gain) a = Abs(m) k = Sqrt(a) t = Tanh(k) w = Add(t, x) }>(n, go, x) }"""


@pytest.mark.parametrize(("gain", "dtype"), [("2", onnx.TensorProto.FLOAT16), ("1e5", onnx.TensorProto.FLOAT)])
def test_a_loop_is_narrowed_whole_unless_a_value_in_it_is_out_of_range(gain, dtype):
    model, feed = parse_model(LOOP.replace("GAIN", gain)), {"x": normal(4), "n": np.array(3)}
    result = pw.optimize(model, precision="float16", inputs=feed, ranges={"n": (1, 6)})
    (loop,) = (node for node in as_proto(result.model).graph.node if node.op_type == "Loop")
    assert loop.attribute[0].g.input[2].type.tensor_type.elem_type == dtype
    assert rounded_error(model, result.model, feed | {"n": np.array(5)}) < 0.005


def test_a_float16_table_takes_both_branches(tmp_path):
    (table := tmp_path / "half.toml").write_text('ops = "*"\ndtypes = ["float16", "int64", "bool"]')
    feeds = [{"x": normal(3, 4), "mode": mode} for mode in (0, 1)]
    assert {each.op for each in pw.compile(parse_model(SWITCH), table, inputs=feeds).plan.fallback} == {"Cast"}


class Slow(pw.backends.Toolchain):
    """It errs by 1.5%, and takes long over any model that shows its inner values."""

    runs_on = "device"

    def compile(self, piece, chip):
        time.sleep(300 if {"a", "y"} <= set(piece.outputs) else 0)
        return pw.backends.Artifact(handle=pw.backends.OnnxRuntime().compile(piece))

    def load(self, artifact):
        return lambda feed: [each * np.float32(1.015) for each in artifact.handle(feed)]


SLOW = pw.backends.Accelerator(Slow(), pw.backends.Chip(name="slow", floats=("float16",)))
CHAIN = "(float[8] x) => (y) { a = Tanh(x) y = Mul(a, x) }"


def test_the_time_limit_ends_a_call_that_is_under_way_and_keeps_the_best():
    result = pw.compile(parse_model(CHAIN), SLOW, inputs={"x": normal(8)}, time_limit=20)
    assert 0.014 < result.accuracy.error < 0.02
    assert "the search ended at its time limit, with the best model so far" in result.notes


@pytest.mark.parametrize("max_error", [0.02, 0.01])
def test_ctrl_c_delivers_the_best_if_that_is_within_the_budget(max_error):
    def interrupt(progress):
        if f"the error is 0.015, at most {8 if max_error == 0.02 else 18} min left" in str(progress):
            raise KeyboardInterrupt

    with progress_shown(interrupt):
        try:
            notes = pw.compile(parse_model(CHAIN), SLOW, inputs={"x": normal(8)}, max_error=max_error).notes
        except KeyboardInterrupt:
            notes = []
    assert any("Ctrl-C" in note for note in notes) == (max_error == 0.02)
