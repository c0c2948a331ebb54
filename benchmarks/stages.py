"""The throughput of two single-threaded stages, in threads and on Ray, over that of the whole model on one thread.

usage: stages.py CORPUS_DIR NAME ...
It needs two idle cores. Two copies of the whole model, side by side, show what those cores can give at best.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import passwright as pw

FEEDS, ROUNDS = 30, 5


def seconds(runners, feed):
    """For the runners to get through the feeds between them."""
    start = time.perf_counter()
    with ThreadPoolExecutor() as threads:
        done = threads.map(lambda runner: sum(1 for _ in runner.map([feed] * (FEEDS // len(runners)))), runners)
    assert sum(done) == FEEDS
    return time.perf_counter() - start


def gains(model, folder):
    feed, options = dict(np.load(model.with_suffix(".0.npz"))), {"threads": 1, "check": False}
    manifest = pw.split(model, folder / "stages", stages=2, balance="time", inputs=feed)
    with pw.Runner(manifest, ray=True, **options) as on_ray:
        whole, copy, in_threads = (pw.Runner(each, **options) for each in (model, model, manifest))
        for runner in (whole, copy, in_threads, on_ray):
            runner(feed)
        contenders = [whole], [whole, copy], [in_threads], [on_ray]
        rounds = np.array([[seconds(runners, feed) for runners in contenders] for _ in range(ROUNDS)])
    return [1000 * statistics.median(rounds[:, 0]) / FEEDS, *np.median(rounds[:, :1] / rounds[:, 1:], axis=0)]


if __name__ == "__main__":
    print("| model | ms a feed, whole | two copies | in threads | on Ray |\n|---|---|---|---|---|")
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            print(
                "| {} | {:.0f} | {:.2f} | {:.2f} | {:.2f} |".format(
                    name, *gains(Path(sys.argv[1], f"{name}.onnx"), Path(folder))
                ),
                flush=True,
            )
