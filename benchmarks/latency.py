"""How long each optimised model takes in onnxruntime at its default level, as a ratio to the original.

usage: latency.py CORPUS_DIR [NAME ...]
The two are run in turn on one thread, and the ratio is the median over the pairs of runs.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import passwright as pw  # first, as it turns onnxruntime's telemetry off

SECONDS, FEWEST_PAIRS = 6, 9


def session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def latency_ratio(original, optimised, feed):
    sessions, pairs = (session(original), session(optimised)), []

    def timed(each):
        start = time.process_time()
        each.run(None, feed)
        return time.process_time() - start

    deadline = time.process_time() + SECONDS
    while len(pairs) <= FEWEST_PAIRS or time.process_time() < deadline:
        order = -1 if len(pairs) % 2 else 1
        pairs.append([timed(each) for each in sessions[::order]][::order])
    return statistics.median(after / before for before, after in pairs[1:])


if __name__ == "__main__":
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        if model.stem in sys.argv[2:] or len(sys.argv) == 2:
            with tempfile.TemporaryDirectory() as folder:
                pw.save(pw.optimize(model, verify=False).model, out := Path(folder, "out.onnx"))
                feed = dict(np.load(model.with_suffix(".0.npz")))
                print(f"{model.stem:14}{latency_ratio(model, out, feed):.3f}", flush=True)
