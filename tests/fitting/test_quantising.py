"""Quantising within a budget: for chips with no floats, for tables, and for the CPU."""

import json

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from fitting.fitting_models import distance, flat, with_weights
from fitting.npu import on_npu
from passwright.base.progress import progress_shown
from passwright.instruments import Instrument
from passwright.testing import parse_model
from support import as_proto, command, normal, op_types, run

WIDTH = 64


def mixing(seed, rows=WIDTH, columns=WIDTH):
    return normal(rows, columns, seed=seed) / np.float32(np.sqrt(rows))


def encoder():
    """An embedding, masked attention and a feed-forward part, with a norm that makes two channels large."""
    gain = np.ones(WIDTH, np.float32)
    gain[[3, 17]] = 25
    return with_weights(
        """(int64[1,8] ids, int64[1,8] mask, float[100,64] table, float[64] g, float[64] b, float[64,64] wq,
            float[64,64] wk, float[64,64] wv, float[64,64] up, float[64,64] down) => (float[1,8,64] y)
        <float one = {1}, float fill = {-3.4e38}, int64[1] second = {1}> {
        e = Gather(table, ids) n = LayerNormalization(e, g, b) q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv)
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) f = Cast<to=1>(mask) c = Sub(one, f) m = Mul(c, fill)
        u = Unsqueeze(m, second) z = Add(s, u) p = Softmax(z) a = MatMul(p, v) h = Add(a, e)
        [up] i = MatMul(h, up) j = Add(i, b) r = Relu(j) [down] o = MatMul(r, down) y = Add(o, h) }""",
        table=normal(100, WIDTH) * np.logspace(-1, 0, 100, dtype=np.float32)[:, None],
        g=gain,
        b=normal(WIDTH, seed=9) / 4,
        **{name: mixing(seed) / gain[:, None] / 3 for seed, name in enumerate(("wq", "wk", "wv"))},
        up=mixing(4),
        down=mixing(5),
    )


def sentences(count, first=0):
    rngs = map(np.random.default_rng, range(first, first + count))
    return [{"ids": r.integers(0, 100, (1, 8)), "mask": 1 * (np.arange(8) < r.integers(3, 9))[None]} for r in rngs]


def convolutions(bias=1.0):
    return with_weights(
        """(float[1,4,8,8] x, float[16,4,3,3] w, float[16] b, float[16,1,3,3] d, float[8,16,1,1] v) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) e = Conv<group=16, pads=[1,1,1,1]>(r, d) a = Add(e, r)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) y = Conv(p, v) }""",
        w=normal(16, 4, 3, 3) / 6 * np.float32([0, 1e-7, *[1] * 14])[:, None, None, None],  # two channels are dead
        b=normal(16, seed=1) * np.float32(bias),
        d=normal(16, 1, 3, 3, seed=2) / 3,
        v=normal(8, 16, 1, 1, seed=3) / 4,
    )


def images(count, first=0):
    return [{"x": normal(1, 4, 8, 8, seed=seed)} for seed in range(first, first + count)]


def perceptron(width=WIDTH, rows=16):
    text = f"""(float[{rows},{width}] x, float[{width},{width}] a, float[{width}] b, float[{width},{width}] c) => (y) {{
        [first] m = Gemm<transB=1>(x, a, b) t = Tanh(m) [second] y = MatMul(t, c) }}"""
    return with_weights(text, a=mixing(1, width, width), b=normal(width), c=mixing(2, width, width))


def rows(count, first=0, width=WIDTH):
    """They lie near a space of a few dimensions, as real activations do."""
    basis = normal(6, width, seed=99) / 3
    return [{"x": normal(16, 6, seed=s) @ basis + normal(16, width, seed=s) / 20} for s in range(first, first + count)]


def worst(model, other, feeds):
    return max(distance(run(model, feed), run(other, feed)) for feed in feeds)


@pytest.mark.parametrize(
    ("build", "draw", "chip", "soc_model"),
    [(encoder, sentences, "SM8635", 68), (encoder, sentences, "SM7325", 35), (convolutions, images, "SM8635", 68)],
)
def test_a_chip_with_no_floats_gets_one_partition_within_the_budget(build, draw, chip, soc_model, tmp_path):
    model, out = build(), tmp_path / "out.onnx"
    result = pw.compile(model, f"qnn:{chip}", inputs=draw(12), max_error=0.05, output=out)
    (unseen,) = draw(1, first=100)
    outputs, partitions, on_cpu = on_npu(out, unseen, soc_model)
    assert (partitions, len(result.plan.partitions), result.accuracy.measured_on) == (1, 1, "qnn")
    assert set(on_cpu) <= {"DequantizeLinear", "QuantizeLinear"}
    assert distance(run(model, unseen), outputs) < 0.05
    onnx.checker.check_model(out, full_check=True)


def test_a_guard_against_nans_that_a_finite_fill_never_makes_is_not_quantised():
    model = parse_model("""(float[2,4,4] x, bool[2,1,4] seen) => (y) <float zero = {0}, float fill = {-3.4e38}> {
        m = Where(seen, zero, fill) s = Add(x, m) p = Softmax(s) n = IsNaN(p) g = Where(n, zero, p)
        y = MatMul(g, x) }""")
    feed = {"x": normal(2, 4, 4), "seen": np.ones((2, 1, 4), bool)}
    result = pw.optimize(model, precision="w8a16", inputs=feed)
    assert "IsNaN" not in op_types(result.model)
    assert worst(model, result.model, [feed | {"seen": np.arange(8).reshape(2, 1, 4) > 5}]) < 0.02


def test_a_last_layer_that_is_tied_to_the_embedding_is_quantised_too():
    model = with_weights(
        """(int64[1,8] ids, float[512,32] table) => (y) {
        x = Gather(table, ids) h = Tanh(x) turned = Transpose(table) ["head"] y = MatMul(h, turned) }""",
        table=normal(512, 32),
    )
    result = pw.optimize(model, precision="int8", inputs={"ids": np.arange(8)[None]}, max_error=0.2)
    assert "head" in [layer.node for layer in result.accuracy.layers]
    assert len(as_proto(result.model).SerializeToString()) < 0.7 * len(as_proto(model).SerializeToString())


def test_a_model_of_which_the_chip_takes_nothing_until_it_is_lowered_is_quantised(tmp_path):
    model = parse_model("""(float[1,32] x) => (y) <int64 hop = {4}, float[8] w = {0, 0.2, 0.6, 1, 1, 0.6, 0.2, 0}> {
        y = STFT(x, hop, w) }""")
    pw.compile(model, "qnn:SM8635", inputs={"x": normal(1, 32)}, output=tmp_path / "out.onnx")
    outputs, partitions, on_cpu = on_npu(tmp_path / "out.onnx", unseen := {"x": normal(1, 32, seed=1)}, 68)
    assert (partitions, "STFT" in on_cpu, distance(run(model, unseen), outputs) < 0.02) == (1, False, True)


def test_a_resize_keeps_its_grid_as_the_chip_demands(tmp_path):
    model = parse_model("""(float[1,2,4,4] x) => (y) <float[4] s = {1, 1, 2, 2}> {
        a = Abs(x) r = Resize<mode="linear">(a, , s) y = Neg(r) }""")
    result = pw.compile(model, "qnn:SM8635", inputs={"x": normal(1, 2, 4, 4)})
    assert [each.op for each in result.plan.fallback] == ["QuantizeLinear", "DequantizeLinear"]


def test_16_bit_weights_keep_their_precision_on_the_chip(tmp_path):
    model = with_weights(
        "(float[16,64] x, float[64,64] w, float[64] b) => (y) { y = Gemm(x, w, b) }", w=mixing(1), b=normal(64)
    )
    samples = [{"x": np.abs(normal(16, 64, seed=seed))} for seed in range(9)]
    result = pw.compile(model, "qnn:SM8635", inputs=samples[:8], max_error=0.0008, output=tmp_path / "out.onnx")
    assert [each.format for each in result.accuracy.layers] == ["w16a16"]
    assert distance(run(model, samples[8]), on_npu(tmp_path / "out.onnx", samples[8], 68)[0]) < 0.0008


def test_indices_from_the_end_are_right_on_the_chip(tmp_path):
    model = with_weights("(int64[4] i, float[100,64] t) => (y) { e = Gather(t, i) y = Neg(e) }", t=normal(100, 64))
    pw.compile(model, "qnn:SM8635", inputs={"i": np.arange(4)}, output=tmp_path / "out.onnx")
    feed = {"i": np.array([-1, -100, 99, -7])}
    assert distance(run(model, feed), on_npu(tmp_path / "out.onnx", feed, 68)[0]) < 0.02


def test_a_table_that_wants_quantised_ops_gets_them(tmp_path):
    (table := tmp_path / "dsp.toml").write_text('ops = "*"\nquantised = true\nkeep_qdq = true')
    result = pw.compile(model := convolutions(), table, inputs=images(8))
    assert (len(result.plan.partitions), result.plan.fallback) == (1, [])
    assert worst(model, result.model, images(3, first=50)) < 0.02


@pytest.mark.parametrize(
    ("precision", "weights", "activations", "max_error"),
    [("w8a16", "INT8", "UINT16", 0.02), ("w8a8", "INT8", "UINT8", 0.1), ("w4a16", "INT4", "UINT16", 0.2)],
)
def test_one_format_throughout(precision, weights, activations, max_error):
    result = pw.optimize(model := perceptron(), precision=precision, inputs=rows(8), max_error=max_error)
    graph = as_proto(result.model).graph
    dtypes = {each.name: onnx.TensorProto.DataType.Name(each.data_type) for each in graph.initializer}
    assert {dtypes[each.name] for each in graph.initializer if len(each.dims) == 2} == {weights}
    assert {dtypes[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"} == {activations}
    assert worst(model, result.model, rows(4, first=50)) < max_error


def test_a_tighter_budget_gets_more_bits():
    results = [
        pw.optimize(perceptron(), precision="int4", inputs=rows(8), max_error=each) for each in (0.3, 0.02, 0.002)
    ]
    small, medium, large = (sum(layer.bytes for layer in each.accuracy.layers) for each in results)
    assert WIDTH**2 == small < medium < large
    assert worst(perceptron(), results[2].model, rows(4, first=50)) < 0.002


def test_the_bits_go_to_the_layer_that_needs_them():
    model = with_weights(
        """(float[16,64] x, float[64,64] a, float[64,64] b) => (y) {
        [loud] l = MatMul(x, a) [faint] f = MatMul(x, b) s = Abs(l) t = Abs(f) y = Add(s, t) }""",
        a=mixing(1),
        b=mixing(2) / 100,
    )
    layers = pw.optimize(model, precision="int4", inputs=rows(8), max_error=0.03).accuracy.layers
    assert {each.node: each.format for each in layers} == {"loud": "w8a16", "faint": "w4a16"}


def test_rounding_that_suits_the_samples_errs_less_than_the_nearest():
    few, many = (pw.optimize(perceptron(), precision="w4a16", inputs=rows(n), max_error=0.5).model for n in (3, 24))
    unseen = rows(4, first=50)
    assert worst(perceptron(), many, unseen) < 0.5 * worst(perceptron(), few, unseen)


def test_the_rewrites_that_prepare_a_model_are_exact_steps():
    model, feed, errors = encoder(), sentences(1)[0], {}

    class Compare(Instrument):
        def after(self, step, now):
            if step.changed and step.name in ("equalise_channels", "repair_masks", "scale_rows"):
                errors[step.name] = worst(model, now, [feed, feed | {"mask": 0 * feed["mask"]}])

    pw.optimize(model, precision="int8", inputs=sentences(8), instruments=[Compare()])
    assert len(errors) == 3
    assert max(errors.values()) < 1e-4


def test_a_budget_that_cannot_be_met_writes_nothing_and_says_what_would_help(tmp_path, capsys):
    pw.save(perceptron(), model := tmp_path / "in.onnx")
    np.savez(feed := tmp_path / "feed.npz", **rows(1)[0])
    printed = command(capsys, "optimize", model, "--precision", "W4A16", "--inputs", feed, "-o", tmp_path / "out.onnx")
    assert (printed.status, (tmp_path / "out.onnx").exists()) == (1, False)
    assert all(words in printed.out for words in ("the error is 0.", "first", "--precision int4", "four samples"))


def test_the_cpus_own_kernels_are_chosen_by_time_and_are_right_when_optimised():
    model, samples = perceptron(width=512), rows(8, width=512)
    result = pw.optimize(model, "onnxruntime", precision="int8", native_ops=True, inputs=samples, max_error=0.05)
    session = onnxruntime.InferenceSession(as_proto(result.model).SerializeToString())
    (unseen,) = rows(1, first=50, width=512)
    assert distance(run(model, unseen), session.run(None, unseen)) < 0.05
    is_quantised = bool({"DynamicQuantizeMatMul", "MatMulNBits"} & set(op_types(result.model)))
    assert is_quantised == any("times as fast" in note for note in result.notes) or not result.accuracy.error


@pytest.mark.parametrize("kernel", pw.backends.OnnxRuntime().native_formats()[:-1], ids=lambda each: each.name)
def test_each_kernel_of_the_cpu_computes_its_layer(kernel):
    model, samples = perceptron(width=128), rows(4, width=128)
    result = pw.optimize(model, "onnxruntime", precision=kernel, inputs=samples, max_error=0.2)
    assert set(op_types(result.model)) & {"DynamicQuantizeMatMul", "MatMulNBits"}
    assert worst(model, result.model, rows(2, first=50, width=128)) < (0.1 if kernel.weight_bits == 4 else 0.03)


def test_signed_weights_for_a_cpu_cannot_overflow_a_pair_of_products():
    result = pw.optimize(convolutions(), "onnxruntime", precision="w8a8", inputs=images(4), max_error=0.2)
    weights = [
        onnx.numpy_helper.to_array(each) for each in as_proto(result.model).graph.initializer if len(each.dims) == 4
    ]
    assert 0 < 2 * 255 * max(int(np.abs(each).max()) for each in weights if each.dtype == np.int8) < 2**15


def quantise(capsys, folder, output, *more, model="in.onnx"):
    return command(capsys, "optimize", folder / model, "--inputs", folder / "samples", "-o", folder / output, *more)


@pytest.fixture
def folder(tmp_path):
    pw.save(perceptron(), tmp_path / "in.onnx")
    (tmp_path / "samples").mkdir()
    for number, feed in enumerate(rows(8)):
        np.savez(tmp_path / "samples" / f"{number}.npz", **feed)
    return tmp_path


def test_a_recipe_builds_the_same_bytes_with_no_search(folder, capsys):
    recipe = folder / "recipe.json"
    first = quantise(
        capsys, folder, "a.onnx", "--precision", "int4", "--max-error", "0.03", "--save-recipe", recipe, "--json"
    )
    stored = json.loads(recipe.read_text())
    assert (stored["format"], stored["version"], stored["precision"]) == ("passwright-recipe", 2, "int4")
    recipe.write_text("\ufeff" + recipe.read_text().replace("\n", "\r\n"), encoding="utf-8")
    second = quantise(capsys, folder, "b.onnx", "--recipe", recipe, "--json")
    assert (folder / "a.onnx").read_bytes() == (folder / "b.onnx").read_bytes()
    assert (bool(first.json["accuracy"]["attempts"]), second.json["accuracy"]["attempts"]) == (True, [])
    assert "y: a cosine of " in quantise(capsys, folder, "c.onnx", "--recipe", recipe).out


def test_a_recipe_for_another_graph_or_a_damaged_one_is_refused(folder, capsys):
    quantise(capsys, folder, "a.onnx", "--precision", "int8", "--save-recipe", recipe := folder / "recipe.json")
    pw.save(
        with_weights("(float[16,64] x, float[64,64] w) => (y) { y = MatMul(x, w) }", w=mixing(1)), folder / "new.onnx"
    )
    other = quantise(capsys, folder, "b.onnx", "--recipe", recipe, model="new.onnx")
    assert (other.status, "'in.onnx'" in other.err, "'new.onnx'" in other.err) == (2, True, True)
    text = recipe.read_text()
    for old, new, cause in (
        ("w8a16", "w8a17", "did you mean"),
        ('"repairs"', '"repair"', "did you mean 'repairs'"),
        ('"in_float32": []', '"in_float32": ["nowhere"]', "no node has that name"),
    ):
        recipe.write_text(text.replace(old, new))
        printed = quantise(capsys, folder, "b.onnx", "--recipe", recipe)
        assert (printed.status, cause in printed.err, (folder / "b.onnx").exists()) == (2, True, False)


def test_the_scores_are_those_of_the_held_out_samples():
    result = pw.optimize(model := perceptron(), precision="w4a16", inputs=rows(4), max_error=0.5)
    (want,), (got,) = (run(each, rows(4)[3]) for each in (model, result.model))
    cosine, snr, top1, *_ = result.accuracy.scores["y"]
    assert cosine == pytest.approx(np.vdot(want, got) / np.linalg.norm(want) / np.linalg.norm(got), abs=1e-5)
    assert snr == pytest.approx(-20 * np.log10(distance([want], [got])), abs=0.01)
    assert top1 == np.mean(want.argmax(-1) == got.argmax(-1))


def largest_difference(want, got):
    return np.abs(want - got).max()


@pytest.mark.parametrize(
    ("budget", "holds"),
    [
        ({"metric": "cosine=0.9999"}, lambda scores, _: scores.cosine > 0.9999),
        ({"metric": " SNR = 45dB"}, lambda scores, _: scores.snr > 45),
        ({"metric": "top1=0.97"}, lambda scores, _: scores.top1 > 0.9),
        ({"metric": largest_difference, "max_error": 0.05}, lambda _, difference: difference < 0.05),
    ],
)
def test_the_budget_may_be_another_metric(budget, holds):
    result = pw.optimize(model := perceptron(), precision="int4", inputs=rows(8), **budget)
    difference = largest_difference(*(run(each, rows(8)[3])[0] for each in (model, result.model)))
    assert holds(result.accuracy.scores["y"], difference)
    assert {each.format for each in result.accuracy.layers} != {"w4a16"}


@pytest.mark.parametrize("metric", ["cosine", "cosine=2", "top5=0.9", "snr=loud"])
def test_a_metric_that_is_none_is_refused(metric):
    with pytest.raises(pw.InputError, match=r"cosine=0\.999"):
        pw.optimize(perceptron(), precision="int8", inputs=rows(1), metric=metric)


def test_diagnose_and_the_pages_show_each_layer(folder, capsys):
    words = ["--precision", "int8", "--report", folder / "page.html"]
    printed = command(capsys, "diagnose", folder / "in.onnx", "--inputs", folder / "samples", *words, "--json")
    assert {each["node"] for each in printed.json["layers"] if each["error"] > 0} == {"first", "second"}
    pages = [(folder / "page.html").read_text()]
    assert "layers: 2 in w8a16" in quantise(capsys, folder, "out.onnx", *words).out
    assert all("w8a16" in page and "<circle" in page for page in [*pages, (folder / "page.html").read_text()])


@pytest.mark.parametrize(
    ("model", "samples"),
    [(convolutions(), images(1)), (convolutions(), images(1) * 8), (convolutions(bias=1e7), images(4))],
    ids=["one sample", "all alike", "huge biases"],
)
def test_awkward_samples_and_weights_give_a_right_model(model, samples):
    assert worst(model, pw.optimize(model, precision="int8", inputs=samples).model, images(4, first=50)) < 0.02


def test_samples_that_are_not_finite_are_refused():
    (samples := rows(3))[1]["x"][0, 0] = np.inf
    with pytest.raises(pw.InputError, match="'x' holds a NaN or an infinity in sample 2"):
        pw.optimize(perceptron(), precision="int8", inputs=samples)


def test_a_model_that_is_quantised_already_is_refused():
    once = pw.optimize(perceptron(), precision="int8", inputs=rows(4)).model
    with pytest.raises(pw.InputError, match="quantised already"):
        pw.optimize(once, precision="int8", inputs=rows(4))


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.floats(-50, 0), st.floats(1, 50), st.integers(0, 99))
def test_no_input_within_the_stated_range_is_clipped(low, high, seed):
    model = convolutions()
    result = pw.optimize(model, precision="int8", inputs=images(4), ranges={"x": (low, high)}, max_error=0.01)
    rng = np.random.default_rng(seed)
    feeds = [rng.uniform(low, high, (1, 4, 8, 8)), rng.choice([low, high], (1, 4, 8, 8)), np.full((1, 4, 8, 8), high)]
    assert worst(model, flat(result.model), [{"x": each.astype(np.float32)} for each in feeds]) < 0.01


def test_outputs_that_the_provider_dequantises_after_a_reshape_are_no_cuts():
    pytest.importorskip("onnxruntime_qnn")
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        m (float[1,4,8] x) => (float[4,8] p, float[4,8] q, float[4,8] r) <int64[2] flat = {4, 8}> {
        a = Conv(x, w) g = Gelu(a) b = Conv(g, w) h = Gelu(b) s = Softmax(h) t = Tanh(s) u = Sigmoid(t)
        p = Reshape(s, flat) q = Reshape(t, flat) r = Reshape(u, flat) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 4, 1) / 2, "w"))
    result = pw.compile(model, "qnn:SM8635", inputs={"x": normal(1, 4, 8)}, max_error=0.3)
    assert (result.outcome.kind, len(result.plan.partitions)) == ("within_budget", 1)


def test_with_no_time_to_measure_the_layers_they_get_8_bits_and_not_4():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> m (float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(64, 64), "w"))

    def run_out_of_time(progress):
        if "each layer's error" in progress.doing:
            progress.deadline.strike()

    with progress_shown(run_out_of_time):
        result = pw.optimize(model, precision="int4", inputs={"x": normal(4, 64)}, max_error=0.03)
    assert result.accuracy.error < 0.03 and "time limit" in result.notes[-1]
