"""Small models, and a runtime with faults made to order."""

import os
import time

import numpy as np
import onnx.reference
import onnxruntime

import onnx
import passwright as pw

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19, "com.microsoft": 1, "own": 1]> {text}')


def chain(*ops):
    nodes = " ".join(f"[n{at}] v{at + 1} = {op}(v{at})" for at, op in enumerate(ops))
    return model(f"g(float[N,4] v0) => (float[N,4] v{len(ops)}) {{ {nodes} }}")


def layers(count, width=32, tied=False):
    """MatMul and Tanh by turns. If `tied`, the last layer has the first one's weight."""
    names = [f"w{0 if tied and at == count - 1 else at}" for at in range(count)]
    nodes = " ".join(f"m{at} = MatMul(v{at}, {name}) v{at + 1} = Tanh(m{at})" for at, name in enumerate(names))
    made = model(f"g(float[N,{width}] v0) => (float[N,{width}] v{count}) {{ {nodes} }}")
    rng = np.random.default_rng(0)
    for name in dict.fromkeys(names):
        weight = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        made.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return made


def reference(proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed)))


def assert_right(runner, proto, feed):
    got, want = runner(feed), reference(proto, feed)
    assert list(got) == list(want)
    for name, array in want.items():
        assert (np.asarray(got[name]).dtype, np.shape(got[name])) == (np.asarray(array).dtype, np.shape(array))
        if np.asarray(array).dtype.kind == "f":
            np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(got[name], array)
    return got


class Twice(onnx.reference.op_run.OpRun):
    op_domain = "own"

    def _run(self, x):
        return (2 * x,)


class Faulty(pw.Backend):
    """ONNX's evaluator, which goes wrong on any piece that has all of `ops`, and reuses its output buffers."""

    name, version = "faulty", "1"

    def __init__(self, fault=None, *ops, log=None):
        self.fault, self.ops, self.log = fault, ops, log

    def compile(self, piece):
        if self.log:
            with open(self.log, "a") as log:  # noqa: PTH123
                print(os.getpid(), file=log)
        proto = onnx.load(piece.path)
        fault = self.fault if {node.op_type for node in proto.graph.node}.issuperset(self.ops) else None
        if fault == "refused":
            raise NotImplementedError("not today")
        evaluator, buffers = onnx.reference.ReferenceEvaluator(proto, new_ops=[Twice]), {}

        def run(feed):
            if fault == "crashed":
                os.abort()
            time.sleep({"hangs": 60, "slow": 0.02}.get(fault, 0))
            results = []
            if fault == "rounded":
                feed = {name: np.nextafter(each, 0, dtype=each.dtype) for name, each in feed.items()}
            for at, result in enumerate(evaluator.run(None, feed)):
                results.append(buffers.setdefault((at, result.shape), result.copy()))
                results[-1][...] = result + 1 if fault == "miscomputed" else result
            return results

        return run
