"""The budget can't be met on paper only."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import passwright as pw
from fitting.fitting_models import distance, flat, wide_ops, with_weights
from passwright.measuring.metrics import probability_shift
from passwright.testing import parse_model
from support import normal, run


def both(model, sample, feed):
    """The first output of the original and of its float16 form, which is made on another input."""
    made = pw.optimize(model, precision="float16", inputs=sample).model
    return run(model, feed)[0], ReferenceEvaluator(flat(made)).run(None, feed)[0]


def test_an_integer_output_is_exact():
    model = parse_model("(int64[50] i, float[50] k) => (y) { f = Cast<to = 1>(i) m = Mul(f, k) y = Cast<to = 7>(m) }")
    rng = np.random.default_rng(0)
    sample, feed = ({"i": rng.integers(0, 30000, 50), "k": np.float32(rng.random(50) < 0.9)} for _ in range(2))
    np.testing.assert_array_equal(*both(model, sample, feed))


def test_a_boolean_output_is_exact():
    model = parse_model("(float[200] x) => (y) <float level = {1013.1}> { r = Relu(x) y = Greater(r, level) }")
    np.testing.assert_array_equal(*both(model, {"x": normal(200) + 1013}, {"x": normal(200, seed=1) + 1013}))


@pytest.mark.parametrize(
    "end", ["y = Where(legal, z, fill)", "l = Mul(x, thousand) y = Concat<axis = 1>(z, l)"], ids=["fill", "channels"]
)
def test_large_values_hide_no_error_of_small_ones(end):
    model = with_weights(
        f"""(float[8,16] x, bool[8,4] legal, float[16,4] w) => (y)
        <float mean = {{1013}}, float fill = {{-1e9}}, float thousand = {{3}}> {{
        c = Sub(x, mean) z = MatMul(c, w) {end} }}""",
        w=normal(16, 4) / 4,
    )
    legal = normal(8, 4) < 1
    want, got = both(model, *({"x": normal(8, 16, seed=seed) + 1013, "legal": legal} for seed in (1, 2)))
    assert distance([want[:, :4][legal]], [got[:, :4][legal]]) < 0.02


@pytest.mark.parametrize("end", ["y = ArgMax<axis = 1>(p)", "v, i = TopK(p, two) y = GatherElements<axis = 1>(b, i)"])
def test_a_near_tie_costs_no_float32(end):
    model = parse_model(f"(float[1,8] s, float[1,8] b) => (y) <int64[1] two = {{2}}> {{ p = Tanh(s) {end} }}")
    scores = np.float32([[0.1, 1, -0.4, 1.000002, -1, 0.5, 0, -0.7]])
    result = pw.optimize(model, precision="float16", inputs={"s": scores, "b": normal(1, 8)})
    assert (wide_ops(result.model), result.accuracy.error < 0.002) == ([], True)


def test_a_wrong_row_is_no_tie():
    model = parse_model("""(float[4,8] s) => (y) <float far = {3000}> {
        a = Add(s, far) p = Sub(a, far) y = ArgMax<axis = 1>(p) }""")
    np.testing.assert_array_equal(*both(model, {"s": normal(4, 8)}, {"s": normal(4, 8, seed=1)}))


def test_quantised_outputs_count_as_numbers():
    model = parse_model("""(float[500] x) => (y) <float s = {0.01}, uint8 z = {128}> {
        t = Tanh(x) y = QuantizeLinear(t, s, z) }""")
    result = pw.optimize(model, precision="float16", inputs={"x": normal(500)})
    assert (wide_ops(result.model), 0 < result.accuracy.error < 0.02) == ([], True)


def largest_difference(expected, actual):
    return np.abs(expected - actual).max()


class Wrong(pw.backends.Toolchain):
    """Its last output is one too high."""

    runs_on = "device"

    def compile(self, piece, chip):
        return pw.backends.Artifact(handle=pw.backends.OnnxRuntime().compile(piece))

    def load(self, artifact):
        def call(feed):
            *others, last = artifact.handle(feed)
            return [*others, last + 1 if last.dtype == np.int64 else last]

        return call


@pytest.mark.parametrize("budget", [{"max_error": 0.5, "metric": largest_difference}, {"max_error": 3}])
def test_no_budget_allows_a_wrong_choice(budget):
    model = parse_model("(float[1,8] x) => (y) { t = Relu(x) y = ArgMax<axis = 1>(t) }")
    scores = np.float32([[1, 2, 9, 10, 9, 3, 4, 5]])  # the runner-up is behind by a quarter of their spread
    device = pw.backends.Accelerator(Wrong(), pw.backends.Chip(name="wrong"))
    with pytest.raises(pw.BudgetError):
        pw.compile(model, device, inputs={"x": scores}, ranges={"x": (1, 10)}, **budget)


class Swapping(Wrong):
    """It gives the first two boxes in each other's place."""

    def load(self, artifact):
        return lambda feed: [each[[1, 0, 2]] if each.shape == (3, 3) else each for each in artifact.handle(feed)]


@pytest.mark.parametrize(("second", "is_tie"), [(0.8999, True), (0.7, False)])
def test_boxes_may_change_places_only_if_their_scores_tie(second, is_tie):
    model = with_weights(
        """(float[1,1,3] s, float[1,3,4] boxes) => (int64[3,3] y) <int64[1] most = {3}, float[1] overlap = {0.5}> {
        t = Relu(s) y = NonMaxSuppression(boxes, t, most, overlap) }""",
        boxes=np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]),
    )
    device = pw.backends.Accelerator(Swapping(), pw.backends.Chip(name="swapping"))
    with contextlib.nullcontext() if is_tie else pytest.raises(pw.BudgetError):
        pw.compile(model, device, inputs={"s": np.float32([[[0.9, second, 0.2]]])}, ranges={"s": (0.1, 1)})


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-1, 1)), min_size=2, max_size=6))
def test_no_probability_moves_by_more_than_its_metric_says(pairs):
    want, noise = np.transpose(pairs)
    before, after = (np.exp(each) / np.exp(each).sum() for each in (want, want + noise))
    assert np.abs(after - before).max() <= probability_shift(want, want + noise) + 1e-12


@pytest.mark.parametrize(("width", "is_judged"), [(16, True), (512, False)])
def test_a_tiny_channel_counts_unless_it_is_a_dead_one_among_hundreds(width, is_judged):
    gains = np.float32([2e-6, *[1] * (width - 1)]) / 10
    model = with_weights(f"(float[4,{width}] x, float[{width}] g) => (y) {{ y = LayerNormalization(x, g) }}", g=gains)
    result = pw.optimize(model, precision="float16", inputs={"x": normal(4, width)})
    assert bool(wide_ops(result.model)) == is_judged
