"""`compile` for Qualcomm's NPU beside the provider alone, at batch size 1, on the emulator.

usage: npu.py CORPUS_DIR [NAME ...]
Each route sees one input, and is judged in plain onnxruntime on another: the rows of a feed, or else the two feeds.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import passwright as pw  # first, as it turns onnxruntime's telemetry off


def qnn_session(path, soc_model, **settings):
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    settings |= {"backend_path": qnn.get_qnn_htp_path(), "soc_model": str(soc_model)}
    options.add_provider_for_devices(devices, settings)
    return onnxruntime.InferenceSession(path, options, enable_fallback=False)


def on_npu(path, feed, soc_model=87):
    """The outputs, the partitions, the nodes on the CPU and the seconds to compile."""
    import onnxruntime_qnn as qnn

    start = time.perf_counter()
    session = qnn_session(path, soc_model)
    seconds, parts = time.perf_counter() - start, session.get_provider_graph_assignment_info()
    on_cpu = sum(len(part.get_nodes()) for part in parts if part.ep_name != qnn.EP_NAME)
    return session.run(None, feed), sum(part.ep_name == qnn.EP_NAME for part in parts), on_cpu, seconds


class Judged(NamedTuple):
    partitions: int = 0
    on_cpu: int = 0
    error: float = np.inf
    seconds: float = np.nan

    def __str__(self):
        return f"{self.partitions} / {self.on_cpu} / {self.error:.2g}" if self.partitions else "fails"

    @property
    def is_whole(self):
        return (self.partitions, self.on_cpu) == (1, 0) and self.error <= 0.02


def judged(path, feed, expected, soc_model=87):
    try:
        with ProcessPoolExecutor(1) as child:  # the compiler may abort
            outputs, partitions, on_cpu, seconds = child.submit(on_npu, path, feed, soc_model).result()
    except Exception:
        return Judged()
    error = max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in zip(expected, outputs))
    return Judged(partitions, on_cpu, error, seconds)


def two_inputs(model):
    """None for a model whose two feeds are single rows of different shapes."""
    first, second = (dict(np.load(model.with_suffix(f".{number}.npz"))) for number in (0, 1))
    if all(len(array) > 1 for array in first.values()):
        return [{name: array[at : at + 1] for name, array in first.items()} for at in (0, 1)]
    return [first, second] if all(first[name].shape == second[name].shape for name in first) else None


def compared(model, seen, unseen, folder):
    np.savez(folder / "seen.npz", **seen)
    expected = list(pw.Runner(model)(unseen).values())
    shapes = {name: array.shape for name, array in seen.items()}
    pw.optimize(model, passes=[], fix_shapes=shapes, verify=False, output=folder / "alone.onnx")
    words = ["compile", model, "-b", "qnn:SM8850", "--inputs", folder / "seen.npz", "-o", folder / "ours.onnx"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "passwright", *words], capture_output=True, text=True, check=False)
    took = time.perf_counter() - start
    print(done.stderr, end="", file=sys.stderr)
    alone, ours = (judged(folder / f"{route}.onnx", unseen, expected) for route in ("alone", "ours"))
    print(f"| {model.stem} | {alone} | {ours} | {took:.0f} | {took / ours.seconds:.1f} |", flush=True)
    return alone.is_whole, ours.is_whole


if __name__ == "__main__":
    print("| model | the provider alone | `compile` | seconds | over the provider's compile |")
    print("|---" * 5 + "|")
    rows = []
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        if model.stem in (sys.argv[2:] or [model.stem]) and (inputs := two_inputs(model)):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(compared(model, *inputs, Path(folder)))
    alone, ours = map(sum, zip(*rows))
    print(f"\nOf {len(rows)} models, {ours} end whole and within 2%, and {alone} with the provider alone.")
