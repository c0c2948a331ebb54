"""An index may count from the end, though no sample does."""

import numpy as np
import pytest

import passwright as pw
from fitting.fitting_models import distance
from fitting.npu import QNN, on_npu
from passwright.testing import parse_model
from support import normal, run


@pytest.mark.parametrize(
    ("later", "body"),
    [
        ([[-2]], "y = ScatterND(r, at, row)"),
        ([[-2]], "y = GatherND(r, at)"),
        ([[-1, -3]], "y = GatherND(r, at)"),
        ([[-7]], "pair = Concat<axis=1>(second, at) y = ScatterND(r, pair, cell)"),
    ],
)
def test_tuples_of_indices_are_right_on_the_chip(later, body, tmp_path):
    model = parse_model(f"""(float[3,8] x, int64[1,{len(later[0])}] at) => (y)
        <float[1,8] row = {{9,8,7,6,5,4,3,2}}, float[1] cell = {{9}}, int64[1,1] second = {{1}}> {{
        r = Tanh(x) {body} }}""")
    pw.compile(model, QNN, inputs={"x": normal(3, 8), "at": np.zeros_like(later)}, output=tmp_path / "out.onnx")
    feed = {"x": normal(3, 8, seed=1), "at": np.array(later)}
    assert distance(run(model, feed), on_npu(tmp_path / "out.onnx", feed)[0]) < 0.02
