"""`compile` for the RK3588 beside the toolkit's own float16 and int8, on its simulator and by its count of cycles.

usage: rockchip.py DIR NAME ...
DIR has NAME.onnx, and samples in NAME/calibration and NAME/test. PASSWRIGHT_RKNN_PYTHON names the toolkit's Python.
Our builds are kept in DIR/NAME, and one that is there is judged again as it is.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

BUDGET, JUDGED = 0.05, 4


def feeds(folder):
    return [dict(np.load(file)) for file in sorted(Path(folder).glob("*.npz"))]


def in_the_toolkit(model, samples, route):
    """Leaves the outputs for each test sample in the current folder, and the layers' cycles in the log."""
    from rknn.api import RKNN

    import onnx

    names, toolkit = [each.name for each in onnx.load(model).graph.input], RKNN(verbose=True)
    lines = []
    for number, feed in enumerate(feeds(Path(samples, "calibration"))):
        lines.append(" ".join(files := [f"input.{number}.{at}.npy" for at in range(len(names))]))
        for file, name in zip(files, names):
            np.save(file, feed[name])
    Path("list.txt").write_text("\n".join(lines))
    toolkit.config(target_platform="rk3588")
    toolkit.load_onnx(model)
    toolkit.build(do_quantization=route == "int8", dataset="list.txt")
    toolkit.export_rknn("model.rknn")
    toolkit.init_runtime()
    for number, feed in enumerate(feeds(Path(samples, "test"))[:JUDGED]):
        outputs = toolkit.inference([feed[name] for name in names], data_format=["nchw"] * len(names))
        np.savez(f"output.{number}.npz", *outputs)


def cell(model, samples, route, expected):
    with tempfile.TemporaryDirectory() as folder:
        words = [os.environ["PASSWRIGHT_RKNN_PYTHON"], Path(__file__).resolve(), "--toolkit", model, samples, route]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            return "fails"
        error = max(
            np.linalg.norm(got.ravel() - np.float64(want).ravel()) / np.linalg.norm(want)
            for wanted, outputs in zip(expected, feeds(folder), strict=True)
            for want, got in zip(wanted.values(), outputs.values(), strict=True)
        )
    cycles = re.findall(r" (?:CPU|NPU|GPU) .* \d+/\d+/(\d+) ", done.stdout + done.stderr)
    return f"{sum(map(int, cycles)) / 1e3:,.0f} / {error:.2g}"


def compare(model):
    import passwright as pw

    samples = model.with_suffix("")
    tests = feeds(samples / "test")[:JUDGED]
    expected = list(map(pw.Runner(model), tests))
    with tempfile.TemporaryDirectory() as folder:
        # The toolkit's users must see to these edits themselves.
        shapes, fixed = {name: array.shape for name, array in tests[0].items()}, Path(folder, "fixed.onnx")
        opset = min(pw.load(model).opset_imports[""], 19)
        pw.optimize(model, passes=[], fix_shapes=shapes, freeze_inputs=True, opset=opset, verify=False, output=fixed)
        cells = [cell(fixed, samples, route, expected) for route in ("float16", "int8")]
    if not (built := samples / "RK3588.onnx").exists():
        pw.compile(model, "rknn:RK3588", inputs=samples / "calibration", max_error=BUDGET, output=built)
    print(f"| {model.stem} | {' | '.join(cells)} | {cell(built, samples, 'as it is', expected)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--toolkit":
        in_the_toolkit(*sys.argv[2:])
    else:
        for each in sys.argv[2:]:
            compare(Path(sys.argv[1], f"{each}.onnx").resolve())
