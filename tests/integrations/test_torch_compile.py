"""PyTorch programs: exported ones in the runner, and `torch.compile`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import passwright as pw
from passwright.cli import execute
from running.runtime_models import Faulty

X = torch.linspace(-1, 1, 12).reshape(3, 4).clone()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)).eval()


def compiled(function, dynamic=None, **options):
    plans = []
    return torch.compile(
        function, backend="passwright", dynamic=dynamic, options={"on_plan": plans.append, **options}
    ), plans


@torch.no_grad()
def test_dynamic_shapes_with_an_op_refused(caplog):
    model = mlp()

    def function(x):
        return model(x).reshape(x.shape[0] * 2) + x.shape[0]

    fast, plans = compiled(function, dynamic=True, backend=~pw.ops("gelu"))
    for x in (X, torch.randn(7, 4)):
        torch.testing.assert_close(fast(x), function(x))
    assert [[each.op for each in plan.fallback] for plan in plans] == [["aten.gelu.default"]]
    assert "fallback" not in caplog.text


@torch.no_grad()
@pytest.mark.parametrize("owned", [True, False])
def test_changed_weights(owned):
    model = nn.Linear(4, 2)
    if not owned:
        model.weight = nn.Parameter(torch.from_numpy(np.ones((2, 4), np.float32)))
    fast, plans = compiled(model)
    changes = [
        lambda: model.bias.data_ptr(),
        lambda: model.weight.data.mul_(3),
        lambda: model.bias.data[1].add_(1),
        lambda: model.load_state_dict(nn.Linear(4, 2).state_dict()),
        lambda: setattr(model, "weight", nn.Parameter(torch.randn(2, 4))),
        lambda: setattr(model.bias, "data", torch.randn(2)),
    ]
    fast(X)
    for change, bakings in zip(changes, (1, 2, 3, 4, 4, 4) if owned else (1, 1, 2, 3, 3, 3)):
        change()
        torch.testing.assert_close(fast(X), model(X))
        assert (len(plans), len(plans[-1].partitions)) == (bakings, 1)


@torch.no_grad()
@pytest.mark.parametrize("share", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_write_behind_torchs_back_is_seen(share, is_early):
    fast, _ = compiled(model := nn.Linear(4, 200))
    array = share(model.weight.detach()) if is_early else None
    fast(X)
    array = share(model.weight.detach()) if array is None else array
    for row in (5, 77):
        fast(X)
        array[row, 3] += 100
        torch.testing.assert_close(fast(X), model(X))


@torch.no_grad()
def test_later_inputs_with_nans_and_small_arguments():
    def function(x):
        return x.max(), x.log().argmin(), x.log1p(), x.expm1(), torch.atan2(x * 0, -x)

    fast, _ = compiled(function)
    for each in ([1.0, 2, 3], [1, float("nan"), 3], [1e-9, 1e-8, 2], [1.0, -1, 2]):
        x = torch.tensor(each)
        torch.testing.assert_close(fast(x), function(x), rtol=1e-3, atol=0, equal_nan=True)


@torch.no_grad()
def test_writes_views_strides_and_draws():
    def function(x):
        x.mul_(2)
        return x[1:], x.t().sin(), x.cos() + torch.rand(4)

    fast, plans = compiled(function)
    ours, theirs = X.clone(), X.clone()
    fast(X.clone())
    torch.manual_seed(1)
    got = fast(ours)
    torch.manual_seed(1)
    want = function(theirs)
    torch.testing.assert_close((ours, *got), (theirs, *want), check_stride=True)
    assert got[0].data_ptr() == ours[1:].data_ptr()
    assert plans[0].partitions


def test_gradients():
    model = mlp()
    twin = copy.deepcopy(model)
    compiled(model)[0](X).sum().backward()
    twin(X).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


@torch.no_grad()
def test_a_miscomputed_node_goes_back_to_eager():
    fast, plans = compiled(lambda x: x.sin().cos(), backend=Faulty("miscomputed", "Cos"))
    torch.testing.assert_close(fast(X), X.sin().cos())
    assert [each.op for each in plans[0].fallback] == ["aten.cos.default"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.body(x) * self.calls


@torch.no_grad()
def test_an_exported_program_keeps_its_state():
    model = Counting()
    program = torch.export.export(copy.deepcopy(model), (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    runner = pw.Runner(program, "openvino")
    for x in (X, torch.randn(5, 4)):
        np.testing.assert_allclose(runner({"x": x.numpy()})["output"], model(x), atol=1e-5)
    assert (runner.plan.coverage, runner.faults, float(program.state_dict["calls"])) == (1, [], 0)


def test_the_command_runs_a_pt2_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(model := nn.Linear(4, 2), (X,)), "model.pt2")
    np.savez("feed.npz", input=X.numpy())
    assert execute(["run", "model.pt2", "--inputs", "feed.npz", "-o", "out.npz"]) == 0
    np.testing.assert_allclose(np.load("out.npz")["output"], model(X).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: (x.sum(), x.prod(), x**3), torch.int64),
        (lambda x: (x.sum(dtype=torch.int32), x**3), torch.int32),
        (lambda x: (x.div(-3, rounding_mode="floor"), x.div(x % 5 + 1, rounding_mode="trunc")), torch.int64),
    ],
)
@torch.no_grad()
def test_later_integers_are_exact(function, dtype, caplog):
    fast, _ = compiled(function)
    for each in ([1, 2, 3], [-700, 90, 5]):
        torch.testing.assert_close(fast(x := torch.tensor(each, dtype=dtype)), function(x), rtol=0, atol=0)
    assert "stood in" not in caplog.text
    for each in ([2**30 + 1, 2**30 + 7, -(2**27) - 1], [torch.iinfo(dtype).max - 9, 3, -1]):
        torch.testing.assert_close(fast(x := torch.tensor(each, dtype=dtype)), function(x), rtol=0, atol=0)
