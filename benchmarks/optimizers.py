"""passwright beside the other ONNX optimisers: nodes, CPU seconds and peak megabytes of the whole process.

usage: optimizers.py CORPUS_DIR
Each result is verified against the original on the model's inputs. Ratios are to the best peer on each model.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TOOLS = {
    "passwright": ["-m", "passwright", "optimize", "--no-verify", "{0}", "-o", "{1}"],
    "onnxslim": ["-c", "import onnx, onnxslim; onnx.save(onnxslim.slim({0!r}), {1!r})"],
    "onnxsim": ["-c", "import onnx, onnxsim; onnx.save(onnxsim.simplify({0!r})[0], {1!r})"],
    "onnxscript": [
        "-c",
        "import onnx_ir, onnxscript.optimizer as o; m = onnx_ir.load({0!r}); o.optimize(m); onnx_ir.save(m, {1!r})",
    ],
}
# In a process of its own, because a child's peak memory is never below its parent's.
INSPECT = """
import sys, passwright
original, result, *feeds = sys.argv[1:]
nodes = sum(node.op_type != "Constant" for node in passwright.load(result).graph.all_nodes())
print(nodes, passwright.verify(original, result, inputs=feeds).outcome)
"""


def measure(words, model):
    with tempfile.TemporaryDirectory() as folder:
        out = str(Path(folder, "out.onnx"))
        command = [sys.executable, *(word.format(str(model), out) for word in words)]
        _, status, used = os.wait4(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0
        )
        if status:
            return None, "failed"
        feeds = sorted(model.parent.glob(f"{model.stem}.?.npz"))
        nodes, outcome = subprocess.check_output([sys.executable, "-c", INSPECT, model, out, *feeds], text=True).split()
        return (int(nodes), used.ru_utime + used.ru_stime, used.ru_maxrss / 1024), outcome


if __name__ == "__main__":
    print(f"| model | {' | '.join(TOOLS)} |\n|{'---|' * (len(TOOLS) + 1)}")
    ratios = []
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        results = [measure(words, model) for words in TOOLS.values()]
        cells = [
            ("{} / {:.1f} / {:.0f}".format(*figures) if figures else "") + f" {outcome}" * (outcome != "equal")
            for figures, outcome in results
        ]
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)
        ours, *peers = (figures for figures, _ in results)
        ratios.append([mine / min(theirs) for mine, *theirs in zip(ours, *filter(None, peers))])
    means = map(statistics.geometric_mean, zip(*ratios))
    print("\nRatio to the best peer, geometric mean: nodes {:.2f}, CPU {:.2f}, memory {:.2f}".format(*means))
