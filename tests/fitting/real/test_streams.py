"""Models with state, on chips: a state that grows, packs several tensors, or shows only in a written-out cell."""

import numpy as np
import pytest

import passwright as pw
from fitting.fitting_models import distance, with_weights
from fitting.npu import QNN, on_npu
from support import normal, session

INTEGERS = "qnn:SM8635"


def counting_lstm():
    """One cell never forgets, and gains about 1 on each step."""
    bias = np.zeros((1, 256), np.float32)
    bias[0, [0, 64, 96]] = 12
    text = """(float[1,1,16] x, float[2,1,32] state, float[1,128,16] w, float[1,128,32] r, float[1,256] b,
        float[32,16] v) => (float[1,1,16] y, float[2,1,32] next) {
        h, c = Split<axis=0, num_outputs=2>(state) all, hn, cn = LSTM<hidden_size=32>(x, w, r, b, , h, c)
        y = MatMul(hn, v) next = Concat<axis=0>(hn, cn) }"""
    return with_weights(text, w=normal(1, 128, 16) / 4, r=normal(1, 128, 32) / 8, b=bias, v=normal(32, 16) / 6)


def steps_of(model, count, shape, signal=(1, 1, 16)):
    original, state, feeds, results = session(model), np.zeros(shape, np.float32), [], []
    for seed in range(count):
        feeds.append({"x": normal(*signal, seed=seed), "state": state})
        result, state = original.run(None, feeds[-1])
        results.append(result)
    return feeds, results


@pytest.mark.parametrize("chip", [QNN, INTEGERS])
def test_a_growing_state_is_held_and_the_built_model_knows_its_pairs(chip, tmp_path):
    feeds, results = steps_of(model := counting_lstm(), 3000, (2, 1, 32))
    result = pw.compile(model, chip, inputs=feeds[:8], max_error=0.05, output=tmp_path / "out.onnx")
    assert result.outcome.level == "pass" and any("is held within" in note for note in result.notes)
    sequence = pw.Runner(tmp_path / "out.onnx").sequence()
    got = [sequence({"x": feed["x"]})["y"] for feed in feeds]
    assert distance([np.array(results[-100:])], [np.array(got[-100:])]) < 0.05


def test_a_state_that_cannot_be_held_is_a_warning():
    text = """(float[1,8] x, float[1,8] state) => (float[1,8] y, float[1,8] next) {
        size = Abs(x) next = Add(state, size) y = Sqrt(next) }"""
    feeds, _ = steps_of(model := with_weights(text), 8, (1, 8), (1, 8))
    outcome = pw.optimize(model, precision="float16", inputs=feeds, state={"next": "state"}).outcome
    assert (outcome.kind, outcome.level) == ("short_lived", "warning") and "--range state=" in outcome.next_step


def test_a_slow_average_is_no_growing_state():
    text = """(float[1,2] x, float[1,2] state, float[2] keep, float[2] take) => (float[1,2] y, float[1,2] next) {
        size = Abs(x) old = Mul(state, keep) new = Mul(size, take) next = Add(old, new) y = Add(next, x) }"""
    model = with_weights(text, keep=np.float32([0.5, 0.9999]), take=np.float32([0.5, 0.0001]))
    feeds, _ = steps_of(model, 8, (1, 2), (1, 2))
    assert (
        pw.optimize(model, precision="int8", inputs=feeds, state={"next": "state"}, max_error=0.2).outcome.shortfall
        is None
    )


@pytest.mark.parametrize(
    "cell",
    [
        "kept = Mul(gate, state) next = Add(kept, x)",
        "gap = Sub(state, x) kept = Mul(gate, gap) next = Add(x, kept)",
        "rest = Slice(x, zero, one) next = ScatterND(state, place, rest)",
    ],
)
def test_the_state_of_a_written_out_cell_is_found(cell):
    model = with_weights(f"""(float[2,4] x, float[2,4] state) => (float[2,4] y, float[2,4] next)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1,1] place = {{1}}>
        {{ gate = Sigmoid(x) {cell} y = Tanh(next) }}""")
    feeds, results = steps_of(model, 3, (2, 4), (2, 4))
    sequence = pw.Runner(model).sequence()
    np.testing.assert_allclose([sequence({"x": feed["x"]})["y"] for feed in feeds], results, atol=1e-6)


def test_each_part_of_a_state_has_its_own_scale(tmp_path):
    model = with_weights("""(float[1,16] x, float[2,16] state) => (float[1,16] y, float[2,16] next)
        <float faint = {0.001}, float loud = {3}, float back = {1000}> {
        small, large = Split<axis=0, num_outputs=2>(state) a = Mul(x, faint) b = Mul(x, loud)
        next = Concat<axis=0>(a, b) restored = Mul(small, back) y = Add(restored, large) }""")
    feeds, results = steps_of(model, 9, (2, 16), (1, 16))
    pw.compile(model, INTEGERS, inputs=feeds[:8], state={"next": "state"}, output=tmp_path / "out.onnx")
    (got, state), partitions, on_cpu = on_npu(tmp_path / "out.onnx", feeds[8], 68)
    assert partitions == 1 and set(on_cpu) == {"QuantizeLinear", "DequantizeLinear"}
    assert distance([results[8], feeds[8]["x"][0] / 1000], [got, state[0]]) < 0.002


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_unrolled_steps_share_their_weights(direction, tmp_path):
    count = 1 + (direction != "forward")
    weights = {"w": normal(count, 384, 64) / 8, "r": normal(count, 384, 128) / 11}
    text = f"""(float[4,1,64] x, float[{count},384,64] w, float[{count},384,128] r) => (float[4,{count},1,128] y) {{
        y = GRU<hidden_size=128, linear_before_reset=1, direction="{direction}">(x, w, r) }}"""
    feeds = [{"x": normal(4, 1, 64, seed=seed)} for seed in range(4)]
    pw.compile(with_weights(text, **weights), INTEGERS, inputs=feeds, max_error=0.1, output=tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 0.8 * sum(each.nbytes for each in weights.values())
