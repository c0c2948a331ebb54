"""What many tests need: small models, a plain onnxruntime to run them on, and the command."""

import json
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from packaging.version import Version

import onnx
from passwright.cli import execute
from passwright.testing import parse_model

NNAPI_OPS, COREML_OPS = (Path(__file__).with_name("tables") / f"{name}.toml" for name in ("nnapi", "coreml"))
DROP_INS = ("fuser_utils", "infra_pass_manager", "onnx_passes", "operator_support", "partitioner", "pass_manager")
PUBLIC_MODULES = [
    *(
        f"passwright{name}"
        for name in ("", ".backends", ".fx", ".instruments", ".integrations.executorch", ".onnx", ".testing")
    ),
    *(f"passwright.compat.{name}" for name in DROP_INS),
]


def needs(**versions):
    """Skips a test where a package is older than this."""
    older = [name for name, least in versions.items() if Version(metadata.version(name)) < Version(least)]
    return pytest.mark.skipif(bool(older), reason=f"it needs {versions}")


def as_proto(model):
    return ir.to_proto(model) if isinstance(model, ir.Model) else model


def saved(path, text, **options):
    onnx.save(as_proto(parse_model(text, **options)), path)
    return path


def session(model):
    """The model on onnxruntime, with no part of passwright in between."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = as_proto(model).SerializeToString() if isinstance(model, ir.Model | onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run(model, feed):
    return session(model).run(None, feed)


def assert_same_results(original, other, *feeds):
    first, second = session(original), session(other)
    for feed in feeds:
        for want, got in zip(first.run(None, feed), second.run(None, feed), strict=True):
            assert (want.dtype, want.shape) == (got.dtype, got.shape)
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * scale)


def op_types(model):
    return [node.op_type for node in as_proto(model).graph.node if node.op_type != "Constant"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weighty_model(layers=3, width=64):
    """A chain of MatMuls by transposed weights that are large enough to be left on disk."""
    weights = [onnx.numpy_helper.from_array(normal(width, width, seed=at) / 8, f"w{at}") for at in range(layers)]
    body = " ".join(
        f"t{at} = Transpose(w{at}) m{at} = MatMul(h{at}, t{at}) h{at + 1} = Tanh(m{at})" for at in range(layers)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> '
        f"g (float[N,2,{width}] h0) => (float[N,2,{width}] h{layers}) {{{body}}}"
    )
    model.graph.initializer.extend(weights)
    return model


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(capsys, *words):
    capsys.readouterr()
    status = execute([str(word) for word in words])
    return Printed(status, *capsys.readouterr())
