"""On an accelerator, the result is the fastest model within the budget."""

import numpy as np
import pytest

import passwright as pw
from fitting.fitting_models import distance, flat, with_weights
from fitting.npu import on_npu
from passwright.onnx.lowering.quicker import FORMS, QuickerForm
from support import as_proto, command, normal, op_types, run

TIMED, WIDTH = "qnn:QCS9100", 256


def block(*, is_shuffled=False):
    """An embedding, attention over four heads with a flattened Softmax, and a layer with a bias."""
    shuffle = "o = Add(h, b) g = Reshape(o, pairs) n = Transpose<perm=[0,1,3,2]>(g) y = Reshape(n, wide)"
    return with_weights(
        f"""(int64[1,16] ids, float[4096,{WIDTH}] table, float[{WIDTH},{WIDTH}] w, float[{WIDTH},1024] up,
        float[1024] b) => (y)
        <int64[4] heads = {{1, 16, 4, 64}}, int64[4] back = {{1, 4, 16, 16}}, int64[3] flat = {{1, 16, {WIDTH}}},
        float floor = {{-30}}, int64[4] pairs = {{1, 16, 2, 512}}, int64[3] wide = {{1, 16, 1024}}> {{
        e = Gather(table, ids) [keys] p = MatMul(e, w) r = Reshape(p, heads) q = Transpose<perm=[0,2,1,3]>(r)
        k = Transpose<perm=[0,2,3,1]>(r) s = MatMul(q, k) f = Flatten<axis=3>(s) m = Max(f, floor) a = Softmax(m)
        u = Reshape(a, back) v = MatMul(u, q) t = Transpose<perm=[0,2,1,3]>(v) j = Reshape(t, flat)
        [up] h = MatMul(j, up) {shuffle if is_shuffled else "y = Add(h, b)"} }}""",
        21,
        table=normal(4096, WIDTH),
        w=normal(WIDTH, WIDTH) / 64,
        up=normal(WIDTH, 1024) / 16,
        b=normal(1024) / 10,
    )


def texts(count, first=0):
    return [{"ids": np.random.default_rng(seed).integers(4096, size=(1, 16))} for seed in range(first, first + count)]


@pytest.mark.parametrize("form", FORMS)
def test_each_quicker_form_is_exact_and_keeps_the_names_of_the_layers(form):
    result = pw.optimize(block(is_shuffled=True), passes=[QuickerForm(form)], inputs=texts(1))
    assert (result.changed, result.verification.outcome) == (True, "equal")
    assert {"keys", "up"} <= {node.name for node in as_proto(result.model).graph.node}


@pytest.fixture(scope="module")
def fastest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fastest")
    options = {"output": folder / "out.onnx", "save_recipe": folder / "recipe.json"}
    return pw.compile(block(), TIMED, inputs=texts(8), max_error=0.1, **options), folder


def test_integers_win_where_they_are_quicker_and_the_samples_vouch_for_them(fastest):
    accuracy, (unseen,) = fastest[0].accuracy, texts(1, first=50)
    assert accuracy.layers
    assert accuracy.cost.seconds < accuracy.cost_as_given.seconds
    assert "estimate for the QCS9100; as given" in dict(fastest[0].outcome.facts)["cost"]
    outputs, partitions, _ = on_npu(fastest[1] / "out.onnx", unseen, soc_model=77)
    assert (partitions, distance(run(block(), unseen), outputs) < 0.1) == (1, True)


def test_a_recipe_builds_the_same_route_again(fastest):
    folder = fastest[1]
    pw.compile(block(), TIMED, inputs=texts(8), recipe=folder / "recipe.json", output=folder / "again.onnx")
    assert (folder / "again.onnx").read_bytes() == (folder / "out.onnx").read_bytes()


def test_one_sample_gets_floats_that_are_no_slower_than_the_provider_alone():
    accuracy = pw.compile(block(), TIMED, inputs=texts(1), max_error=0.1).accuracy
    assert not accuracy.layers
    assert accuracy.cost.seconds <= accuracy.cost_as_given.seconds


def test_the_smallest_model_is_smaller_than_the_fastest(fastest, tmp_path):
    pw.compile(block(), TIMED, inputs=texts(8), max_error=0.5, minimize="size", output=tmp_path / "small.onnx")
    assert (tmp_path / "small.onnx").stat().st_size < (fastest[1] / "out.onnx").stat().st_size


def test_a_table_in_two_bytes_is_as_exact_as_one_of_16_bits(tmp_path):
    model = with_weights(
        "(int64[1,16] ids, float[4096,256] t) => (y) { e = Gather(t, ids) y = Neg(e) }", t=normal(4096, 256)
    )
    result = pw.compile(model, "qnn:SM8635", inputs=texts(8), max_error=0.002, output=tmp_path / "out.onnx")
    assert (
        [layer.format for layer in result.accuracy.layers],
        "Add" in op_types(result.plan.placement.view.model),
    ) == (["w8+8a16"], True)
    (unseen,) = texts(1, first=50)
    assert distance(run(model, unseen), on_npu(tmp_path / "out.onnx", unseen, soc_model=68)[0]) < 0.002


def test_a_chip_with_no_estimate_names_the_one_that_stands_for_it_and_the_page_shows_the_trade(tmp_path, capsys):
    pw.save(block(), tmp_path / "in.onnx")
    np.savez(tmp_path / "x.npz", **texts(1)[0])
    words = ["--inputs", tmp_path / "x.npz", "-o", tmp_path / "out.onnx", "--report", tmp_path / "page.html"]
    assert "estimate for the SA8797" in command(capsys, "compile", tmp_path / "in.onnx", "-b", "qnn:SM8850", *words).out
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("Time against error", ">budget<", ">as given<", 'class="chosen"'))


def test_asking_for_floats_is_no_slower_than_leaving_the_choice():
    """At this opset, Gelu can only be written out, and the compiler has no Erf."""
    text = """(float[32,256] x, float[256,256] w) => (y)
        <float root = {1.41421356}, float one = {1}, float half = {0.5}> {
        a = MatMul(x, w) d = Div(a, root) e = Erf(d) f = Add(e, one) g = Mul(a, f) y = Mul(g, half) }"""
    model, feed = with_weights(text, 13, w=normal(256, 256) / 16), {"x": normal(32, 256)}
    asked, chosen = (
        pw.compile(model, TIMED, inputs=feed, max_error=0.1, precision=each) for each in ("float16", "auto")
    )
    assert asked.accuracy.cost.seconds <= 1.02 * chosen.accuracy.cost.seconds


def test_only_as_many_nodes_get_a_slower_form_as_the_budget_needs():
    """The quick kernel for Gelu errs by an amount, which only matters for the small values of the first layer."""
    layers = " ".join(f"a{at} = MatMul(h{at}, w{at}) h{at + 1} = Gelu(a{at})" for at in range(4))
    weights = {f"w{at}": normal(64, 64, seed=at) * np.float32(gain) for at, gain in enumerate([0.01, 8, 0.25, 0.25])}
    text = f"(float[16,64] h0, {', '.join(f'float[64,64] {name}' for name in weights)}) => (h4) {{ {layers} }}"
    result = pw.compile(with_weights(text, 20, **weights), TIMED, inputs={"h0": normal(16, 64, seed=9)}, max_error=0.5)
    assert result.outcome.level == "pass"
    assert [node.op_type for node in flat(result.model).graph.node].count("Max") == 1
