"""A PASS holds for the next input, run as its user will run it."""

import json

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from fitting.fitting_models import distance, with_weights
from passwright.testing import parse_model
from support import as_proto, command, normal, run


def classifier(seed=0, batch=1, classes=6):
    return with_weights(
        f"""(float[{batch},32] x, float[32,64] u, float[64] b, float[64,{classes}] v) => (y) {{
        h = MatMul(x, u) a = Add(h, b) r = Relu(a) y = MatMul(r, v) }}""",
        u=normal(32, 64, seed=seed) / 5,
        b=normal(64, seed=seed) / 10,
        v=normal(64, classes, seed=seed + 1) / 8,
    )


def features(count, first=100):
    return [{"x": normal(1, 32, seed=seed)} for seed in range(first, first + count)]


def errors(original, made, feeds):
    """On each feed, the worse of a session with default options and one without optimisations."""
    default = onnxruntime.InferenceSession(as_proto(made).SerializeToString())
    return [max(distance(run(original, f), got) for got in (default.run(None, f), run(made, f))) for f in feeds]


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sampled_from([1, 8, 32]), st.sampled_from(["int8", "int4"]))
def test_a_pass_holds_for_fresh_quieter_and_shifted_inputs(seed, count, precision):
    result = pw.optimize(model := classifier(seed), precision=precision, inputs=features(count), max_error=0.04)
    fresh = [feed["x"] for feed in features(12, first=500)]
    feeds = [
        {"x": x * np.float32(gain) + np.float32(shift)} for x in fresh for gain, shift in ((1, 0), (0.3, 0), (1, 0.4))
    ]
    assert result.outcome.level == "pass"
    assert max(errors(model, result.model, feeds)) <= 0.04


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
def test_the_budget_holds_where_a_default_session_rounds_the_inputs_of_a_layer(backend):
    w = normal(128, 64) / 11
    model = with_weights("(float[8,128] x, float[128,64] w) => (y) { y = MatMul(x, w) }", w=w - w.mean(0))
    *samples, unseen = ({"x": normal(8, 128, seed=seed) + 30} for seed in range(9))
    assert errors(model, pw.optimize(model, backend, precision="int8", inputs=samples).model, [unseen])[0] <= 0.02


@pytest.mark.parametrize("batch", ["N", 24])
def test_each_row_of_a_batch_is_a_sample(batch):
    stacked = np.concatenate([feed["x"] for feed in features(24)]) * np.logspace(-1, 0, 24, dtype=np.float32)[:, None]
    result = pw.optimize(model := classifier(batch=batch), precision="int4", inputs={"x": stacked}, max_error=0.05)
    (want,), (got,) = (run(each, {"x": stacked}) for each in (model, result.model))
    assert max(distance([a], [b]) for a, b in zip(want, got)) <= result.accuracy.error * 1.001 <= 0.05


def test_too_few_samples_give_a_warning_that_says_how_many_would_do():
    def outcome(count):
        return pw.optimize(classifier(classes=64), precision="w8a16", inputs=features(count), max_error=0.025).outcome

    few = outcome(1)
    assert (few.kind, few.level, few.exit_status) == ("unproven", "warning", 0)
    assert few.accuracy.error < 0.025 < few.accuracy.next_error
    assert "--max-error" in few.next_step
    assert outcome(64).level == "pass"


def test_the_verdict_names_only_what_was_held_to_the_budget():
    facts = dict(pw.optimize(classifier(), precision="int8", inputs=features(8)).outcome.facts)
    assert facts["holds for"].startswith("inputs like the samples, also quieter")
    assert "only for overflow" in facts["ranges"]
    stated = pw.optimize(classifier(), precision="int8", inputs=features(8), ranges={"x": (-5, 5)})
    assert dict(stated.outcome.facts)["holds for"] == "x from -5 to 5"


def test_a_text_model_is_held_to_any_padding_length_and_words():
    model = with_weights(
        """(int64[1,T] ids, int64[1,T] mask, float[300,32] table, float[32,32] w) => (y)
        <int64[1] last = {2}, int64[1] tokens = {1}> { e = Gather(table, ids) f = Cast<to=1>(mask)
        m = Unsqueeze(f, last) k = Mul(e, m) p = ReduceSum<keepdims=0>(k, tokens) y = MatMul(p, w) }""",
        table=normal(300, 32),
        w=normal(32, 32) / 6,
    )
    rng, mask = np.random.default_rng(0), np.int64([np.arange(8) < 5])
    result = pw.optimize(
        model, precision="int8", inputs=[{"ids": rng.integers(9, size=(1, 8)), "mask": mask} for _ in range(8)]
    )
    assert {"with rare words", "with no padding", "padded on the left", "longer"} <= set(result.accuracy.variations)
    long = {"ids": rng.integers(300, size=(1, 60)), "mask": np.int64([np.arange(60) > 4])}
    assert errors(model, result.model, [long])[0] <= 0.02


@pytest.mark.parametrize(("count", "kind"), [(1, "unproven"), (16, "unproven"), (140, "within_budget")])
def test_a_share_passes_only_with_a_count_that_shows_it(count, kind):
    outcome = pw.optimize(classifier(), precision="int8", inputs=features(count), metric="top1=0.9").outcome
    assert (outcome.kind, outcome.accuracy.choice_count) == (kind, count // 4 or 1)
    assert "top choice" in dict(outcome.facts)["next input"]
    if kind == "unproven":  # 29 choices that all agree show 90%, and one in four samples is held out
        assert 110 <= outcome.accuracy.samples_needed <= 120


def test_a_share_of_one_means_that_no_sample_changes():
    result = pw.optimize(model := classifier(), precision="int4", inputs=features(40), metric="top1=1")
    assert (result.outcome.level, dict(result.outcome.facts)["holds for"]) == ("pass", "the samples alone")
    assert all(run(model, feed)[0].argmax() == run(result.model, feed)[0].argmax() for feed in features(40))


@pytest.mark.parametrize(
    ("options", "cause"), [({"metric": "top1=0.9"}, "single score"), ({"metric": np.append}, "the metric must give")]
)
def test_a_metric_that_can_not_judge_the_output_is_refused(options, cause):
    with pytest.raises(pw.InputError, match=cause):
        pw.optimize(classifier(classes=1), precision="int8", inputs=features(4), **options)


def test_clipped_samples_are_named_and_a_recipe_keeps_the_range(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pw.save(classifier(), "in.onnx")
    np.savez("x.npz", **features(1)[0])
    words = ["optimize", "in.onnx", "--inputs", "x.npz", "-o", "out.onnx", "--json"]
    first = command(capsys, *words, "--precision", "int8", "--range", "x=-1,1", "--save-recipe", "recipe.json").json
    assert "the stated ranges clip 1 sample" in json.dumps(first["notes"])
    assert command(capsys, *words, "--recipe", "recipe.json").json["accuracy"]["ranges"] == {"x": [-1, 1]}


def test_a_chip_whose_compiler_takes_floats_that_it_lacks_gets_integers():
    pytest.importorskip("onnxruntime_qnn")
    result = pw.compile(classifier(), "qnn:SM8350", inputs=features(8), max_error=0.1)
    assert [layer.format for layer in result.accuracy.layers] == ["w8a16"] * 2


def test_a_decoders_cache_is_no_signal_that_may_be_quiet_or_silent():
    model = parse_model("""(int64[1] ids, float[2,2] past) => (y, present)
        <float[3,2] table = {1, 2, 3, 4, 5, 6}> {
        new = Gather(table, ids) present = Concat<axis=0>(past, new) y = Tanh(present) }""")
    feed = {"ids": np.int64([1]), "past": np.float32([[1, -2], [3, 0.5]])}
    accuracy = pw.optimize(model, precision="w8a16", inputs=feed).accuracy
    assert not any(word in " ".join(accuracy.variations) for word in ("quieter", "silent"))


@pytest.mark.parametrize("seed", range(4))
def test_in_floats_the_variations_of_every_sample_vouch_for_the_result(seed):
    """Of four samples only one is held out, and its few errors alone would leave the bound very wide."""
    feeds = [{"x": normal(1, 32, seed=10 * seed + number)} for number in range(4)]
    accuracy = pw.optimize(classifier(seed), precision="float16", inputs=feeds).accuracy
    assert accuracy.kept == ()
    assert accuracy.next_error < 15 * accuracy.error
