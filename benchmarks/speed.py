"""The time of a call on Qualcomm's NPU, by its compiler's estimate, beside the provider alone, onnxruntime and AIMET.

usage: speed.py CORPUS_DIR [NAME ...]
Each route builds for the QCS9100 from the 32 inputs of quantising.py, and its error is that on the emulator for one
more. The same file is also estimated for the SA8797, for which nothing was built. What runs on the CPU is not counted.
"""

import csv
import functools
import logging
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from npu import judged, qnn_session
from quantising import CALIBRATION, TOKENIZERS, by_onnxruntime, crops, made, ours, sentences, session

import onnx
import passwright as pw

QCS9100, SA8797 = 77, 72


def microseconds(path, soc_model):
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.csv")
        qnn_session(path, soc_model, profiling_level="basic", profiling_file_path=str(profile))
        rows = list(csv.DictReader(profile.read_text().splitlines()))
    return sum(int(row["Time"]) for row in rows if row["Event Identifier"] == "Simulated (Accelerator exec time us)")


def estimated(path, soc_model):
    try:
        with ProcessPoolExecutor(1) as child:  # the compiler may abort
            return f"{child.submit(microseconds, path, soc_model).result():,}"
    except Exception:
        return "fails"


def by_aimet(source, samples, out):
    import aimet_onnx

    simulation = aimet_onnx.QuantizationSimModel(
        onnx.load(source), param_type="int8", activation_type="int16", config_file="htp_v73", dummy_input=samples[0]
    )
    simulation.compute_encodings(samples)
    onnx.save(simulation.to_onnx_qdq(prequantize_constants=True), out)


ROUTES = {
    "the provider alone": lambda source, _, out: onnx.save(onnx.load(source), out),
    "onnxruntime, W8A16": functools.partial(by_onnxruntime, "w8a16"),
    "AIMET, W8A16": by_aimet,
    "passwright": ours(pw.compile, "qnn:QCS9100"),
}


def compare(name, model):
    feeds = list(sentences(name) if name in TOKENIZERS else crops())
    expected = session(model, optimise=False).run(None, unseen := feeds[CALIBRATION])
    for route, build in ROUTES.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            (file,) = made({route: build}, model, feeds[:CALIBRATION], Path(folder)).values()
            seconds = time.perf_counter() - start
            cells = ["fails"] * 3
            if file is not None:
                cells = [estimated(file, QCS9100), estimated(file, SA8797), judged(file, unseen, expected, QCS9100)]
            print(f"| {name} | {route} |", *(f"{each} |" for each in cells), f"{seconds:.0f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| model | route | µs | µs on the SA8797 | partitions / on the CPU / error | seconds to build |")
    print("|---" * 6 + "|")
    for each in sys.argv[2:] or ("distilgpt2", "minilm", "resnet50", "t5"):
        compare(each, Path(sys.argv[1], f"{each}.onnx"))
