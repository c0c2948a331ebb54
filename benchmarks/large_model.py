"""Peak memory on a 3 GB model with external data, optimised into another folder. All processes count together."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BUILD = """
import sys, numpy as np, onnx
layers, width, folder = 48, 4096, sys.argv[1]
body = " ".join(f"t{n} = Transpose(w{n}) m{n} = MatMul(h{n}, t{n}) h{n + 1} = Tanh(m{n})" for n in range(layers))
model = onnx.parser.parse_model(
    f'<ir_version: 10, opset_import: ["" : 18]> g (float[N,2,{width}] h0) => (float[N,2,{width}] h{layers}) {{{body}}}'
)
with open(f"{folder}/weights", "wb") as file:
    for n in range(layers):
        weight = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=[width, width], data_location=1)
        for key, value in {"location": "weights", "offset": file.tell(), "length": 4 * width * width}.items():
            weight.external_data.add(key=key, value=str(value))
        (np.random.default_rng(n).standard_normal((width, width), np.float32) / 64).tofile(file)
onnx.save(model, f"{folder}/model.onnx")
"""


def run(*words):
    process, peak, start = psutil.Popen([sys.executable, "-m", "passwright", *map(str, words)]), 0, time.perf_counter()
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.01)
    print(f"=> status {process.returncode}, {time.perf_counter() - start:.0f} s, {peak / 2**20:.0f} MB\n", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        subprocess.run([sys.executable, "-c", BUILD, source], check=True)
        run("optimize", Path(source, "model.onnx"), "-o", Path(target, "model.onnx"), "--no-verify")
        run("optimize", Path(source, "model.onnx"), "-o", Path(target, "model.onnx"))
        run("verify", Path(source, "model.onnx"), Path(target, "model.onnx"))
