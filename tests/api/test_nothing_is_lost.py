"""No run replaces what it reads or what another model needs, and none drops what a file holds."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import onnx
import passwright as pw
from passwright.testing import parse_model
from support import as_proto, command, normal, run, weighty_model

FEED = {"h0": normal(1, 2, 64)}


def with_data_file(path, layers=2):
    onnx.save(weighty_model(layers), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "words",
    [
        "optimize m.onnx --inputs feed.npz -o feed.npz",
        "optimize m.onnx --inputs . -o out.onnx --report feed.npz",
        "optimize m.onnx -o m.onnx.data",
        "optimize m.onnx -o other.onnx.data",
        "optimize m.onnx -o out.onnx --passes @passes.txt --report passes.txt",
        "compile m.onnx -b npu.toml -o out.onnx --save-plan npu.toml",
        "partition m.onnx -b nnapi --save-plan m.onnx.data",
        "run m.onnx --inputs feed.npz -o link.npz",
    ],
)
def test_no_output_replaces_an_input_or_a_models_weights(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_data_file(tmp_path / "m.onnx"), with_data_file(tmp_path / "other.onnx")
    np.savez("feed.npz", **FEED)
    (tmp_path / "link.npz").symlink_to("feed.npz")
    (tmp_path / "passes.txt").write_text("default")
    (tmp_path / "npu.toml").write_text('ops = "*"')
    before = contents(tmp_path)
    assert command(capsys, *words.split()).status == 2
    assert contents(tmp_path) == before


def test_a_copy_of_a_model_keeps_its_weights_when_that_is_optimised_in_place(tmp_path):
    model = with_data_file(tmp_path / "m.onnx")
    (backup := tmp_path / "m.bak").write_bytes(model.read_bytes())
    expected = run(backup, FEED)
    pw.optimize(model, output=model)
    np.testing.assert_array_equal(run(backup, FEED), expected)
    np.testing.assert_allclose(run(model, FEED), expected, atol=1e-5)


@pytest.mark.parametrize("output", ["m.onnx", "new.onnx"])
def test_private_weights_stay_private(output, tmp_path):
    model = with_data_file(tmp_path / "m.onnx")
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    pw.optimize(model, output=tmp_path / output)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def trainable():
    model = as_proto(
        parse_model("""(float[1,2] x) => (float[1,2] y) <float[2,2] w = {1, 2, 3, 4}> {
        t = Transpose(w) m = MatMul(x, t) h = Identity(m) y = Relu(h) }""")
    )
    algorithm = onnx.parser.parse_graph("step () => (float[2,2] next) { next = Sub(w, h) }")
    model.training_info.append(onnx.helper.make_training_info(algorithm, [("w", "next")], None, None))
    return model


def test_training_information_is_kept_with_the_values_that_it_names():
    made = pw.compile(model := trainable(), ~pw.ops("Sin")).model
    assert made.training_info == model.training_info
    assert [each.name for each in (*made.graph.input, *made.graph.output, *made.graph.initializer)] == ["x", "y", "w"]
    assert "h" in {name for node in made.graph.node for name in node.output}


def test_an_edit_that_would_break_training_information_is_refused():
    with pytest.raises(pw.InputError, match="training information needs opset"):
        pw.optimize(trainable(), opset=13)


def test_sigterm_leaves_no_scratch_file(tmp_path):
    onnx.save(weighty_model(layers=8, width=512), model := tmp_path / "in.onnx")
    (out := tmp_path / "out").mkdir()
    words = [sys.executable, "-m", "passwright", "optimize", model, "-o", out / "o.onnx"]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(out.iterdir()):
            time.sleep(0.002)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, list(out.iterdir())) == (130, [])


@pytest.mark.parametrize(
    "words",
    [
        "optimize m.onnx -o out.onnx --reproducer out.onnx",
        "optimize m.onnx -o out.onnx --reproducer empty --report empty/reproducer.json",
        "optimize m.onnx -o out.onnx --static-cache 8 --prefill 2 --report out.prefill.onnx",
        "optimize m.onnx -o out.onnx --static-cache 8 --prefill 2 --save-recipe out.prefill.onnx",
        "compile m.onnx -b nnapi -o out.onnx --save-plan a.json --save-recipe empty/../a.json",
        "diagnose m.onnx --report a --reproducer a",
        "run m.onnx --inputs feed.npz -o out.npz --reproducer out.npz",
        "bench m.onnx --inputs feed.npz --save-plan a --reproducer a",
    ],
)
def test_no_two_outputs_share_a_path(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(weighty_model(), "m.onnx"), np.savez("feed.npz", **FEED), (tmp_path / "empty").mkdir()
    printed = command(capsys, *words.split())
    assert printed.status == 2 and ("two different files" in printed.err or "one within the other" in printed.err)
    assert {path.name for path in tmp_path.rglob("*")} == {"m.onnx", "feed.npz", "empty"}


@pytest.mark.parametrize(
    "words", ["optimize --report", "optimize --save-recipe", "partition -b onnxruntime --save-plan"], ids=str
)
def test_the_weights_make_way_for_another_output(words, tmp_path, capsys):
    model, out, other = with_data_file(tmp_path / "m.onnx"), tmp_path / "out.onnx", tmp_path / "out.onnx.data"
    assert command(capsys, *words.split(), other, model, "-o", out).status == 0
    assert other.read_text()[0] in "<{"
    np.testing.assert_allclose(run(out, FEED), run(model, FEED), atol=1e-5)


def test_two_results_do_not_share_a_name_in_an_npz_file(tmp_path, capsys):
    model = as_proto(
        parse_model("(float[2] x) => (seq(float[2]) y, float[2] z) { y = SequenceConstruct(x) z = Neg(x) }")
    )
    model.graph.output[1].name = model.graph.node[1].output[0] = "y.0"
    onnx.save(model, tmp_path / "m.onnx"), np.save(tmp_path / "x.npy", normal(2))
    printed = command(capsys, "run", tmp_path / "m.onnx", "--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert printed.status == 2 and "'y.0'" in printed.err
