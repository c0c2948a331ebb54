"""The built-in rules: where each fires, where it must not, and a fuzz of them all."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import passwright as pw
from fx.programs import calls, compiled_graph, export, module_of
from passwright.fx.frontend.dialect import DIALECT
from passwright.instruments import Audit, Checks, Instrument
from passwright.passes.rules import Rule

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def optimized(model, **options):
    result = pw.optimize(model, instruments=[Audit(), Checks()], **options)
    assert result.verification, result.verification
    return result.model


@pytest.mark.parametrize(
    ("function", "left"),
    [
        pytest.param(lambda x: (x.cos(), x.sin())[1], "sin", id="dead"),
        pytest.param(lambda x: (torch.rand(2), torch.rand(2) + x[0, 0])[1], "rand rand select select add", id="draws"),
        pytest.param(lambda x: x.sin() + x.sin(), "sin add", id="common"),
        pytest.param(lambda x: (x.sin(), x.sin()), "sin sin", id="two results stay two tensors"),
        pytest.param(lambda x: x.sin().neg_() + x.sin(), "sin neg_ sin add", id="written twin"),
        pytest.param(lambda x: x.sin() + x.neg_().sin() + x.sin(), "sin neg_ sin add add", id="written input"),
        pytest.param(lambda x: (x.long() * 2 / (x.long() * 2.0)).cos(), "to mul mul div cos", id="2 is not 2.0"),
        pytest.param(lambda x: (x * 1 / 1.0 - 0).pow(1).sin(), "sin", id="neutral"),
        pytest.param(lambda x: (x + 0).reciprocal(), "add reciprocal", id="the sign of zero"),
        pytest.param(lambda x: (x.long() * 1.0).sin(), "to mul sin", id="promotion"),
        pytest.param(lambda x: x * 1, "mul", id="a result is not the input"),
        pytest.param(lambda x: x.clone().neg_() + x, "clone neg_ add", id="written copy"),
        pytest.param(lambda x: x.sin().float().clone().view(3, -1).expand(3, 4)[:9].cos(), "sin cos", id="no-ops"),
        pytest.param(lambda x: x.t().contiguous().view(12), "t contiguous view", id="strides"),
        pytest.param(lambda x: x.clone().view(12).sin(), "clone view sin", id="strides of an input"),
        pytest.param(lambda x: F.dropout(x, 0.5, False).sin(), "sin", id="eval dropout"),
        pytest.param(lambda x: F.dropout(x, 0.5, True).sin(), "dropout sin", id="training dropout"),
        pytest.param(lambda x: x + torch.arange(8.0).sqrt().split(4)[1], "add", id="folded"),
        pytest.param(lambda x: x + torch.tensor([1.0, 2, 3, 4]).exp(), "add", id="literal"),
        pytest.param(lambda x: x.sum() + torch.ones(300, 300), "sum ones add", id="too large to fold"),
        pytest.param(lambda x: (x.sin(), torch.ones(2)), "sin ones", id="a result is not a weight"),
        pytest.param(lambda x: torch.zeros(3, 4).add_(x).sin(), "zeros add_ sin", id="written constant"),
    ],
)
def test_the_default_pipeline(function, left):
    found = calls(optimized(export(function, X.clone())))
    del found["_assert_tensor_metadata"]
    assert sorted(found.elements()) == sorted(left.split())


def test_the_check_of_an_input_stays():
    module = optimized(export(lambda x: x.to(torch.float32).sin(), X)).module()
    with pytest.raises(RuntimeError, match="dtype"):
        module(X.double())


def test_an_example_shape_proves_nothing_about_a_traced_graph():
    model = torch.fx.symbolic_trace(lambda x: x.reshape(-1, 4).sin())
    FakeTensorProp(model).propagate(X)
    assert optimized(model)(torch.ones(2, 2)).shape == (1, 4)


def test_a_graph_from_torch_compile_is_simplified():
    graph, _ = compiled_graph(lambda x: (x.sin() * 1).view(x.shape).cos() + x.sin(), X, dynamic=True)
    assert calls(optimized(graph)) == {"sin": 1, "cos": 1, "add": 1}


def test_the_growth_limit_is_an_option():
    model = export(lambda x: x.sum() + torch.ones(300, 300), X)
    assert "ones" not in calls(optimized(model, passes="fold_constants(max_growth=400000)"))


def test_folding_drops_the_old_weight_and_spares_a_buffer_that_changes():
    def forward(self, x):
        y = x @ self.weight.t() + self.state.exp()
        self.state.add_(1)
        return y

    model = export(module_of(forward, weight=nn.Parameter(torch.randn(4, 4)), state=torch.zeros(4)), X)
    for program in (model, model.run_decompositions({})):
        result = optimized(program)
        assert ([each.requires_grad for each in result.parameters()], len(result.state_dict)) == ([True], 2)
        assert "weight" not in result.state_dict
        assert (calls(result)["exp"], calls(result)["t"]) == (1, 0)
    assert list(model.state_dict) == ["weight", "state"]


def test_the_parameters_of_a_module_in_training_stay_trainable():
    module = module_of(lambda self, x: x * self.weight.exp(), weight=nn.Parameter(torch.ones(4)))
    assert "exp" in calls(optimized(torch.fx.symbolic_trace(module.train()), inputs=X))
    assert "exp" not in calls(optimized(torch.fx.symbolic_trace(module.eval()), inputs=X))


def conv_and_norm(conv, second_user=False, **options):
    rank = conv.weight.dim() - 2
    norm = getattr(nn, f"BatchNorm{rank}d")(conv.out_channels, eps=0.1, **options)
    for tensor in (*norm.parameters(), *(each for each in norm.buffers() if each.dim())):
        tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        y = self.conv(x)
        return self.norm(y).relu_() + (y if second_user else self.conv(x * 2))

    return module_of(forward, conv=conv, norm=norm), torch.randn(2, 4, *[5] * rank)


def has_norm(model):
    return any(name == "norm" or "batch_norm" in name for name in calls(model))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv1d(4, 6, 3, padding="same"),
        nn.Conv2d(4, 6, 3, stride=2, groups=2, bias=False),
        nn.ConvTranspose2d(4, 6, 2, groups=2),
        nn.Conv3d(4, 2, 1),
    ],
    ids=str,
)
def test_batch_norm_folds_into_a_convolution_whose_weights_are_shared(conv, affine):
    module, x = conv_and_norm(conv, affine=affine)
    program = export(module, x)
    for model in (torch.fx.symbolic_trace(module), program, program.module(), program.run_decompositions()):
        assert not has_norm(optimized(model, inputs=x))


def test_batch_norm_stays_in_training_without_statistics_or_beside_a_second_user():
    cases = [conv_and_norm(nn.Conv2d(4, 6, 3), **options) for options in ({}, {"track_running_stats": False})]
    cases[0][0].train()
    for module, x in (*cases, conv_and_norm(nn.Conv2d(4, 6, 3), second_user=True)):
        for model in (torch.fx.symbolic_trace(module), export(module, x)):
            assert has_norm(optimized(model, inputs=x))


def test_batch_norm_stays_after_a_convolution_without_a_batch():
    module, _ = conv_and_norm(nn.Conv1d(4, 3, 3))
    assert has_norm(optimized(export(module, torch.randn(4, 5))))


def test_a_rule_makes_no_refused_op_out_of_a_supported_one():
    module, x = conv_and_norm(nn.Conv2d(4, 6, 3, bias=False))
    no_bias = pw.predicate(lambda node: "conv" not in str(node.target) or len(node.args) < 3 or node.args[2] is None)
    assert has_norm(optimized(export(module, x), backend=no_bias))


WEIGHT = torch.tensor([[0.5, -2.0], [3.0, 0.25]])
PATTERNS = [
    lambda x: -x,
    lambda x: x * 1,
    lambda x: x + 0,
    lambda x: x - 0.0,
    lambda x: x / 1,
    lambda x: x / 3,
    lambda x: 2 - x,
    lambda x: x - x.abs(),
    lambda x: torch.sub(x, x.abs(), alpha=2),
    lambda x: x**2,
    lambda x: x**3,
    lambda x: x.reciprocal(),
    lambda x: x.rsqrt(),
    lambda x: x.sqrt(),
    lambda x: x.relu(),
    lambda x: x.abs().relu_(),
    lambda x: x.clamp(-1, 2),
    lambda x: x.clamp(max=0.5),
    lambda x: x.sigmoid(),
    lambda x: F.silu(x),
    lambda x: x.softmax(-1),
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.mean(),
    lambda x: F.layer_norm(x, (2,), WEIGHT[0].to(x.dtype), eps=0.1),
    lambda x: F.linear(x, WEIGHT.to(x.dtype), WEIGHT[1].to(x.dtype)),
    lambda x: x.abs().view(-1),
    lambda x: x.reshape(x.shape).to(x.dtype).clone(),
    lambda x: x.unsqueeze(0).expand(3, *x.shape),
    lambda x: x[:1].expand(x.shape).transpose(0, -1).contiguous().flatten(),
    lambda x: x.unsqueeze(1).expand(-1, 3, *x.shape[1:]).abs(),
    lambda x: x.transpose(0, -1).contiguous().reshape(-1),
    lambda x: F.dropout(x, 0.3, False),
    lambda x: x[-1] + x[0],
    lambda x: torch.cat(x.split(1, -1)[::-1], -1),
    lambda x: torch.ops.aten.mul.Scalar(x, 0.3),
    lambda x: x.reshape(1, 1, -1, 2) @ x.reshape(1, 1, 2, -1),
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-3, 1e4, math.inf, -math.inf, math.nan]


class FirstFew(Instrument):
    """Lowering rules undo each other when they run without a backend to aim for."""

    def __init__(self):
        self.made = 0

    def allow(self, step):
        self.made += step.node is not None
        return self.made <= 3


def attending(x):
    heads = x.view(x.shape[0], -1, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, :1], is_causal=True, enable_gqa=True)


FOR_DYNAMIC_SIZES = {
    "attention_as_bmm": lambda self, x: attending(x),
    "reshape_with_inferred_size": lambda self, x: x.transpose(1, 2).reshape(2, x.shape[1] * 4),
    "size_of_an_input": lambda self, x: x.new_ones(torch.cat([x, x], 1).shape[1]) + torch.cat([x, x], 1).sum(),
    "slice_as_linear": lambda self, x: (self.layer(x) * 2)[..., 1:3],
    "slice_into_weights": lambda self, x: self.layer(x)[..., 1::2],
}


@pytest.mark.parametrize("name", FOR_DYNAMIC_SIZES)
def test_a_rule_for_dynamic_sizes_is_right_at_another_length(name):
    module = module_of(FOR_DYNAMIC_SIZES[name], layer=nn.Linear(4, 4))
    program = torch.export.export(module, (torch.randn(2, 3, 4),), dynamic_shapes=({1: Dim("n", max=9)},))
    if name == "size_of_an_input":  # export itself reads each size from an input
        graph = program.graph
        joined, _ = graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
        (ones,) = graph.find_nodes(op="call_function", target=torch.ops.aten.new_ones.default)
        with graph.inserting_before(ones):
            size = graph.call_function(torch.ops.aten.sym_size.int, (joined, 1))
        size.meta["val"], ones.args = joined.meta["val"].shape[1], (ones.args[0], [size])
        program.graph_module.recompile()
    result = pw.Pipeline([dict(DIALECT.builtins())[name]])(program, instruments=[FirstFew()])
    unseen = torch.randn(2, 7, 4)
    assert result.changed
    torch.testing.assert_close(result.model.module()(unseen), module(unseen))


def test_every_exact_rule_on_random_shapes_dtypes_users_and_special_values():
    rules = {name: each() if isinstance(each, type) else each for name, each in DIALECT.builtins()}
    rules = {name: each for name, each in rules.items() if isinstance(each, Rule) and name != "erf_as_tanh"}
    rng, fired = random.Random(0), set()
    for number, pattern in enumerate(PATTERNS):
        for dtype in (torch.float32, *rng.sample([torch.float64, torch.float16, torch.int32, torch.uint8], 2)):
            shape = (*rng.choice([(), (1,), (3,), (2, 5)]), 2)
            values = [rng.choice(SPECIAL) if rng.random() < 0.25 else rng.gauss(0, 3) for _ in range(math.prod(shape))]
            x = torch.tensor(values).view(shape)
            x = x.to(dtype) if dtype.is_floating_point else x.nan_to_num(0, 9, 9).abs().to(dtype)
            second_user = rng.random() < 0.5

            def function(x, pattern=pattern, second_user=second_user):
                y = pattern(x)
                return (torch.stack([y, y]), y) if second_user else torch.stack([y, y])

            try:
                function(x.clone())
            except RuntimeError:
                continue  # torch has no such op for this dtype
            dynamic = (({0: Dim.AUTO},),) if len(shape) > 1 and rng.random() < 0.5 else None
            model = export(function, x, dynamic_shapes=dynamic)
            for name, each in rules.items():
                result = pw.Pipeline([each])(model, instruments=[FirstFew()])
                if result.changed:
                    fired.add(name)
                    verdict = pw.verify(model, result.model, inputs=x)
                    assert verdict.outcome != "different", (name, number, x, verdict)
    assert rules.keys() - fired == {
        *FOR_DYNAMIC_SIZES,
        "as_aten",
        "attention_as_products",
        "fold_batch_norm",
    }  # these have tests of their own


def test_the_parameters_of_a_program_that_trains_stay_as_they_are():
    from torch.export.experimental import _export_forward_backward

    def program(forward):
        return export(module_of(forward, weight=nn.Parameter(torch.randn(4, 4))), X)

    joint = _export_forward_backward(program(lambda self, x: (x @ self.weight.t()).square().mean()))
    for each in (joint, program(lambda self, x: F.dropout(x @ self.weight.t(), 0.5, True))):
        assert pw.optimize(each).model.graph_signature.parameters == ("weight",)


def test_each_reader_keeps_its_dequantize():
    import torch.ao.quantization.fx._decomposed

    def forward(x):
        ops, form = torch.ops.quantized_decomposed, (0.05, 0, -128, 127, torch.int8)
        levels = ops.quantize_per_tensor.default(x, *form)
        return ops.dequantize_per_tensor.default(levels, *form) + ops.dequantize_per_tensor.default(levels, *form).erf()

    assert calls(optimized(export(forward, X)))["dequantize_per_tensor"] == 2
