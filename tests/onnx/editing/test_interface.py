from dataclasses import dataclass

import numpy as np
import pytest

import onnx
import passwright as pw
from passwright.onnx.editing.interface import ChannelsLast
from passwright.testing import parse_model
from support import command, normal, op_types, run, saved, weighty_model

CHAIN = "(float[N,4] x, float[N,4] z) => (float[N,4] y) { a = Exp(x) b = Add(a, z) c = Tanh(b) y = Neg(c) }"
IMAGE = "(float[N,2,3,4] x) => (float[N,1,3,4] y) <float[1,2,1,1] w = {1, -2}> { c = Conv(x, w) y = Relu(c) }"


def names(values):
    return [value.name for value in values]


def test_a_model_is_cut_out_between_inner_values():
    result = pw.optimize(parse_model(CHAIN), keep_inputs=["a"], outputs=["c"])
    assert (names(result.model.graph.inputs), op_types(result.model)) == (["z", "a"], ["Add", "Tanh"])
    a, z = normal(2, 4), normal(2, 4, seed=1)
    np.testing.assert_allclose(run(result.model, {"a": a, "z": z})[0], np.tanh(a + z), atol=1e-6)


def test_names_may_swap_and_may_be_those_of_inner_values():
    result = pw.optimize(parse_model(CHAIN), rename={"x": "z", "z": "x", "y": "a"})
    assert names([*result.model.graph.inputs, *result.model.graph.outputs]) == ["z", "x", "a"]
    first, second = normal(2, 4), normal(2, 4, seed=1)
    np.testing.assert_allclose(
        run(result.model, {"z": first, "x": second})[0], -np.tanh(np.exp(first) + second), atol=1e-6
    )


def test_images_are_taken_and_given_as_nhwc(tmp_path, capsys):
    model, out, x = saved(tmp_path / "m.onnx", IMAGE), tmp_path / "out.onnx", normal(2, 2, 3, 4)
    np.savez(tmp_path / "feed.npz", image=x.transpose(0, 2, 3, 1))
    words = ["--channels-last", "x", "--channels-last", "y", "--rename", "x=image", "--inputs", tmp_path / "feed.npz"]
    assert command(capsys, "optimize", model, "-o", out, *words).status == 0
    (actual,) = run(out, {"image": x.transpose(0, 2, 3, 1).copy()})
    np.testing.assert_allclose(actual, run(model, {"x": x})[0].transpose(0, 2, 3, 1), atol=1e-6)


def test_an_edit_is_compared_with_the_original():
    @dataclass(frozen=True)
    class Wrong(ChannelsLast):
        def run(self, model):
            model.graph[-1].op_type = "Abs"
            return super().run(model)

    with pytest.raises(pw.MismatchError, match="after wrong, the output 'y'"):
        pw.optimize(parse_model(IMAGE), passes=[Wrong(("x",))])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rename", "x=z"], "'z' would name two"),
        (["--rename", "a=b"], "no input or output 'a'"),
        (["--rename", "x"], "OLD=NEW"),
        (["--keep-input", "c", "--keep-input", "a"], "no output depends on 'a'"),
        (["--keep-input", "y"], "'y' is an output"),
        (["--channels-last", "x"], "needs a batch, channels"),
        (["--ir-version", "7"], "opset 18 needs IR version 8"),
        (["--opset", "21", "--ir-version", "9"], "opset 21 needs IR version 10"),
        (["--ir-version", "99"], "the newest IR version"),
        (["--custom-ops", "absent.so"], "no library of custom ops"),
        (["--custom-ops", __file__], "can't load custom ops"),
    ],
)
def test_a_refused_edit_says_why_and_writes_nothing(tmp_path, capsys, words, message):
    printed = command(capsys, "optimize", saved(tmp_path / "m.onnx", CHAIN), "-o", tmp_path / "out.onnx", *words)
    assert printed.status == 2 and message in printed.err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_weights_move_out_of_the_file_and_back(tmp_path, capsys):
    onnx.save(weighty_model(), model := tmp_path / "m.onnx")
    assert (
        command(capsys, "optimize", model, "-o", tmp_path / "a.onnx", "--external-data", "--ir-version", 8).status == 0
    )
    assert command(capsys, "optimize", tmp_path / "a.onnx", "-o", tmp_path / "b.onnx", "--no-external-data").status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "a.onnx.data", "b.onnx", "m.onnx"]
    assert onnx.load(tmp_path / "b.onnx").ir_version == 8 and pw.verify(model, tmp_path / "b.onnx")


def test_a_model_with_custom_ops_is_verified_with_their_library(tmp_path, capsys):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    text = """<ir_version: 8, opset_import: ["" : 18, "ai.onnx.contrib": 1]> g (float[2,2] x) => (float[2,2] y) {
        a = Identity(x) p, n = ai.onnx.contrib.NegPos(a) y = Sub(p, n) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    words = ["optimize", model, "-o", out := tmp_path / "out.onnx", "--json"]
    assert command(capsys, *words).json["verification"]["outcome"] == "inconclusive"
    assert command(capsys, *words, "--custom-ops", library).json["verification"]["outcome"] == "equal"
    assert command(capsys, "verify", model, out, "--custom-ops", library).status == 0


@pytest.mark.parametrize(
    ("dtype", "constant"),
    [("float16", 70_000), ("float16", [1, 1e-9]), ("float", -1e39), ("float", 1j), ("int64", 10**30), ("uint8", -1)],
)
def test_a_constant_that_its_dtype_cannot_hold_is_refused(dtype, constant):
    model = parse_model(f"({dtype}[2] x, {dtype}[2] c) => (y) {{ y = Add(x, c) }}")
    with pytest.raises(pw.PasswrightError, match="can't hold"):
        pw.optimize(model, set_inputs={"c": constant})


def test_a_constant_may_be_rounded_or_infinite():
    model = parse_model("(float16[2] x, float16[2] c) => (y) { y = Add(x, c) }")
    made = pw.optimize(model, set_inputs={"c": [0.1, -np.inf]}).model
    np.testing.assert_array_equal(run(made, {"x": np.zeros(2, np.float16)})[0], np.float16([0.1, -np.inf]))
