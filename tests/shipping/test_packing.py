"""A packed folder checks itself without passwright, and `verify` reads what comes back."""

from pathlib import Path

import numpy as np
import pytest

import onnx
import passwright as pw
from decoders.tiny_decoders import multi_head
from shipping.shipped import INTEGERS, classifier, in_kit, rows
from support import command


def negate(pattern):
    for file in Path("kit").glob(pattern):
        tensor = onnx.load_tensor(file)
        onnx.save_tensor(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name), file)


def test_from_a_pass_to_the_device_and_back(capsys):
    pytest.importorskip("onnxruntime_qnn")
    classifier()
    rows("samples")
    rows("new", 5, start=50)
    pw.compile("in.onnx", INTEGERS, inputs="samples", max_error=0.2, output="out.onnx")
    packed = command(capsys, "pack", "out.onnx", "--original", "in.onnx", "--inputs", "new", "-o", "kit", "--json")
    assert packed.json["data_sets"] == 5
    assert "run check.py on the device" in command(capsys, "verify", "in.onnx", "kit").err

    done = in_kit("kit", "check.py")
    assert (done.returncode, done.stdout[:4]) == (0, "PASS")
    assert all(each in done.stdout for each in ("which is no device", "1 partition", "the compiler's estimate"))
    back = pw.verify("in.onnx", "kit")
    assert back and back.verdict.accuracy.cases_run == {"emulator": 5}
    assert f"The error is {back.verdict.accuracy.error:.2g} " in done.stdout

    negate("test_data_set_3/result_0.pb")
    assert not pw.verify("in.onnx", "kit")
    negate("test_data_set_1/output_0.pb")
    done = in_kit("kit", "check.py")
    assert (done.returncode, done.stdout[:4]) == (1, "FAIL") and "test_data_set_1" in done.stdout


def test_a_decoder_gets_the_loop_that_generates():
    pw.save(multi_head(), "in.onnx")
    prompt = {"ids": np.int64([[3, 1, 4]])}
    pw.optimize("in.onnx", static_cache=8, precision="float16", inputs=prompt, output="out.onnx")
    pw.pack("out.onnx", original="in.onnx", inputs=prompt, output="kit")
    assert in_kit("kit", "check.py").returncode == 0
    sequence, tokens = pw.Runner("out.onnx").sequence(), [3, 1, 4]
    while sequence.length < sequence.capacity:
        tokens.append(int(sequence(tokens[sequence.length :])["logits"][0, -1].argmax()))
    assert in_kit("kit", "generate.py", "3", "1", "4").stdout.split() == list(map(str, tokens))


def test_a_folder_in_use_or_another_original_is_refused_and_nothing_is_left():
    classifier()
    rows("samples")
    pw.optimize("in.onnx", rename={"y": "z"}, output="renamed.onnx")
    with pytest.raises(pw.InputError, match="not an empty folder"):
        pw.pack("in.onnx", original="in.onnx", inputs="samples", output="samples")
    with pytest.raises(pw.InputError, match="not built from that original"):
        pw.pack("renamed.onnx", original="in.onnx", inputs="samples", output="kit")
    assert not Path("kit").exists()
