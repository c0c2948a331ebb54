"""Samples as people have them: arrays in any file, and text, pictures and sound."""

import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

import passwright as pw
from passwright.testing import parse_model
from support import command, normal

MODEL = parse_model("(float[1,4] x, int32[1,2] n) => (y, m) { y = Neg(x) m = Neg(n) }")
ONE = parse_model("(float[1,4] x) => (y) { y = Neg(x) }")
X, N = normal(3, 1, 4), np.arange(6, dtype=np.int32).reshape(3, 1, 2)


def seen(model, inputs, **options):
    """The first input of each sample, as a job gets it."""
    found = []
    pw.verify(model, model, inputs=inputs, score=lambda outputs, _: found.append(-outputs["y"]) or 0, **options)
    return np.array(found[: len(found) // 2])


def as_raw(dtype):
    for at in range(3):
        X[at].tofile(f"x {at}.raw")
        N[at].astype(dtype).tofile(f"n{at}.raw")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("s.npz", lambda: np.savez("s.npz", x=X, n=N)),
        ("s.npz", lambda: np.savez("s.npz", x=X[:, 0], n=N[:, 0])),
        ("s.PT", lambda: torch.save({"x": torch.tensor(X), "n": torch.tensor(N)}, "s.PT")),
        ("s.pt", lambda: torch.save([(torch.tensor(x[0]), torch.tensor(n[0])) for x, n in zip(X, N)], "s.pt")),
        ("s.safetensors", lambda: safetensors.numpy.save_file({"x": X, "n": N}, "s.safetensors")),
    ],
)
def test_stacked_arrays_in_each_format(name, write):
    write()
    np.testing.assert_array_equal(seen(MODEL, name), X)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("line", ["x {0}.raw n{0}.raw", "n:=n{0}.raw  x:=x {0}.raw "])
def test_an_input_list_of_raw_files(dtype, line):
    as_raw(dtype)
    Path("list.txt").write_bytes(b"\xef\xbb\xbf#y m\r\n" + "\r\n\r\n".join(map(line.format, range(3))).encode())
    np.testing.assert_array_equal(seen(MODEL, "list.txt"), X)
    Path("one.txt").write_text(line.format(2))
    np.testing.assert_array_equal(pw.Runner(MODEL)("one.txt")["m"], -N[2])


def test_what_is_ambiguous_or_unsafe_is_named():
    np.savez("uneven.npz", x=X, n=N[:2])
    X.tofile("long.raw")
    torch.save({"x": print}, "code.pt")
    for model, name, cause in (
        (MODEL, "uneven.npz", "2 samples for one input, and 3"),
        (ONE, "long.raw", "48 bytes"),
        (ONE, "code.pt", "more than tensors"),
    ):
        with pytest.raises(pw.InputError, match=cause):
            pw.optimize(model, inputs=name)


def test_a_function_gets_each_line_or_file_and_a_failure_names_it(capsys):
    Path("lines.txt").write_bytes(b"\xef\xbb\xbf1 2 3 4\r\n\r\n5 6 7 8\r\n")
    np.testing.assert_array_equal(
        seen(ONE, "lines.txt", preprocess=lambda line: np.float32(line.split())), [[[1, 2, 3, 4]], [[5, 6, 7, 8]]]
    )
    Path("pictures/cats").mkdir(parents=True)
    Image.new("L", (4, 1), 7).save("pictures/cats/a.PNG")
    Path("pictures/cats/b.jpg").write_text("no picture")
    Path("own.py").write_text(
        "import numpy, PIL.Image\ndef read(path):\n    return {'x': numpy.array(PIL.Image.open(path))}"
    )
    pw.save(ONE, "in.onnx")
    words = ["optimize", "in.onnx", "--inputs", "pictures", "-o", "out.onnx"]
    assert "--preprocess" in command(capsys, *words).err
    assert "b.jpg" in command(capsys, *words, "--preprocess", "own.py:read").err
    Path("pictures/cats/b.jpg").unlink()
    assert command(capsys, *words, "--preprocess", "own.py:read").status == 0


@pytest.mark.parametrize(
    ("module", "model", "extra"), [("huggingface_hub", "hf:a/b/c.onnx", "hf"), ("safetensors.numpy", ONE, "samples")]
)
def test_a_missing_extra_is_named(monkeypatch, module, model, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pw.InputError, match=f"needs the '{extra}' extra"):
        pw.optimize(model, inputs="s.safetensors")
