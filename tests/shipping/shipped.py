"""Small models with samples, in the current folder."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import onnx
from fitting import fitting_models
from support import as_proto, normal

INTEGERS, FLOATS = "qnn:SM8635", "qnn:SM8850"


def with_weights(text, path="in.onnx", **weights):
    declared = "".join(f", float{list(array.shape)} {name}" for name, array in weights.items())
    model = as_proto(fitting_models.with_weights(text.replace(") =>", f"{declared}) =>", 1), **weights))
    onnx.save(model, path)
    return model


def save_samples(folder, feeds):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(Path(folder, f"{number}.npz"), **feed)
    return feeds


def classifier(path="in.onnx", gain=1):
    text = "(float[1,16] x) => (float[1,4] y) { a = Gemm(x, w, b) r = Relu(a) y = MatMul(r, v) }"
    return with_weights(text, path, w=normal(16, 16) / 4, b=1 + normal(16, seed=2) / 4, v=gain * normal(16, 4, seed=1))


def rows(folder, count=16, start=10, gain=1):
    return save_samples(folder, [{"x": gain * normal(1, 16, seed=start + at)} for at in range(count)])


def tagger(is_masked=True):
    """It gives a row for each token, and their sum, which ignores padding only if it `is_masked`."""
    weigh = "k = Cast<to=1>(mask)" if is_masked else "c = Cast<to=1>(mask) z = Sub(c, c) k = Exp(z)"
    text = f"""(int64[1,L] ids, int64[1,L] mask) => (float[1,L,64] each, float[1,1,64] total) <int64[1] one = {{1}}> {{
        e = Gather(table, ids) each = MatMul(e, w) {weigh} u = Unsqueeze(k, one) total = MatMul(u, each) }}"""
    return with_weights(text, table=1 + normal(50, 64), w=normal(64, 64, seed=1) / 8)


def sentence(length):
    return {"ids": np.random.default_rng(length).integers(1, 50, (1, length)), "mask": np.ones((1, length), np.int64)}


def in_kit(folder, *words):
    """Run a script of a packed folder, where passwright can't be imported."""
    Path(folder, "passwright.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, env=environment)
