"""`compile` takes PyTorch models to an NPU, by way of ONNX."""

import numpy as np
import pytest
import torch

import passwright as pw
from fitting.npu import QNN, on_npu
from support import command, normal


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.ReLU()), torch.nn.Linear(6, 2)

    def forward(self, rows):
        hidden = self.body(rows)
        return self.head(hidden), hidden


def test_a_module_ends_whole_and_agrees_with_eager_pytorch(tmp_path):
    net = Net().eval()
    result = pw.compile(net, QNN, inputs=(torch.from_numpy(normal(3, 6)),), output=tmp_path / "out.onnx")
    outputs, partitions, on_cpu = on_npu(tmp_path / "out.onnx", {"rows": normal(3, 6, seed=1)})
    assert (partitions, on_cpu, any("eager PyTorch" in note for note in result.notes)) == (1, [], True)
    for got, want in zip(outputs, net(torch.from_numpy(normal(3, 6, seed=1))), strict=True):
        np.testing.assert_allclose(got, want.detach(), atol=0.01)


def test_a_file_needs_no_inputs_and_its_messages_name_modules(tmp_path, capsys):
    torch.export.save(torch.export.export(Net().eval(), (torch.randn(3, 6),)), source := tmp_path / "net.pt2")
    printed = command(capsys, "compile", source, "-b", QNN, "--exclude", "head", "-o", tmp_path / "out.onnx")
    assert (printed.status, "/head/" in printed.out) == (0, True)
    assert "Gemm" in on_npu(tmp_path / "out.onnx", {"rows": normal(3, 6)})[2]


@pytest.mark.parametrize(
    ("net", "inputs", "cause"), [(Net().eval(), None, "example inputs"), (Net(), (torch.ones(1, 6),), "training mode")]
)
def test_a_module_that_cannot_be_exported_gets_the_cause(net, inputs, cause):
    with pytest.raises(pw.InputError, match=cause):
        pw.compile(net, QNN, inputs=inputs)
