"""What running a plan costs beside the bare runtimes, on one thread.

    python benchmarks/runtimes.py FOLDER [NAME ...]

FOLDER holds NAME.onnx and NAME.0.npz. All that is compared takes turns in one run, and each figure is the median
of the ratios of CPU time within a round, so that a busy machine moves it little.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import passwright as pw
from passwright.backends.runtimes import openvino
from passwright.verification.tolerance import largest_error

NNAPI, COREML = (Path(__file__).with_name("tables") / f"{name}-ops.toml" for name in ("nnapi", "coreml"))
PIECES = 15


def rounds_of(contenders: dict[str, Callable[[], object]], seconds: float) -> dict[str, np.ndarray]:
    """CPU seconds by round. The order is shuffled, as whatever runs after another inherits its caches."""
    rng, times = np.random.default_rng(0), {name: [] for name in contenders}
    for contender in [*contenders.values()] * 3:
        contender()
    deadline = time.process_time() + seconds
    while time.process_time() < deadline or len(next(iter(times.values()))) < 15:
        for name in rng.permutation(list(contenders)):
            start = time.process_time()
            contenders[name]()
            times[name].append(time.process_time() - start)
    return {name: np.array(each) for name, each in times.items()}


def bare_onnxruntime(path: Path, feed: dict, *, default: bool = False) -> Callable[[], list]:
    """Unless it has the `default` settings, it leaves out the one fusion that our sessions do."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not default:
        options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None, feed)


def bare_openvino(path: Path, feed: dict) -> Callable[[], object]:
    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino._core().compile_model(path, "CPU", config).create_infer_request()  # with telemetry off
    return functools.partial(request.infer, feed, share_inputs=True)


def called(model: object, backend: object, feed: dict, **options: object) -> functools.partial:
    runner = pw.Runner(model, backend, threads=1, **options)
    runner(feed)
    return functools.partial(runner, feed)


def pieces(call: functools.partial) -> int:
    return len(call.func.plan.placement.segments)


def whole(path: Path, feed: dict, seconds: float) -> list[str]:
    """Plans on each runtime beside that runtime bare, and the plan for least latency beside the best other."""
    contenders = {
        "onnxruntime": bare_onnxruntime(path, feed),
        "openvino": bare_openvino(path, feed),
        "on onnxruntime": called(path, "onnxruntime", feed),
        "on openvino": called(path, "openvino", feed),
        "quickest": called(path, ["openvino", "onnxruntime"], feed, minimize="latency", recheck=True),
        "priority": called(path, ["openvino", "onnxruntime"], feed),
    }
    actual = contenders["on openvino"]()
    error = largest_error(dict(zip(actual, contenders["onnxruntime"]())), actual)
    times = rounds_of(contenders, seconds)
    best = min(("on onnxruntime", "on openvino", "priority"), key=lambda name: statistics.median(times[name]))
    pairs = ("on onnxruntime", "onnxruntime"), ("on openvino", "openvino"), ("quickest", best)
    return [
        *(f"{statistics.median(times[name]) * 1000:.1f}" for name in ("onnxruntime", "openvino")),
        *(f"{statistics.median(times[ours] / times[bare]):.3f}" for ours, bare in pairs),
        f"{contenders['quickest'].func.plan.predicted_seconds / statistics.median(times['quickest']):.2f}",
        f"{error:.1e}",
    ]


def cut_up(path: Path, feed: dict, seconds: float) -> list[str]:
    """The model in pieces on onnxruntime, beside the whole: where real tables cut it, and in equal runs of nodes."""
    nodes = [node for partition in pw.partition(path, "onnxruntime").partitions for node in partition.nodes]
    runs = np.array_split(np.array([node.name for node in nodes], object), PIECES)
    contenders = {
        "one": called(path, "onnxruntime", feed),
        "nnapi": called(path, NNAPI, feed),
        "coreml": called(path, COREML, feed),
        "compiled": called(pw.optimize(path, backend=NNAPI, verify=False).model, NNAPI, feed),
        "equal": called(path, {f"run{at}": pw.names(*run) for at, run in enumerate(runs)}, feed),
    }
    times = rounds_of({"whole": bare_onnxruntime(path, feed), **contenders}, seconds)
    return [f"{statistics.median(times[k] / times['whole']):.3f} ({pieces(call)})" for k, call in contenders.items()]


TABLES = {
    whole: "onnxruntime ms | OpenVINO ms | plan / onnxruntime | plan / OpenVINO | quickest / best | predicted | error",
    cut_up: f"one partition (pieces) | nnapi | coreml | nnapi, optimised for it | {PIECES} equal runs",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=10, help="CPU time for each comparison")
    parser.add_argument("--only", choices=[table.__name__ for table in TABLES])
    arguments = parser.parse_args()
    paths = [path for path in sorted(arguments.folder.glob("*.onnx")) if path.stem in (arguments.names or [path.stem])]
    for table, heading in TABLES.items():
        if arguments.only in (None, table.__name__):
            print(f"\n| model | {heading} |\n{'|---' * (heading.count('|') + 2)}|")
            for path in paths:
                feed = dict(np.load(path.with_suffix(".0.npz")))
                print(f"| {path.stem} | {' | '.join(table(path, feed, arguments.seconds))} |", flush=True)


if __name__ == "__main__":
    main()
