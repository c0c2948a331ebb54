"""Models whose outputs are fed back: the budget along a run, and sequences, also in stages."""

import json
import os
import signal

import numpy as np
import pytest

import passwright as pw
from decoders.tiny_decoders import TOKENS, feed_of, from_torch, logits_by_hand, worst_step
from fitting.fitting_models import with_weights
from passwright.testing import parse_model
from support import normal, session

SUMMING = parse_model("""(float[1,64] x, float[1,64] total) => (float[1,64] y, float[1,64] next)
    <float tiny = {0.0004}> { a = Abs(x) step = Mul(a, tiny) next = Add(total, step) y = Neg(next) }""")
SAMPLE = {"x": normal(1, 64), "total": np.ones((1, 64), np.float32)}


def after(model, steps):
    run, total = session(model), SAMPLE["total"]
    for _ in range(steps):
        _, total = run.run(None, SAMPLE | {"total": total})
    return total


def test_an_error_that_builds_up_along_a_run_is_held_to_the_budget():
    """In float16 each step is lost beside the total, which no single step shows."""
    options = {"inputs": SAMPLE, "precision": "float16", "max_error": 0.005}
    assert not pw.optimize(SUMMING, **options).accuracy.kept
    result = pw.optimize(SUMMING, state={"next": "total"}, **options)
    assert result.accuracy.kept
    np.testing.assert_allclose(after(result.model, 64), after(SUMMING, 64), rtol=0.005)


@pytest.mark.parametrize(
    ("pair", "cause"), [({"nxt": "total"}, "no output 'nxt'"), ({"y": "x", "next": "x"}, "two outputs")]
)
def test_a_wrong_pair_is_refused(pair, cause):
    with pytest.raises(pw.InputError, match=cause):
        pw.optimize(SUMMING, inputs=SAMPLE, precision="float16", state=pair)


def recurrent():
    return with_weights(
        """(float[1,1,4] x, float[1,1,8] h, float[1,1,8] c, float[1,32,4] w, float[1,32,8] r) => (y, h2, c2) {
        y, h2, c2 = LSTM<hidden_size=8>(x, w, r, , , h, c) }""",
        w=normal(1, 32, 4),
        r=normal(1, 32, 8) / 3,
    )


def filtering():
    return with_weights(
        """(float[1,1,4] x, float[1,1,2] h, float[1,1,3] w) => (y, h2)
        <int64[1] a = {4}, int64[1] b = {6}, int64[1] at = {2}> {
        both = Concat<axis=2>(h, x) y = Conv(both, w) h2 = Slice(both, a, b, at) }""",
        w=normal(1, 1, 3),
    )


@pytest.mark.parametrize("build", [recurrent, filtering])
def test_state_is_found_in_the_graph_and_fed_back(build):
    run, sequence = session(model := build()), pw.Runner(model, check=False).sequence()
    held = {each.name: np.zeros(each.shape, np.float32) for each in run.get_inputs()[1:]}
    for seed in range(3):
        y, *made = run.run(None, held | (new := {"x": normal(1, 1, 4, seed=seed)}))
        held = dict(zip(held, made))
        np.testing.assert_allclose(sequence(new)["y"], y, atol=1e-6)


def test_the_range_of_a_state_is_that_of_a_whole_run():
    feed = {"x": 3 * normal(1, 1, 4), "h": np.zeros((1, 1, 8), np.float32), "c": np.zeros((1, 1, 8), np.float32)}
    sequence = pw.Runner(pw.optimize(recurrent(), inputs=feed, precision="float16").model, check=False).sequence()
    for _ in range(64):
        sequence({"x": feed["x"]})
    assert sequence.length == 64


def test_a_model_with_no_state_has_no_sequence_until_a_pair_is_named():
    with pytest.raises(pw.InputError, match="name them"):
        (runner := pw.Runner(SUMMING, check=False)).sequence()
    sequence = runner.sequence({"next": "total"})
    sequence(SAMPLE)
    np.testing.assert_allclose(-sequence({"x": SAMPLE["x"]})["y"], after(SUMMING, 2))


def test_stages_keep_their_cache_and_a_killed_actor_gets_it_back(tmp_path):
    ray = pytest.importorskip("ray")
    model, ids = from_torch(dynamo=False), TOKENS[:1, :10]
    static = pw.optimize(model, static_cache=10, inputs=feed_of(model, ids[:, :2])).model
    manifest, want = pw.split(static, tmp_path / "stages", stages=2), logits_by_hand(model, ids)
    assert any("a" in stage["inputs"] for stage in json.loads(manifest.read_text())["stages"])
    assert worst_step(want, pw.Runner(manifest, check=False).sequence()(ids)["logits"]) < 1e-4
    with pw.Runner(manifest, ray=True, check=False) as runner:
        sequence, other = runner.sequence(), runner.sequence()
        got = [sequence(ids[:, :4])["logits"]]
        other(ids[:, 5:])
        with pytest.raises(pw.InputError):
            sequence([3, 10**6])
        assert not {"a", "c"} & sequence._past.values.keys()
        for at, actor in zip((4, 7), runner._engine.actors):
            os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
            got.append(sequence(ids[:, at : at + 3])["logits"])
    assert worst_step(want, np.concatenate(got, 1)) < 1e-4


@pytest.mark.parametrize(("gain", "is_kept"), [(1, False), (1e6, True)])
def test_a_small_channel_of_the_state_counts_as_far_as_later_outputs_show_it(gain, is_kept):
    """The last channel is the difference of two near numbers, which float16 gets wrong."""
    model = with_weights(
        """(float[1,4] x, float[1,4] h, float[4] near, float[4] gains) => (y, next) {
        a = Abs(x) b = Mul(a, near) next = Sub(a, b) loud = Mul(h, gains) y = Add(loud, x) }""",
        near=np.float32([0.5, 0.25, 0.5, 0.9999]),
        gains=np.float32([1, 1, 1, gain]),
    )
    feed = {"x": 1 + np.abs(normal(1, 4)), "h": np.float32([[1, 1, 1, 1e-4]])}
    result = pw.optimize(model, inputs=feed, precision="float16", state={"next": "h"})
    assert bool(result.accuracy.kept) == is_kept
