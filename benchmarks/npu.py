"""`compile` for Qualcomm's NPU beside the provider alone, at batch size 1, on the emulator.

usage: npu.py CORPUS_DIR [NAME ...]
Each route sees the first row of a feed, and is judged in plain onnxruntime on the second.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import passwright as pw  # first, as it turns onnxruntime's telemetry off


def on_npu(path, feed):
    """The outputs, the partitions, the nodes on the CPU and the seconds to compile."""
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "87"})
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    seconds, parts = time.perf_counter() - start, session.get_provider_graph_assignment_info()
    on_cpu = sum(len(part.get_nodes()) for part in parts if part.ep_name != qnn.EP_NAME)
    return session.run(None, feed), sum(part.ep_name == qnn.EP_NAME for part in parts), on_cpu, seconds


def judged(path, feed, expected):
    try:
        with ProcessPoolExecutor(1) as child:  # the compiler may abort
            outputs, partitions, on_cpu, seconds = child.submit(on_npu, path, feed).result()
    except Exception:
        return "fails", None
    error = max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in zip(expected, outputs))
    return f"{partitions} / {on_cpu} / {error:.2g}", seconds


def row(model, batch, folder):
    seen, unseen = ({name: array[at : at + 1] for name, array in batch.items()} for at in (0, 1))
    shapes = {name: array.shape for name, array in seen.items()}
    np.savez(folder / "seen.npz", **seen)
    expected = list(pw.Runner(model)(unseen).values())
    pw.optimize(model, passes=[], fix_shapes=shapes, verify=False, output=folder / "alone.onnx")
    words = ["compile", model, "-b", "qnn:soc_model=87", "--inputs", folder / "seen.npz", "-o", folder / "ours.onnx"]
    words += [f"--fix-shape={name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "passwright", *words], capture_output=True, check=False)
    took = time.perf_counter() - start
    (alone, _), (ours, seconds) = (judged(folder / f"{route}.onnx", unseen, expected) for route in ("alone", "ours"))
    return f"| {model.stem} | {alone} | {ours} | {took:.0f} | {took / seconds if seconds else np.nan:.1f} |"


if __name__ == "__main__":
    print("| model | the provider alone | `compile` | seconds | over the provider's compile |")
    print("|---" * 5 + "|")
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        batch = np.load(model.with_suffix(".0.npz"))
        if model.stem in (sys.argv[2:] or [model.stem]) and all(len(array) > 1 for array in batch.values()):
            with tempfile.TemporaryDirectory() as folder:
                print(row(model, batch, Path(folder)), flush=True)
