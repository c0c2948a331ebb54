import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from passwright.testing import parse_model
from support import assert_same_results, normal, op_types

CONSTANTS = """<float[2,2,1,1] w = {1, -2, 3, 4}, float[2] bias = {1, -1}, int64[8] pads = {0, 1, 0, 0, 0, 0, 2, 0},
    float[4] scales = {1, 2, 2, 1}, int64[2] space = {1, 2}, int64[1] one = {1}, int64[1] last = {-1}>"""
IN_NHWC = [
    "{1} = Relu({0})",
    "{1} = Add({0}, bias)",
    "{1} = Pad({0}, pads)",
    '{1} = Resize({0}, "", scales)',
    '{1} = Resize<mode="linear">({0}, "", scales)',
    "{1} = Softmax({0})",
    "{1}m = ReduceMean({0}, space) {1} = Mul({0}, {1}m)",
    "{1}a, {1}b = Split<axis=3, num_outputs=2>({0}) {1}c = Tanh({1}b) {1} = Concat<axis=-1>({1}c, {1}a)",
    "{1}s = Slice({0}, one, last, one) {1} = Concat<axis=1>({0}, {1}s)",
]


def converted_from_nhwc(steps, outputs="y"):
    body = " ".join(step.format(f"v{at}", f"v{at + 1}") for at, step in enumerate(steps))
    return parse_model(f"""(float[N,2,4,5] x) => ({outputs}) {CONSTANTS} {{ c = Conv(x, w)
        v0 = Transpose<perm=[0,2,3,1]>(c) {body} t = Transpose<perm=[0,3,1,2]>(v{len(steps)}) y = Conv(t, w) }}""")


@settings(max_examples=40)
@given(st.lists(st.sampled_from(IN_NHWC), min_size=1, max_size=4))
def test_a_model_from_nhwc_loses_its_transposes(steps):
    model = converted_from_nhwc(steps)
    result = pw.optimize(model, verify=False).model
    assert "Transpose" not in op_types(result)
    assert_same_results(model, result, {"x": normal(2, 2, 4, 5)})


@pytest.mark.parametrize("outputs", ["y, v1", "y, v0", "y, v1, v2"])
def test_values_that_leave_the_region_keep_their_layout(outputs):
    model = converted_from_nhwc(IN_NHWC[:3], outputs)
    result = pw.optimize(model)
    assert result.verification and op_types(result.model).count("Transpose") <= 2
    assert not pw.optimize(result.model, verify=False).changed
