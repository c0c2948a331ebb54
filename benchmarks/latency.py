"""How long each optimiser's result takes in onnxruntime at its default level, over the original's time.

usage: latency.py CORPUS_DIR [NAME ...]
All take turns on one thread, in sessions with the same settings. A result that is missing or wrong gets a dash.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from runtimes import bare_onnxruntime, rounds_of

OURS = ["-m", "passwright", "optimize", "--no-verify", "{0}", "-o", "{1}"]
TOOLS = {
    "onnxslim": ["-c", "import onnxslim; onnxslim.slim({0!r}, {1!r})"],
    "onnxruntime's transformer optimiser": [
        "-c",
        "from onnxruntime.transformers import optimizer as o; "
        "o.optimize_model({0!r}, opt_level=0).save_model_to_file({1!r})",
    ],
    "passwright": OURS,
    "with --native-ops": [*OURS, "-b", "onnxruntime", "--native-ops", "--inputs", "{2}"],
}
SECONDS = 12


def agree(original, other, feed):
    try:
        pairs = zip(*(bare_onnxruntime(path, feed, default=True)() for path in (original, other)), strict=True)
        return all(np.allclose(got, want, rtol=1e-3, atol=1e-3) for want, got in pairs)
    except Exception:
        return False


def ratios(model, folder):
    feeds = sorted(model.parent.glob(f"{model.stem}.?.npz"))
    files = {"original": model}
    for number, (name, words) in enumerate(TOOLS.items()):
        paths = str(model), str(out := folder / f"{number}.onnx"), str(feeds[0])
        subprocess.run([sys.executable, *(word.format(*paths) for word in words)], capture_output=True, check=False)
        if out.exists() and all(agree(model, out, dict(np.load(each))) for each in feeds):
            files[name] = out
    feed = dict(np.load(feeds[0]))
    times = rounds_of({name: bare_onnxruntime(path, feed, default=True) for name, path in files.items()}, SECONDS)
    return [statistics.median(times[name] / times["original"]) if name in times else None for name in TOOLS]


if __name__ == "__main__":
    print(f"| model | {' | '.join(TOOLS)} |\n{'|---' * (len(TOOLS) + 1)}|")
    leads = []
    for model in sorted(Path(sys.argv[1]).glob("*.onnx")):
        if model.stem in (sys.argv[2:] or [model.stem]):
            with tempfile.TemporaryDirectory() as folder:
                row = ratios(model, Path(folder))
            leads.append(min(filter(None, row[2:]), default=1) / min(filter(None, [1, *row[:2]])))
            print(f"| {model.stem} | {' | '.join(f'{each:.2f}' if each else '-' for each in row)} |", flush=True)
    print(f"\nOur better over the best other: {statistics.geometric_mean(leads):.3f}, and {max(leads):.3f} at worst")
