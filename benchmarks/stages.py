"""The throughput of two single-threaded stages, in threads and on Ray, over that of the whole model on one thread.

usage: stages.py CORPUS_DIR NAME ...
It needs two idle cores.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import passwright as pw

FEEDS, ROUNDS = 30, 3


def seconds(runner, feed):
    start = time.perf_counter()
    assert len(list(runner.map([feed] * FEEDS))) == FEEDS
    return time.perf_counter() - start


def gains(model, folder):
    feed, options = dict(np.load(model.with_suffix(".0.npz"))), {"threads": 1, "check": False}
    manifest = pw.split(model, folder / "stages", stages=2, balance="time", inputs=feed)
    with pw.Runner(manifest, ray=True, **options) as on_ray:
        runners = [pw.Runner(model, **options), pw.Runner(manifest, **options), on_ray]
        for runner in runners:
            runner(feed)
        rounds = np.array([[seconds(runner, feed) for runner in runners] for _ in range(ROUNDS)])
    return [1000 * statistics.median(rounds[:, 0]) / FEEDS, *np.median(rounds[:, :1] / rounds[:, 1:], axis=0)]


if __name__ == "__main__":
    print("| model | ms a feed, whole | in threads | on Ray |\n|---|---|---|---|")
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            print(
                "| {} | {:.0f} | {:.2f} | {:.2f} |".format(
                    name, *gains(Path(sys.argv[1], f"{name}.onnx"), Path(folder))
                ),
                flush=True,
            )
