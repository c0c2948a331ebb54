import importlib

import numpy as np
import pytest

import passwright as pw
from passwright.backends import OnnxRuntime
from passwright.testing import check_backend, parse_model
from passwright.testing.probes.probe import settings_of


class Flawed(OnnxRuntime):
    name = "flawed"

    def compile(self, piece):
        import os

        import onnx

        graph, compiled = onnx.load(piece.path).graph, super().compile(piece)
        ops, rank = [node.op_type for node in graph.node], len(graph.input[0].type.tensor_type.shape.dim)
        if ops == ["Neg"] and rank == 5:
            raise ValueError("no kernel for five axes")
        if ops == ["Neg"] and rank == 0:
            os.abort()
        if ops == ["Abs"] and rank == 1:
            return lambda feed: [np.nan_to_num(compiled(feed)[0])]
        if len(set(ops)) > 1:
            return lambda feed: [compiled(feed)[0] + 1]
        return compiled


def test_each_kind_of_fault_is_found_and_left_out_of_the_table(tmp_path):
    report = check_backend(Flawed(), ops=["Abs", "Neg"], graphs=3, reproducer=tmp_path / "faults")
    singles = [each for each in report.findings if len(each.probe.ops) == 1]
    assert [(*each.probe.ops, each.probe.rank, each.values, each.fault.kind) for each in singles] == [
        ("Abs", 1, "non-finite", "miscomputed"),
        ("Neg", 0, "ordinary", "crashed"),
        ("Neg", 5, "ordinary", "refused"),
    ]
    assert not report and len(report.findings) > len(singles) and "no kernel for five axes" in repr(report)
    shown = pw.Runner(f"{singles[0].fault.reproducer}/model.onnx")(f"{singles[0].fault.reproducer}/inputs.npz")
    assert np.isnan(*shown.values()).any()

    report.write_table(tmp_path / "flawed.toml")
    model = parse_model("(float[3] x, int32[2,2] n) => (a, b, c) { a = Abs(x) b = Neg(x) c = Abs(n) }")
    assert [each.op for each in pw.partition(model, tmp_path / "flawed.toml").fallback] == ["Abs"]


class Forgetful(OnnxRuntime):
    """Computes as if one attribute had its default."""

    name = "forgetful"

    def __init__(self, attribute):
        super().__init__()
        self.attribute = attribute

    def compile(self, piece):
        import onnxruntime

        import onnx

        model = onnx.load(piece.path)
        for node in model.graph.node:
            for each in [each for each in node.attribute if each.name == self.attribute]:
                node.attribute.remove(each)
        loaded = onnxruntime.InferenceSession(model.SerializeToString())
        return lambda feed: loaded.run(list(piece.outputs), feed)


class Repeating(OnnxRuntime):
    name = "repeating"

    def compile(self, piece):
        compiled, results = super().compile(piece), []

        def call(feed):
            results.append(compiled(feed))
            return results[0]

        return call


@pytest.mark.parametrize(
    ("op", "attribute", "ir"),
    [
        ("LogSoftmax", "axis", "onnx"),
        ("MaxPool", "strides", "onnx"),
        ("Gemm", "beta", "onnx"),
        ("ArgMax", "select_last_index", "onnx"),
        ("Gelu", "approximate", "onnx"),
        ("leaky_relu", "alpha", "fx"),
    ],
)
def test_an_attribute_that_is_ignored_is_found_and_its_op_is_in_no_table(op, attribute, ir, tmp_path):
    report = check_backend(Forgetful(attribute), ir=ir, ops=op, graphs=0, non_finite=False)
    assert not report and any(each.probe.setting and each.probe.setting in str(each) for each in report.findings)
    with pytest.raises(pw.InputError, match="no op right"):
        report.write_table(tmp_path / "table.toml")


def test_a_result_that_is_repeated_is_found():
    report = check_backend(Repeating(), ops="Sin", graphs=0)
    assert report.findings and not report.passed


@pytest.mark.parametrize("probes", ["for_onnx", "for_torch"])
def test_every_setting_suits_some_rank_and_dtype(probes):
    probes = importlib.import_module(f"passwright.testing.probes.{probes}")
    for op, settings in probes.SETTINGS.items():
        assert [each.setting for each in settings_of(op, settings, probes.is_valid)] == list(settings)


def test_openvino_is_right_on_what_it_claims_of_some_ops():
    pytest.importorskip("openvino")
    report = check_backend("openvino", ops=["Conv", "Tanh"], graphs=2)
    assert report and len(report.passed) > 8


def test_xnnpack_runs_what_its_partitioner_claims(tmp_path):
    pytest.importorskip("executorch")
    report = check_backend("xnnpack", ops="prelu", graphs=0, reproducer=tmp_path / "faults")
    assert 0 < len(report.passed) < report.tried


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        ("nnapi", {}, "a runtime, or an ExecuTorch partitioner"),
        ("onnxruntime", {"ops": "Reul"}, "no probe of 'Reul'.*Relu"),
        ("onnxruntime", {"ir": "tf"}, "'onnx' or 'fx'"),
    ],
)
def test_what_cannot_be_checked_is_refused(backend, options, message):
    with pytest.raises(pw.InputError, match=message):
        check_backend(backend, **options)
