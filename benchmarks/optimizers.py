"""passwright beside the other ONNX optimisers: nodes, CPU seconds and peak megabytes of all its processes.

usage: optimizers.py CORPUS_DIR
Each result is verified against the original on the model's inputs. Ratios are to the best peer on each model.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import passwright as pw  # which turns onnxruntime's telemetry off, for the peers too

TOOLS = {
    "passwright": ["-m", "passwright", "optimize", "--no-verify", "{0}", "-o", "{1}"],
    "verified": ["-m", "passwright", "optimize", "{0}", "-o", "{1}"],
    "onnxslim": ["-c", "import onnx, onnxslim; onnx.save(onnxslim.slim({0!r}), {1!r})"],
    "onnxsim": ["-c", "import onnx, onnxsim; onnx.save(onnxsim.simplify({0!r})[0], {1!r})"],
    "onnxscript": [
        "-c",
        "import onnx_ir, onnxscript.optimizer as o; m = onnx_ir.load({0!r}); o.optimize(m); onnx_ir.save(m, {1!r})",
    ],
}


def used_by(command):
    """CPU seconds, and the peak of the memory of all its processes together, with shared pages counted once."""
    process, seconds, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), {}, 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.05)
    return None if process.returncode else (sum(seconds.values()), peak / 2**20)


def measure(words, model):
    with tempfile.TemporaryDirectory() as folder:
        out = str(Path(folder, "out.onnx"))
        if (used := used_by([sys.executable, *(word.format(str(model), out) for word in words)])) is None:
            return None, "failed"
        nodes = sum(node.op_type != "Constant" for node in pw.load(out).graph.all_nodes())
        return (nodes, *used), pw.verify(model, out, inputs=sorted(model.parent.glob(f"{model.stem}.?.npz"))).outcome


if __name__ == "__main__":
    print(f"| model | {' | '.join(TOOLS)} |\n|{'---|' * (len(TOOLS) + 1)}")
    ratios = {"unverified": [], "verified": []}
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        results = [measure(words, model) for words in TOOLS.values()]
        cells = [
            ("{} / {:.1f} / {:.0f}".format(*figures) if figures else "") + f" {outcome}" * (outcome != "equal")
            for figures, outcome in results
        ]
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)
        peers = [figures for figures, _ in results[2:] if figures]
        for (ours, _), rows in zip(results, ratios.values()):
            rows.append([mine / min(theirs) for mine, *theirs in zip(ours, *peers)])
    for name, rows in ratios.items():
        means = map(statistics.geometric_mean, zip(*rows))
        print("{}, over the best peer: nodes {:.2f}, CPU {:.2f}, memory {:.2f}".format(name, *means))
