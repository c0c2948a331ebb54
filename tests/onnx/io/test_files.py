import contextlib
import errno
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.onnx.io import writer
from support import NNAPI_OPS, assert_same_results, normal, op_types, run, weighty_model

FEED = {"h0": normal(3, 2, 64)}


def save_external(path, model=None, location="weights.bin"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or weighty_model(), path, save_as_external_data=True, location=location)
    return path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("dtype", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT4", "INT64", "BOOL", "FLOAT8E4M3FN"])
@pytest.mark.parametrize("raw", [True, False])
def test_weights_come_through_bit_for_bit(tmp_path, dtype, raw):
    array = (normal(9001) * 3).astype(ir.DataType[dtype].numpy())
    tensor = (
        onnx.numpy_helper.from_array(array, "w")
        if raw
        else onnx.helper.make_tensor("w", ir.DataType[dtype], [9001], array)
    )
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]> g () => (y, c) { y = Identity(w) }')
    model.graph.initializer.append(tensor)
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=tensor))
    onnx.save(model, tmp_path / "in.onnx")
    loaded = pw.load(tmp_path / "in.onnx")
    assert loaded.graph.initializers["w"].const_value.numpy().tobytes() == array.tobytes()
    pw.save(loaded, tmp_path / "out.onnx")
    graph = onnx.load(tmp_path / "out.onnx").graph
    for written in (graph.initializer[0], graph.node[1].attribute[0].t):
        assert onnx.numpy_helper.to_array(written).tobytes() == array.tobytes()


@pytest.mark.parametrize("external", [True, False])
def test_memory_does_not_follow_the_weights(tmp_path, external):
    model, path = weighty_model(layers=40, width=512), tmp_path / "in.onnx"
    save_external(path, model) if external else onnx.save(model, path)
    pw.optimize(weighty_model(), verify=False)  # so that no import is counted
    tracemalloc.start()
    pw.save(pw.optimize(path, verify=False).model, tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 512 * 512 * 4 / 5
    assert "Transpose" not in op_types(onnx.load(tmp_path / "out.onnx"))


def test_external_data_is_complete_in_another_folder(tmp_path):
    source, target = save_external(tmp_path / "a" / "m.onnx"), tmp_path / "ü b" / "模型 1.onnx"
    target.parent.mkdir()
    result = pw.optimize(source)
    pw.save(result.model, target)
    (source.parent / "weights.bin").unlink()
    assert result.verification
    assert sorted(contents(target.parent)) == ["模型 1.onnx", "模型 1.onnx.data"]
    onnx.checker.check_model(target)
    assert_same_results(weighty_model(), target, FEED)


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_EMBEDDED_LIMIT", 20_000)
    pw.save(weighty_model(), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size >= 3 * 64 * 64 * 4
    assert_same_results(weighty_model(), tmp_path / "m.onnx", FEED)


@pytest.mark.parametrize("external", [True, False])
def test_the_output_may_be_the_input_and_a_second_run_gives_the_same_bytes(tmp_path, external):
    path = tmp_path / "m.onnx"
    save_external(path, location="m.onnx.data") if external else onnx.save(weighty_model(), path)
    pw.save(pw.optimize(path).model, path)
    first = contents(tmp_path)
    pw.save(pw.optimize(path).model, path)
    assert (contents(tmp_path), len(first)) == (first, 1 + external)
    assert_same_results(weighty_model(), path, FEED)


def test_the_data_of_the_input_is_never_overwritten_for_another_model(tmp_path):
    source = save_external(tmp_path / "backup.onnx", location="m.onnx.data")
    pw.save(pw.optimize(source).model, tmp_path / "m.onnx")
    for path in (source, tmp_path / "m.onnx"):
        assert_same_results(weighty_model(), path, FEED)


KILLED = """
import os, sys, passwright as pw
path, countdown, replace = sys.argv[1], int(sys.argv[2]), os.replace
def die_at_a_rename(*names):
    global countdown
    if (countdown := countdown - 1) < 0:
        os._exit(9)
    replace(*names)
os.replace = die_at_a_rename
pw.save(pw.optimize(path, verify=False).model, path)
"""


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_at_any_stage_leaves_a_whole_model(tmp_path, renames):
    path = save_external(tmp_path / "m.onnx", location="m.onnx.data")
    assert subprocess.run([sys.executable, "-c", KILLED, path, str(renames)]).returncode == 9
    assert_same_results(weighty_model(), path, FEED)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
@pytest.mark.parametrize("writes", [0, 1])
def test_an_interrupted_write_leaves_everything_as_it_was(tmp_path, monkeypatch, failure, writes):
    path = save_external(tmp_path / "m.onnx", location="m.onnx.data")
    before, model, calls = contents(tmp_path), pw.optimize(path).model, []

    def failing(descriptor):
        calls.append(descriptor)
        if len(calls) > writes:
            raise failure

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(pw.InputError if isinstance(failure, OSError) else KeyboardInterrupt):
        pw.save(model, path)
    assert contents(tmp_path) == before


def test_a_hugging_face_cache(tmp_path):
    model, snapshot = (
        save_external(tmp_path / "blobs" / "1a", location="model.onnx_data"),
        tmp_path / "snapshots" / "main",
    )
    (tmp_path / "blobs" / "model.onnx_data").rename(tmp_path / "blobs" / "2b")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(Path("../../blobs", model.name))
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2b")
    assert pw.optimize(snapshot / "model.onnx").verification


@pytest.mark.parametrize(
    "location", ["../outside.bin", "sub/../../outside.bin", "..\\outside.bin", "{}/outside.bin", "link.bin"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    path = save_external(tmp_path / "in" / "m.onnx")
    (path.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(pw.InputError, match="outside the model's folder"):
        pw.load(path)


def test_weights_that_change_on_disk_are_not_read(tmp_path):
    onnx.save(weighty_model(), path := tmp_path / "m.onnx")
    model = pw.load(path)
    onnx.save(weighty_model(layers=4), path)
    with pytest.raises(pw.InputError, match="was overwritten"):
        pw.save(model, tmp_path / "out.onnx")


def test_nodes_out_of_order_are_sorted():
    model = weighty_model()
    model.graph.node.reverse()
    assert_same_results(weighty_model(), pw.fuse(model, pw.partition(model, pw.ops("Tanh"))), FEED)


def test_renaming_or_editing_a_copy_never_reaches_the_original():
    def meddle(model):
        weight = model.graph.initializers["w0"]
        weight.name = "other"
        weight.const_value.numpy()[:] = 0

    model = ir.from_proto(weighty_model())
    weight = model.graph.initializers["w0"]
    weight.const_value = ir.tensor(weight.const_value.numpy().copy(), name="w0")
    assert not np.any(run(pw.Pipeline([meddle])(model).model, FEED))
    assert weight.const_value.name == "w0"
    assert_same_results(weighty_model(), model, FEED)


WHOLE = weighty_model(layers=2, width=40).SerializeToString()
STRUCTURE = st.integers(0, 200) | st.integers(len(WHOLE) - 120, len(WHOLE) - 1)


@settings(max_examples=300)
@given(st.integers(0, len(WHOLE) - 1) | STRUCTURE)
def test_a_file_cut_anywhere_is_refused(tmp_path, length):
    (path := tmp_path / "cut.onnx").write_bytes(WHOLE[:length])
    with pytest.raises(pw.InputError):
        pw.load(path)


@settings(max_examples=1000)
@given(st.lists(st.tuples(STRUCTURE, st.integers(0, 255)), min_size=1, max_size=2))
def test_a_damaged_file_is_a_model_or_a_clear_error(tmp_path, damage):
    data = bytearray(WHOLE)
    for at, byte in damage:
        data[at] = byte
    (path := tmp_path / "damaged.onnx").write_bytes(data)
    with contextlib.suppress(pw.PasswrightError):
        model = pw.optimize(path, verify=False).model
        pw.save(pw.fuse(model, pw.partition(model, NNAPI_OPS)), tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").stat().st_size
