"""Partitions after lowering, beside onnxruntime's route: its basic optimisations, then the fewest partitions.

usage: partitions.py CORPUS_DIR
"""

import statistics
import sys
import tempfile
from pathlib import Path

import passwright as pw  # first, as it turns onnxruntime's telemetry off


def optimised_by_onnxruntime(model, out):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(out), 4
    onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    return out


if __name__ == "__main__":
    print("| model | table | onnxruntime's route | partitions | coverage | boundary MB | nodes added |")
    print("|---" * 7 + "|")
    gains = []
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        with tempfile.TemporaryDirectory() as folder:
            baseline = pw.load(optimised_by_onnxruntime(model, Path(folder, "basic.onnx")))
            plain = len(pw.optimize(model, verify=False).model.graph)
            for table in sorted(Path(__file__).with_name("tables").glob("*.toml")):
                result = pw.optimize(model, backend=table, inputs=sorted(model.parent.glob(f"{model.stem}.?.npz")))
                if not result.verification:
                    sys.exit(f"{model.stem} on {table.stem}: {result.verification}")
                theirs, ours = pw.partition(baseline, table), pw.partition(result.model, table)
                gains.append(len(theirs.partitions) / len(ours.partitions))
                print(
                    f"| {model.stem} | {table.stem} | {len(theirs.partitions)} | {len(ours.partitions)} "
                    f"| {ours.coverage:.1%} | {ours.boundary_bytes / 1e6:.2f} | {len(result.model.graph) - plain} |",
                    flush=True,
                )
    print(f"\n{statistics.geometric_mean(gains):.1f} times fewer partitions (geometric mean)")
