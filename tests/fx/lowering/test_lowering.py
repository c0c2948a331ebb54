import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import passwright as pw
from fx.programs import calls, compiled_graph, export, module_of

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def lowered(model, support, **options):
    result = pw.optimize(model, backend=support, **options)
    assert result.verification, result.verification
    return result, len(pw.partition(result.model, support).partitions)


def test_a_chain_of_rewrites_reaches_the_ops_of_the_backend():
    model = export(lambda x: F.silu(x.exp()).exp(), X)
    result, count = lowered(model, pw.ops("exp", "mul", "add", "div"))
    assert count == 1
    assert [step.name for step in result.trace if step.node] == [
        "decompose",
        "sigmoid_as_exp",
        "neg_as_mul",
        "reciprocal_as_div",
    ]


def test_ops_that_the_backend_takes_stay_whole():
    model = export(lambda x: F.silu(F.silu(x).softmax(1).neg()), X)
    result, count = lowered(model, pw.ops("silu", "softmax", "mul", "sigmoid", "exp"))
    assert (calls(result.model), count) == ({"silu": 2, "softmax": 1, "mul": 1}, 1)


def test_a_lowering_that_saves_no_partition_is_not_made():
    model = export(lambda x: x.exp().neg().erfinv().exp(), X / 9 - 1)
    assert not lowered(model, pw.ops("exp", "mul"))[0].changed


def test_a_write_becomes_a_fresh_value_only_if_nothing_else_sees_it():
    def seen(x):
        a = x.sin()
        row = a[0]
        return a.relu_().sin() + row

    support = pw.ops("sin", "relu", "add", "select")
    assert lowered(export(lambda x: x.sin().add_(x).relu_().sin(), X), support)[1] == 1
    assert "relu_" in calls(lowered(export(seen, X), support)[0].model)


def test_a_decomposition_that_fixes_a_dynamic_size_is_not_used():
    model = export(lambda x: x.sin().roll(5, 0).sin(), torch.randn(7, 2), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    guards = list(model.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode.shape_env.guards)
    result, _ = lowered(model, ~pw.ops("roll"))
    for rows in (2, 5, 11):
        x = torch.randn(rows, 2)
        torch.testing.assert_close(result.model.module()(x), x.sin().roll(5, 0).sin())
    assert model.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode.shape_env.guards == guards


def test_a_graph_from_torch_compile_is_lowered():
    graph, _ = compiled_graph(lambda x: F.silu(-x.exp()).exp(), X, dynamic=True)
    assert lowered(graph, pw.ops("exp", "mul", "sigmoid"))[1] == 1


def test_a_graph_without_shapes_says_why_it_is_not_lowered():
    result, count = lowered(torch.fx.symbolic_trace(lambda x: x.exp().neg().exp()), pw.ops("exp", "mul"), inputs=X)
    assert (count, "export it first" in result.notes[0]) == (2, True)


def test_approximations_are_opt_in_and_measured():
    model, support = export(lambda x: F.gelu(x.tanh() * 3).tanh(), X), pw.ops("tanh", "mul", "add")
    assert lowered(model, support)[1] == 2
    result, count = lowered(model, support, approximate=True, inputs=X)
    assert count == 1
    with pytest.raises(pw.InputError, match="wider --range"):
        pw.Runner(result.model, check=False)((100 * X,))
    assert 0 < result.accuracy.error < 1e-3


def test_lowering_needs_a_backend():
    with pytest.raises(pw.PassError, match="needs a backend"):
        pw.optimize(export(torch.sin, X), passes="lower")


def test_with_random_support_the_results_stay_and_the_count_never_rises():
    def forward(self, x):
        y = self.norm(self.layer(x).relu_())
        y = F.gelu(y) - F.silu(-y) * (y.pow(2).mean(-1, keepdim=True) + 1).rsqrt()
        scores = (y @ y.t() / 2).softmax(-1)
        return (scores.unsqueeze(0).expand(2, -1, -1).sum(0) @ y).sigmoid().clamp(0.2, 0.8)

    module = module_of(forward, layer=nn.Linear(4, 4), norm=nn.LayerNorm(4))
    model = export(module, X, dynamic_shapes=({0: Dim.DYNAMIC},))
    others = "add sub div exp erf sqrt sum amax permute reshape repeat maximum minimum mm addmm _softmax reciprocal"
    names = sorted({*calls(model), *others.split(), "mul", "relu"})
    saved = 0
    for seed in range(25):
        rng = random.Random(seed)
        share = rng.uniform(0.5, 0.9)
        taken = [name for name in names if rng.random() < share]
        support = pw.ops(*taken)
        before = len(pw.partition(model, support).partitions)
        result, after = lowered(model, support)
        assert after < before or not result.changed, seed
        inside = [node for part in pw.partition(result.model, support).partitions for node in part.nodes]
        assert {node.target.__name__.split(".")[0] for node in inside} <= {*taken, "getitem"}
        saved += before - after
    assert saved >= 25


OPEN = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1]], dtype=torch.bool)


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize(
    "mask", [None, "causal", OPEN, torch.where(OPEN, 0.5, -torch.inf)], ids=["none", "causal", "bool", "float"]
)
@pytest.mark.parametrize("is_fed", [False, True])
def test_attention_as_products_with_any_mask_and_grouped_heads(key_heads, mask, is_fed):
    def forward(self, x, given):
        options = (
            {"is_causal": mask == "causal"}
            if mask is None or isinstance(mask, str)
            else {"attn_mask": given if is_fed else self.mask}
        )
        query, key = x.tanh().transpose(1, 2), x[:, :, :key_heads].cos().transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, key, key, scale=0.7, enable_gqa=key_heads < 4, **options)
        return attended.transpose(1, 2).reshape(2, 3, 8).tanh()

    held = mask if isinstance(mask, torch.Tensor) else OPEN
    model = export(module_of(forward, mask=held.clone()), torch.randn(2, 3, 4, 2), held)
    result, count = lowered(model, ~pw.ops("scaled_dot_product_attention"))
    assert count == 1 and "attention_as_products" in [step.name for step in result.trace]
