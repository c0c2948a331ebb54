"""Run the model on each test_data_set_*, compare its results with the original's, and time it.

It exits with 0 on a PASS, and with 1 on a FAIL. It leaves the results in the folder, for `passwright verify`.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, TextIO

import numpy as np

import onnx

FOLDER = Path(__file__).resolve().parent
SETTINGS = json.loads((FOLDER / "check.json").read_text(encoding="utf-8-sig"))
TIMED_SECONDS = 2


def load_model() -> Any:
    return importlib.import_module("device").Model(FOLDER, **SETTINGS["device"])


def own_stdout() -> TextIO:
    """Runtimes print as they work. That goes to stderr from here on."""
    stream = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    return stream


def tensors(data: Path, stem: str) -> dict[str, np.ndarray]:
    files = sorted(data.glob(f"{stem}_*.pb"), key=lambda file: int(file.stem.rpartition("_")[2]))
    return {each.name: onnx.numpy_helper.to_array(each) for each in map(onnx.load_tensor, files)}


def error_of(name: str, want: np.ndarray, got: np.ndarray) -> float:
    if want.shape != got.shape or want.dtype.kind != "f":
        return 0 if np.array_equal(want, got) else math.inf
    counts = np.isfinite(want)
    want, got = (np.where(counts, each, 0).astype(np.float64) for each in (want, got))
    if not np.isfinite(got).all():
        return math.inf
    if SETTINGS["metric"] == "changed top choices":
        return float(
            np.mean(np.take_along_axis(want, got.argmax(-1, keepdims=True), -1) != want.max(-1, keepdims=True))
        )
    if SETTINGS["metric"] == "in a probability":
        return float(np.max(np.ptp(got - want, axis=-1) if want.shape[-1] > 1 else np.abs(got - want))) / 4
    if SETTINGS["metric"] == "1 - cosine":
        norms = float(np.linalg.norm(want) * np.linalg.norm(got))
        return 1 - float(np.vdot(want, got)) / norms if norms else float(not np.array_equal(want, got))
    size = max(float(np.linalg.norm(want)), SETTINGS["least_sizes"].get(name, 0) * math.sqrt(want.size))
    return float(np.linalg.norm(got - want)) / (size or 1)


def seconds_of_a_call(model: Any, feed: dict[str, np.ndarray]) -> float:
    times = list[float]()
    while sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        model(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    out, model, errors = own_stdout(), load_model(), []
    for data in sorted(FOLDER.glob("test_data_set_*")):
        print(f"running {data.name}", file=sys.stderr)
        expected, found = tensors(data, "output"), []
        for number, ((name, want), got) in enumerate(zip(expected.items(), model(feed := tensors(data, "input")))):
            onnx.save_tensor(onnx.numpy_helper.from_array(got, name), data / f"result_{number}.pb")
            if SETTINGS["metric"] == "l2" or name not in SETTINGS["state"]:
                found.append((error_of(name, want, got), f"{name!a} in {data.name}"))
        errors.append(max(found))
    error, worst = max(errors)
    if SETTINGS["metric"] == "changed top choices":
        error = statistics.fmean(each for each, _ in errors)
    seconds, estimate = seconds_of_a_call(model, feed), SETTINGS["estimate"]
    report = {"ran_on": model.ran_on, "is_device": model.is_device, "error": min(error, 1e30), "seconds": seconds}
    (FOLDER / "result.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

    metric, limit = SETTINGS["metric"], SETTINGS["limit"]
    passes = error <= limit + 1e-12 and model.is_placed
    timing = f"{seconds * 1e6:,.0f} microseconds a call" + ("" if model.is_device else ", which says nothing of a chip")
    if estimate:
        timing += f"; expected were {estimate['seconds'] * 1e6:,.0f}, by {estimate['source']}"
    lines = [
        f"{'PASS' if passes else 'FAIL'}  The error is {error:.2g} ({metric}), and {limit:.3g} is allowed",
        f"  ran on  {model.ran_on}" + ("" if model.is_device else ", which is no device"),
        f"  placed  {model.placement}",
        f"  worst   {worst}, of {len(errors)} data sets",
        f"  time    {timing}",
    ]
    print(*lines, sep="\n", file=out, flush=True)
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
