"""Whatever onnxruntime loads is read, verified and written whole."""

import multiprocessing

import ml_dtypes
import numpy as np
import pytest

import onnx
import passwright as pw
from support import normal, run, weighty_model

HEAD = '<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 2, "f" : 1]>'


def through_a_file(proto, tmp_path):
    onnx.save(proto, tmp_path / "in.onnx")
    assert pw.optimize(tmp_path / "in.onnx", output=tmp_path / "out.onnx").verification
    return tmp_path / "out.onnx"


def test_a_map_output(tmp_path):
    proto = onnx.parser.parse_model(
        f"""{HEAD} g (float[1,2] x) => (seq(map(string, float[])) y) {{
        same = Identity(x) y = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(same) }}"""
    )
    assert run(through_a_file(proto, tmp_path), {"x": np.float32([[1, 3]])}) == [[{"no": 1, "yes": 3}]]


def test_a_sparse_weight_and_an_untyped_output(tmp_path):
    proto = onnx.parser.parse_model(f"{HEAD} g (float[3] x) => (float[3] y) {{ s = Mul(x, w) y = Identity(s) }}")
    parts = onnx.numpy_helper.from_array(np.float32([4]), "w"), onnx.numpy_helper.from_array(np.array([1]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    proto.graph.output.add(name="s")
    written = through_a_file(proto, tmp_path)
    assert len(onnx.load(written).graph.sparse_initializer) == 1
    assert np.array(run(written, {"x": np.ones(3, np.float32)})).tolist() == [[0, 4, 0]] * 2


def test_bfloat16_at_the_edges_of_a_runner():
    proto = onnx.parser.parse_model(
        f"{HEAD} g (bfloat16[2] x) => (bfloat16[2] y) {{ f = Cast<to=1>(x) n = Neg(f) y = Cast<to=16>(n) }}"
    )
    y = pw.Runner(proto)({"x": np.float32([1.5, -2])})["y"]
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [-1.5, 2])


def test_functions_that_expand_past_the_limit_are_refused():
    head = '<domain: "f", opset_import: ["" : 18, "f" : 1]>'
    calls = " ".join(f"{head} f{n + 1} (a) => (d) {{ b = f.f{n}(a) c = f.f{n}(b) d = f.f{n}(c) }}" for n in range(30))
    text = f"{HEAD} g (float[1] x) => (float[1] y) {{ y = f.f30(x) }} {head} f0 (a) => (b) {{ b = Cos(a) }} {calls}"
    with pytest.raises(pw.InputError, match="500,000"):
        pw.optimize(onnx.parser.parse_model(text))


def write_copies(model, path):
    for _ in range(5):
        pw.save(model, path)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_writers_share_one_model_and_one_output(tmp_path):
    onnx.save(weighty_model(layers=12), tmp_path / "in.onnx", save_as_external_data=True)
    arguments = pw.load(tmp_path / "in.onnx"), tmp_path / "out.onnx"
    workers = [multiprocessing.get_context("fork").Process(target=write_copies, args=arguments) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 3
    feed = {"h0": normal(1, 2, 64)}
    np.testing.assert_array_equal(run(tmp_path / "out.onnx", feed), run(weighty_model(layers=12), feed))
