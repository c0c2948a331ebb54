"""The edit after which a model takes a camera's pixels."""

import numpy as np
import pytest

import passwright as pw
from shipping.shipped import with_weights
from support import normal, op_types, run

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIXELS = np.random.default_rng(0).integers(256, size=(1, 8, 6, 3), dtype=np.uint8)
NUMBERS = np.float32((PIXELS / 255 - MEAN) / STD).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize(
    ("first", "added"),
    [
        ("Conv(x, w)", ["Cast", "Transpose"]),
        ("Conv<pads=[1,1,1,1]>(x, w)", ["Cast", "Transpose", "Sub"]),
        ('Conv<auto_pad="SAME_UPPER">(x, w)', ["Cast", "Transpose", "Sub"]),
        ("Tanh(x)", ["Cast", "Transpose", "Sub", "Mul"]),
    ],
)
def test_it_is_exact_and_folds_what_it_can(first, added, order):
    model = with_weights(f"(float[N,3,8,6] x) => (y) {{ y = {first} }}", w=normal(4, 3, 3, 3))
    result = pw.optimize(model, passes=[], camera=order, pixel_mean=MEAN, pixel_std=STD, inputs={"x": NUMBERS})
    got = run(result.model, {"x": PIXELS if order == "rgb" else PIXELS[..., ::-1].copy()})[0]
    np.testing.assert_allclose(got, run(model, {"x": NUMBERS})[0], atol=1e-4)
    assert [op for op in op_types(result.model) if op != "Gather"][:-1] == added


def test_figures_that_are_missing_or_do_not_fit_the_samples_are_refused():
    model = with_weights("(float[1,3,8,6] x) => (y) { y = Conv(x, w) }", w=normal(4, 3, 3, 3))
    with pytest.raises(pw.InputError, match="--pixel-mean"):
        pw.optimize(model, camera="rgb")
    with pytest.raises(pw.InputError, match="has pixels from -"):
        pw.optimize(model, camera="rgb", pixel_scale=1 / 255, inputs={"x": NUMBERS})
