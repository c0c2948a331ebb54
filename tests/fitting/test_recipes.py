"""Formats, observers and recipes, and the search over them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pytest

import passwright as pw
from fitting.fitting_models import decoder_block, wide_ops, with_weights
from passwright.fitting.search import Search
from passwright.testing import parse_model
from support import as_proto, assert_same_results, normal

POSITIONS = """(float[8] x, int64[8] position) => (float[8] y) <float rate = {0.37}> {
    r = Cast<to = 1>(position) p = Abs(r) a = Mul(p, rate) w = Sin(a) t = Tanh(x) y = Mul(t, w) }"""
LATE = {"x": normal(8), "position": np.arange(9001, 9009)}


@pytest.mark.parametrize(
    ("model", "feed"), [(decoder_block(1e5), {"h0": normal(4, 32)}), (parse_model(POSITIONS), LATE)]
)
def test_a_recipe_alone_makes_the_model_that_was_measured(model, feed, monkeypatch):
    found, search = [], Search.best
    monkeypatch.setattr(Search, "best", lambda *arguments: found.append(search(*arguments)) or found[0])
    fitted, recipe = pw.optimize(model, precision="float16", inputs=feed).model, found[0].recipe
    again = pw.Pipeline([*recipe.rewriting(), *recipe.scaling(), *recipe.adjusting(), *recipe.converting()])(
        pw.optimize(model, inputs=feed).model
    )
    assert as_proto(again.model).graph == as_proto(fitted).graph


def test_a_job_with_no_result_at_its_time_limit_names_what_it_was_doing():
    with pytest.raises(pw.PasswrightError, match=r"seconds were up while .*larger --time-limit") as raised:
        pw.optimize(parse_model(POSITIONS), precision="float16", inputs=LATE, time_limit=1e-9)
    assert (raised.value.outcome.kind, raised.value.outcome.exit_status) == ("out_of_time", 1)


@dataclass(frozen=True)
class Count(pw.Observer):
    def measure(self, array):
        return array.size

    def merge(self, first, second):
        return first + second


class Single(pw.Format):
    name, wide, narrow = "float32 for float64", ir.DataType.DOUBLE, ir.DataType.FLOAT

    def watch(self, model):
        return {Count(): ["e"], pw.Ranges(): ["e"]}

    def limits(self, model, nodes, statistics):
        return pw.Limits(notes=[f"{statistics[Count()]['e']} elements, up to {statistics[pw.Ranges()]['e'].high:.0f}"])


def test_a_format_of_ones_own_sees_its_statistics_and_survives_combining():
    model = parse_model("(double[3] x) => (y) { e = Abs(x) y = Neg(e) }")
    device = pw.Device(~pw.dtypes("float64"), formats=[Single()]) & ~pw.ops("Sin")
    feeds = [{"x": np.array([1.0, -2, each])} for each in (3, 7, 4, 5)]
    result = pw.compile(model, device, inputs=feeds, ranges={"x": (-8, 8)})
    assert [node.op_type for each in result.plan.partitions for node in each.nodes] == ["Abs", "Neg"]
    assert result.notes[0].endswith("up to 8")
    assert_same_results(model, result.model, feeds[0])


def test_some_samples_are_held_out_of_calibration():
    model = parse_model("(double[3] x) => (y) { e = Abs(x) y = Neg(e) }")
    feeds = [{"x": np.array([1.0, each, -each])} for each in range(2, 10)]
    four, eight = (pw.optimize(model, precision=Single(), inputs=feeds[:count]).notes[0] for count in (4, 8))
    assert int(eight.split()[0]) - int(four.split()[0]) == 3 * 3


def test_a_device_with_no_formats_gets_no_narrow_node():
    with pytest.raises(pw.CoverageError, match="float32"):
        pw.compile(parse_model(POSITIONS), pw.Device(~pw.dtypes("float32"), formats=[]), inputs=LATE)


def test_an_unknown_precision_gets_the_nearest():
    with pytest.raises(pw.InputError, match="did you mean 'float16'"):
        pw.optimize(parse_model(POSITIONS), precision="float61")


def test_bfloat16_is_measured_with_real_rounding():
    model = with_weights("(float[4,8] x, float[8,8] w) => (y) { m = MatMul(x, w) y = Tanh(m) }", w=normal(8, 8) / 8)
    result = pw.optimize(model, precision="bfloat16", inputs={"x": normal(4, 8)})
    assert wide_ops(result.model) == []
    assert 1e-3 < result.accuracy.error < 0.02


def test_an_excluded_node_is_neither_lowered_nor_converted():
    model = parse_model("(float[4] x) => (y) { a = Relu(x) [mine] s = Sub(a, x) y = Relu(s) }")
    device = pw.ops("Relu", "Neg", "Add") & ~pw.dtypes("float32")
    result = pw.compile(model, device, exclude="mine", inputs={"x": normal(4)})
    assert wide_ops(result.model) == ["Sub"]


def test_diagnose_converts_nothing_in_float32():
    found = pw.diagnose(parse_model(POSITIONS), ~pw.dtypes("float32"), precision="float32", inputs=LATE)
    assert found.error == 0
