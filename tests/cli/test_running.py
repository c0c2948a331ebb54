"""`run`, `bench` and `split`, and backends by name."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnx
import passwright as pw
from passwright.cli import execute
from running.runtime_models import X, chain, reference

MODEL = chain("Relu", "Erf", "Neg")
for dim, size in zip(MODEL.graph.input[0].type.tensor_type.shape.dim, X.shape):
    dim.dim_value = size  # NNAPI takes only fixed shapes
RUN = ["run", "möd el.onnx", "--inputs", "feed.npz", "-o", "out.npz"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "möd el.onnx")
    np.savez("feed.npz", v0=X.astype(np.float64))


def as_json(capsys, *arguments):
    assert execute([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_written():
    np.testing.assert_allclose(np.load("out.npz")["v3"], reference(MODEL, {"v0": X})["v3"], atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "partitions"),
    [
        ("nnapi", ["nnapi"] * 2),
        ("NNAPI@OpenVINO:precision=f32", ["nnapi"] * 2),
        ("CPUExecutionProvider", ["onnxruntime"]),
    ],
)
def test_run(capsys, backend, partitions):
    said = as_json(capsys, *RUN, "--backend", backend)
    assert [each["backend"] for each in said["partitions"]] == partitions
    assert said["outputs"] == {"v3": {"dtype": "float32", "shape": [3, 4]}}
    assert_written()


def test_a_backend_from_an_entry_point(capsys, monkeypatch, tmp_path):
    Path("toy-1.dist-info").mkdir()
    Path("toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    Path("toy-1.dist-info/entry_points.txt").write_text("[passwright.backends]\ntoy = running.runtime_models:Faulty\n")
    monkeypatch.syspath_prepend(tmp_path)
    said = as_json(capsys, *RUN, "--backend", "toy:miscomputed,Erf")
    assert [(fault["node"], fault["kind"]) for fault in said["faults"]] == [("n1", "miscomputed")]
    assert_written()


def test_split_and_run(capsys):
    said = as_json(capsys, "split", "möd el.onnx", "--stages", "2")
    assert len(said["stages"]) == 2
    assert execute(["run", said["manifest"], *RUN[2:]]) == 0
    assert_written()


def test_bench(capsys):
    bench = ["bench", *RUN[1:4], "-b", "nnapi@openvino", "--runs", "2"]
    said = as_json(capsys, *bench)
    assert set(said["alone"]) == {"openvino", "onnxruntime"}
    assert [(step["backend"], step["on_fallback"] is None) for step in said["steps"]] == [
        ("nnapi", False),
        (None, True),
        ("nnapi", False),
    ]
    assert execute(bench) == 0
    assert "openvino alone" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-b", "openvno"], "did you mean 'openvino'"),
        (["-b", "nnapi@coreml"], "unknown backend 'coreml'"),
        (["-b", "npu.toml@openvino"], "cannot read npu.toml"),
        (["-b", "onnxruntime:Nonesuch"], "no provider 'Nonesuch'"),
        (["-b", "NonesuchExecutionProvider"], "no provider 'NonesuchExecutionProvider'"),
        (["-b", "openvino:precision=int3"], "precision must be"),
        (["-b", "openvino:colour=red"], "colour"),
        (["--inputs", "möd el.onnx"], "not an .npz file"),
        (["-o", "möd el.onnx"], "two different files"),
        (["-o", "feed.npz"], "two different files"),
        (["-o", "nowhere/out.npz"], "no folder"),
    ],
)
def test_bad_input(capsys, arguments, cause):
    assert execute([*RUN, *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("out.npz").exists()
    assert pw.verify("möd el.onnx", MODEL, inputs="feed.npz")
