"""Backends that take pieces as GraphModules."""

import pytest
import torch
from torch import nn

import passwright as pw
from fx.programs import export, module_of
from passwright.backends import TorchBackend
from passwright.testing import parse_model

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Recording(TorchBackend):
    name = "recording"

    def __init__(self, wrong=None):
        self._seen, self.wrong = [], wrong

    def compile_module(self, module, examples):
        is_wrong = any(node.target == self.wrong for node in module.graph.nodes)

        def call(*arguments):
            self._seen.append(arguments)
            return [each + 1 if is_wrong else each for each in module(*arguments)]

        return call


def test_tensors_cross_without_a_copy_even_where_onnx_has_no_such_op():
    backend, x = Recording(), X.to(torch.complex64)
    with torch.no_grad():
        actual = torch.compile(lambda x: x.sgn() * 2, backend="passwright", options={"backend": backend})(x)
    torch.testing.assert_close(actual, x.sgn() * 2)
    assert backend._seen[-1][0].data_ptr() == x.data_ptr()


def test_a_wrong_node_is_found_and_left_to_eager():
    runner = pw.Runner(export(lambda x: x.sin().exp().cos(), X), Recording(wrong=torch.ops.aten.exp.default))
    torch.testing.assert_close(torch.from_numpy(runner((X,))["output"]), X.sin().exp().cos())
    assert [(fault.op, fault.kind) for fault in runner.faults] == [("aten.exp.default", "miscomputed")]


def test_one_plan_mixes_inductor_onnxruntime_and_eager():
    model = module_of(lambda self, x: (self.layer(x).tanh() * 2).erfinv().nan_to_num(0, 0, 0), layer=nn.Linear(4, 4))
    backends = [pw.ops("linear") & pw.backends.OnnxRuntime(), pw.ops("tanh", "mul") & pw.backends.Inductor()]
    runner = pw.Runner(export(model, X, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), backends)
    torch.testing.assert_close(torch.from_numpy(runner((X,))["output"]), model(X), rtol=1e-3, atol=1e-4)
    assert [each.backend for each in runner.plan.partitions] == ["onnxruntime", "inductor"]
    assert len(runner.plan.fallback) == 2 and not runner.faults


def test_it_is_not_for_onnx_models():
    with pytest.raises(pw.InputError, match="runs PyTorch programs"):
        pw.partition(parse_model("(float[2] x) => (y) { y = Relu(x) }"), "inductor")
