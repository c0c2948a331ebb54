"""Quantising within 5%, beside onnxruntime's quantisers and NNCF.

usage: quantising.py cpu|npu CORPUS_DIR [NAME ...]
       quantising.py digits
Each route calibrates on 32 inputs, and is judged on others. The text is Python's own manual, and the images are crops
of the two photographs in scikit-learn. `digits` trains a small network on scikit-learn's copy of the UCI optical digits
(Alpaydin and Kaynak, 1998), and gives each route's accuracy on the 600 that it did not see.
"""

import functools
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

os.environ["NNCF_CI"] = "1"  # which turns its telemetry off

import numpy as np
from npu import judged

import onnx
import passwright as pw  # before onnxruntime, as it turns that one's telemetry off
from passwright.base.stopwatch import race

BUDGET, CALIBRATION, TESTS = 0.05, 32, 8
TOKENIZERS = {"distilgpt2": "distilbert/distilgpt2", "minilm": "Xenova/all-MiniLM-L6-v2", "t5": "google-t5/t5-small"}


def sentences(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prose = [each for each in " ".join(" ".join(topics.values()).split()).split(". ") if 60 < len(each) < 200]
    for at in np.random.default_rng(0).choice(len(prose), CALIBRATION + TESTS, replace=False):
        feed = dict(tokenizer([prose[at]], padding="max_length", max_length=32, truncation=True, return_tensors="np"))
        extra = {
            "minilm": {"token_type_ids": 0 * feed["input_ids"]},
            "t5": {"decoder_input_ids": feed["input_ids"][:, :16]},
        }
        yield feed | extra.get(name, {})


def crops():
    from sklearn.datasets import load_sample_images

    rng, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(CALIBRATION + TESTS):
        top, left = rng.integers(200), rng.integers(400)
        pixels = (photos[number % 2][top : top + 224, left : left + 224] / 255 - 0.45) / 0.225
        yield {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def session(path, *, optimise=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def for_peers(model, feed, out):
    """Optimised, at fixed shapes, and with a mask fill of -100, without which the peers are some 80% off."""
    shapes = {name: array.shape for name, array in feed.items()}
    pw.optimize(model, fix_shapes=shapes, opset=21, skip="fuse_gemm", verify=False, output=out)
    proto = onnx.load(out)
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and (array := onnx.numpy_helper.to_array(tensor)).min() < -1e9:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.maximum(array, np.float32(-100)), tensor.name))
    onnx.save(proto, out)
    return out


def by_onnxruntime(kind, source, samples, out):
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(samples)

        def get_next(self):
            return next(self.feeds, None)

    types = quantization.QuantType
    if kind == "dynamic":
        quantization.quantize_dynamic(source, out, per_channel=True, op_types_to_quantize=["MatMul", "Gemm"])
    elif kind == "static":
        quantization.quantize_static(source, out, Reader(), per_channel=True, activation_type=types.QUInt8)
    elif kind == "w8a16":
        widths = {"activation_type": types.QUInt16, "weight_type": types.QInt8, "per_channel": True}
        quantization.quantize(source, out, qnn.get_qnn_qdq_config(source, Reader(), **widths))
    else:
        (graph := quantization.onnx_model.ONNXModel(onnx.load(source))).replace_gemm_with_matmul()
        (
            quantizer := MatMulNBitsQuantizer(graph.model, bits=8, block_size=32, is_symmetric=True, accuracy_level=4)
        ).process()
        onnx.save(quantizer.model.model, out)


def by_nncf(source, samples, out):
    import nncf

    proto = onnx.load(source)
    kind = nncf.ModelType.TRANSFORMER if any(node.op_type == "Softmax" for node in proto.graph.node) else None
    onnx.save(nncf.quantize(proto, nncf.Dataset(samples), subset_size=len(samples), model_type=kind), out)


def made(routes, model, samples, folder):
    """The file of each route, or None where it fails."""
    source, files = for_peers(model, samples[0], folder / "source.onnx"), {}
    for number, (name, route) in enumerate(routes.items()):
        try:
            route(model if "passwright" in name else source, samples, out := folder / f"{number}.onnx")
            files[name] = out
        except Exception as error:
            print(f"{name} fails: {error}", file=sys.stderr)
            files[name] = None
    return files


def ours(job, backend, **options):
    def route(model, samples, out):
        shapes = {name: array.shape for name, array in samples[0].items()}
        job(model, backend, inputs=samples, fix_shapes=shapes, output=out, **{"max_error": BUDGET} | options)

    return route


PEERS = {f"onnxruntime, {kind}": functools.partial(by_onnxruntime, kind) for kind in ("dynamic", "static", "blocks")}
ON_CPU = PEERS | {"NNCF": by_nncf, "passwright": ours(pw.optimize, "onnxruntime", precision="int8", native_ops=True)}
ON_NPU = {
    "onnxruntime, W8A16": functools.partial(by_onnxruntime, "w8a16"),
    "passwright": ours(pw.compile, "qnn:SM8635"),
}


def on_cpu(model, files, tests):
    """Speed over float32 on one thread / mean error."""
    reference, plain = session(model, optimise=False), session(model)
    for file in files.values():
        try:
            other = session(file)
        except Exception:  # there is no file, or onnxruntime refuses it
            yield "fails"
            continue
        pairs = [(reference.run(None, feed)[0], other.run(None, feed)[0]) for feed in tests]
        error = np.mean([np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs])
        before, after = race([functools.partial(each.run, None, tests[0]) for each in (plain, other)], seconds=2)
        yield f"{before / after:.2f} / {error:.2g}"


def on_npu(model, files, tests):
    """Partitions / nodes on the CPU / error / size over float32."""
    expected = session(model, optimise=False).run(None, tests[0])
    for file in files.values():
        size = file and file.stat().st_size / model.stat().st_size
        yield f"{judged(file, tests[0], expected, soc_model=68)} / {size:.2f}" if file else "fails"


def compare(routes, cells, corpus, *names):
    print("| model |", " | ".join(routes), "|\n" + "|---" * (len(routes) + 1) + "|")
    for name in names or ("distilgpt2", "minilm", "resnet50", "t5"):
        model, feeds = Path(corpus, f"{name}.onnx"), list(sentences(name) if name in TOKENIZERS else crops())
        with tempfile.TemporaryDirectory() as folder:
            files = made(routes, model, feeds[:CALIBRATION], Path(folder))
            print(f"| {name} |", " | ".join(cells(model, files, feeds[CALIBRATION:])), "|", flush=True)


def trained(images, labels, path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    body = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*body, nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(torch.from_numpy(images)), torch.from_numpy(labels)).backward()
        optimiser.step()
    example = (torch.from_numpy(images[:1]),)
    torch.onnx.export(network.eval(), example, path, input_names=["image"], external_data=False, verbose=False)
    return path


def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = (data.images[:, None] / 16).astype(np.float32), data.target
    feeds, routes = (
        [{"image": each[None]} for each in images],
        {name: ON_CPU[name] for name in ("onnxruntime, static", "NNCF")},
    )
    routes |= {f"passwright, {each}": ours(pw.optimize, None, precision=each) for each in ("int8", "int4")}
    print("| route | right, of 600 | size |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = trained(images[:-600], labels[:-600], Path(folder, "digits.onnx"))
        for name, file in ({"float32": model} | made(routes, model, feeds[:CALIBRATION], Path(folder))).items():
            run = session(file).run
            right = sum(run(None, feed)[0].argmax() == label for feed, label in zip(feeds[-600:], labels[-600:]))
            print(f"| {name} | {right} | {file.stat().st_size / model.stat().st_size:.2f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if sys.argv[1] == "digits":
        digits()
    else:
        compare(*{"cpu": (ON_CPU, on_cpu), "npu": (ON_NPU, on_npu)}[sys.argv[1]], *sys.argv[2:])
