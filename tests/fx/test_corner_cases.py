"""Programs on which a result that was right for the example is wrong for the next call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import passwright as pw
from passwright.fx import rule


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("x", torch.zeros(3))

    def forward(self, x):
        self.x.add_(x * 1)
        return x + 2


def test_a_buffer_named_like_an_input():
    @rule("aten.add_")
    def forgets_the_write(node, op):
        return node.args[0]

    program = torch.export.export(Counter(), (torch.ones(3),))
    assert pw.optimize(program).verification
    with pytest.raises(pw.MismatchError):
        pw.optimize(program, passes=[forgets_the_write])
    assert pw.Runner(program)({"x": torch.ones(3)})["output"].tolist() == [3, 3, 3]


def test_a_tensor_with_its_negative_bit_set():
    def bits(x):
        return torch.complex(x, x).conj().imag.clone().view(torch.int32)

    program, x = torch.export.export(Function(bits), (torch.ones(3),)), torch.arange(3.0)
    assert torch.equal(pw.optimize(program).model.module()(x), bits(x))
    lazy = torch.complex(x, x).conj().imag
    doubled = torch.export.export(Function(lambda x: x * 2), (x,))
    assert pw.Runner(doubled)((lazy,))["output"].tolist() == [0, -2, -4]


@pytest.mark.parametrize(
    "function",
    [lambda x, row: torch.cat([row.expand(x.shape[0], -1), x], 1), lambda x, row: row.expand_as(x).sum(0)],
)
@pytest.mark.parametrize("capture", ["export", "make_fx"])
def test_an_expand_that_does_nothing_only_at_a_batch_of_one(function, capture):
    example, larger = (torch.randn(1, 4), torch.randn(1, 4)), (torch.randn(3, 4), torch.randn(1, 4))
    if capture == "export":
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):
            program = torch.export.export(Function(function), example, dynamic_shapes=(({0: Dim("n")}, None),))
        before, after = program.module(), pw.optimize(program).model.module()
    else:
        before = make_fx(function, tracing_mode="symbolic")(*larger)
        after = pw.optimize(before).model
    torch.testing.assert_close(after(*larger), before(*larger))


def test_a_query_that_sees_no_key_gives_zeros_under_torch_compile():
    def attend(x, bias):
        return torch.nn.functional.scaled_dot_product_attention(x + 1, x, x, bias)

    fast, x, bias = torch.compile(attend, backend="passwright"), torch.randn(1, 1, 3, 4), torch.zeros(3, 3)
    with torch.no_grad():
        fast(x, bias)
        bias[1] = -torch.inf
        torch.testing.assert_close(fast(x, bias), attend(x, bias))


def test_threads_optimise_one_program():
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), Function(lambda x: x.clone() * 1)).eval()
    program = torch.export.export(network, (torch.randn(2, 4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: pw.optimize(program), range(6)))
    assert all(each.verification for each in results)
    assert len({each.model.graph_module.code for each in results}) == 1
