"""The share of published models that end whole on a chip with floats and on one without, beside the vendor's routes.

usage: published.py DIR [NAME ...]
DIR is from models/small.py. Each route builds from the 32 samples, and is judged on the emulator for unseen ones: a
stream over 16 steps on its own state. A model is whole if it is one partition within the budget, and the CPU only
converts its inputs and outputs. The vendor's routes are the provider alone, and onnxruntime's W8A16 quantiser.
Our builds are kept in DIR/NAME, and one that is there is judged again as it is.
"""

import logging
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from npu import qnn_session
from quantising import by_onnxruntime, session

import passwright as pw

CHIPS = {"SM8850": (87, 0.02), "SM8635": (68, 0.05)}
CONVERSIONS = {"Cast", "DequantizeLinear", "QuantizeLinear"}


def feeds(folder):
    return [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def judge(original, built, soc_model):
    """The partitions, whether the CPU computes anything, and the error."""
    tests, reference, npu = feeds(original.with_suffix("") / "test"), session(original), qnn_session(built, soc_model)
    is_stream, state, sizes = len(tests) > 16, {}, []
    for feed in tests[:16] if is_stream else tests[:2]:
        want, got = reference.run(None, feed), npu.run(None, feed | state)
        if is_stream:  # its first input is the signal, and each other one is fed from the output in its place
            state, want = dict(zip(list(feed)[1:], got[1:])), want[:1]
        sizes.append(
            [(np.linalg.norm(np.float64(b) - a), np.linalg.norm(np.float64(a)) or 1) for a, b in zip(want, got)]
        )
    errors, norms = np.moveaxis(sizes, -1, 0)
    error = np.linalg.norm(errors) / np.linalg.norm(norms) if is_stream else np.max(errors / norms)
    parts = npu.get_provider_graph_assignment_info()
    on_cpu = {node.op_type for part in parts if "CPU" in part.ep_name for node in part.get_nodes()}
    return sum("CPU" not in part.ep_name for part in parts), bool(on_cpu - CONVERSIONS), float(error)


def by_vendor(original, chip, folder):
    """At fixed shapes, which its users must see to themselves."""
    samples = feeds(original.with_suffix("") / "calibration")
    shapes, opset = {name: array.shape for name, array in samples[0].items()}, 21 if chip == "SM8635" else None
    fixed, quantised = folder / "fixed.onnx", folder / "quantised.onnx"
    pw.optimize(original, passes=[], fix_shapes=shapes, freeze_inputs=True, opset=opset, verify=False, output=fixed)
    if chip == "SM8635":
        by_onnxruntime("w8a16", fixed, samples, quantised)
    return judge(original, quantised if chip == "SM8635" else fixed, CHIPS[chip][0])


def by_us(original, chip, _):
    if not (built := original.with_suffix("") / f"{chip}.onnx").exists():
        words = ["compile", original, "-b", f"qnn:{chip}", "--inputs", original.with_suffix("") / "calibration"]
        words += ["--max-error", CHIPS[chip][1], "-o", built]
        subprocess.run([sys.executable, "-m", "passwright", *map(str, words)], capture_output=True, check=True)
    return judge(original, built, CHIPS[chip][0])


def cell(route, original, chip):
    try:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as child:  # the compiler may abort
            partitions, computes_on_cpu, error = child.submit(route, original, chip, Path(folder)).result()
    except Exception:
        return False, "fails"
    is_whole = partitions == 1 and not computes_on_cpu and error <= CHIPS[chip][1]
    return is_whole, f"{partitions}{' and the CPU' if computes_on_cpu else ''} / {error:.2g}"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    columns = [(route, chip) for chip in CHIPS for route in (by_vendor, by_us)]
    models = [path for path in sorted(Path(sys.argv[1]).glob("*.onnx")) if path.stem in (sys.argv[2:] or [path.stem])]
    whole = Counter()
    for model in models:
        cells = {column: cell(column[0], model, column[1]) for column in columns}
        whole.update(column for column, (is_whole, _) in cells.items() if is_whole)
        print(f"| {model.stem} | {' | '.join(text for _, text in cells.values())} |", file=sys.stderr, flush=True)
    print(f"| whole, of {len(models)} | {' | '.join(str(whole[column]) for column in columns)} |", file=sys.stderr)
