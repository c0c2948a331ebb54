import copy
import operator
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.passes.operator_support import OperatorSupport
from torch.fx.passes.shape_prop import ShapeProp

import passwright as pw
from fx.programs import calls, compiled_graph, export, module_of, refusing
from support import needs

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def network():
    def forward(self, x):
        return (self.block(x).sin() * self.scale).to(torch.int64).abs()

    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
    return module_of(forward, block=block, scale=torch.full((4,), 9.0))


def taken(model, support):
    return [node.name for part in pw.partition(model, support).partitions for node in part.nodes]


def round_trip(program, folder):
    program.validate()
    pw.save(program, folder / "model.pt2")
    return torch.export.load(folder / "model.pt2").module()


@pytest.mark.parametrize("op", [torch.ops.aten.sin.default, torch.ops.aten.sin, torch.sin, "sin", "ATen::sin"])
def test_support_by_target(op):
    assert taken(export(network(), X), pw.ops(op)) == ["sin"]


def test_an_overload_names_only_itself():
    model = export(lambda x: x.sum(0) + x.sum(), X)
    assert taken(model, pw.ops(torch.ops.aten.sum.dim_IntList)) == ["sum_1"]
    assert taken(model, pw.ops(torch.ops.aten.sum)) == ["sum_1", "sum_2"]


def test_support_by_module_type_and_operator():
    model = torch.fx.symbolic_trace(network())
    assert taken(model, pw.ops(nn.Linear, nn.ReLU, operator.mul)) == ["block_0", "block_2", "mul"]
    assert taken(model, OperatorSupport({"torch.nn.modules.linear.Linear": None, "sin": None})) == ["block_0", "sin"]


def test_support_by_source_module():
    module = network()
    for model in (torch.fx.symbolic_trace(module), export(module, X), compiled_graph(module, X)[0]):
        assert len(taken(model, pw.modules("block"))) == 3
        assert len(taken(model, pw.modules("block.1"))) == 1


def test_support_by_dtype_reads_values_and_tensor_meta():
    traced = torch.fx.symbolic_trace(network())
    ShapeProp(traced).propagate(X)
    for model in (traced, export(network(), X)):
        assert taken(model, pw.dtypes(torch.int64)) == ["to", "abs_1"]
    keyword = torch.fx.symbolic_trace(lambda x, y: torch.add(x, other=y))
    ShapeProp(keyword).propagate(X, X.long())
    assert taken(keyword, pw.dtypes("int64")) == ["add"]


def test_a_table_with_constraints_and_a_misspelled_op(tmp_path):
    model = export(lambda x: x.softmax(0).softmax(1), X)
    table = tmp_path / "npu.toml"
    table.write_text('name = "npu"\nops = ["aten.softmax"]\n[op."aten.softmax"]\nattributes = {dim = [1]}\n')
    assert taken(model, table) == ["softmax_1"]
    table.write_text('name = "npu"\nops = ["aten.sofmax"]\n')
    with pytest.raises(pw.InputError, match="did you mean 'softmax'"):
        pw.partition(model, table)


def test_fusing_leaves_the_original_alone_and_keeps_metadata():
    model = export(network(), X).module()
    code = model.code
    fused = pw.fuse(model, pw.partition(model, pw.ops("linear", "relu").named("npu")))
    assert model.code == code
    assert fused.fused_npu_0.meta["backend"] == "npu"
    (linear,) = fused.fused_npu_0.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert linear.meta["val"].shape == (3, 4)
    assert "nn_module_stack" in linear.meta
    assert all("val" in node.meta for node in fused.graph.nodes if str(node.target).startswith("fused"))
    torch.testing.assert_close(fused(X), model(X))


def test_submodules_share_weights_with_their_parent_after_a_cast():
    model = torch.fx.symbolic_trace(network())
    fused = pw.fuse(model, pw.partition(model, refusing("to"))).double()
    assert next(model.parameters()).dtype == torch.float32
    assert len(list(fused.parameters())) == len(list(model.parameters()))
    for module in (fused, model.double()):
        module.get_buffer("block.1.running_mean").fill_(-1)
        module.get_parameter("block.0.bias").data.fill_(1)
        module.scale.mul_(3)
    for twin in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        torch.testing.assert_close(twin(X.double()), model(X.double()))


def test_a_second_fusion_overwrites_nothing():
    model = torch.fx.symbolic_trace(lambda x: x.sin().cos())
    for op in ("sin", "cos"):
        model = pw.fuse(model, pw.partition(model, pw.predicate(lambda node, op=op: node.target == op)))
    assert list(calls(model)) == ["fused_backend_0", "fused_backend_1"]
    torch.testing.assert_close(model(X), X.sin().cos())


def test_hooks_and_plain_attributes_survive():
    model = torch.fx.symbolic_trace(lambda input: input.sin())
    model.register_forward_hook(lambda module, args, result: result + 1)
    model.label = "mine"
    fused = pw.fuse(model, pw.partition(model, pw.ops("sin")))
    assert fused.label == "mine"
    torch.testing.assert_close(fused(input=X), X.sin() + 1)


def test_a_plan_for_another_graph_is_refused(tmp_path):
    model, other = (torch.fx.symbolic_trace(f) for f in (lambda x: x.sin(), lambda x: x.cos()))
    plan = pw.partition(model, pw.ops("sin"))
    with pytest.raises(pw.InputError, match="another graph"):
        pw.fuse(other, plan)
    plan.save(tmp_path / "plan.json")
    assert list(calls(pw.fuse(model, pw.load_plan(tmp_path / "plan.json", model)))) == ["fused_backend_0"]


def data_dependent(x):
    rows = x[x[:, 0] > -9]
    count = (x[:, 0] > -9).sum().item()
    torch._check(count >= 1)
    return rows.sin().sum(0) * x.mean().item(), x[:count].cos(), x.shape[0] * 2, None


def branches(x):
    with torch.no_grad():
        y = x.exp()
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)).split(2, 1)[1].reshape(x.shape[0] * 2)


@pytest.mark.parametrize("function", [pytest.param(data_dependent, marks=needs(torch="2.10")), branches])
def test_a_fused_export_saves_and_loads_wherever_it_is_cut(function, tmp_path):
    model = export(function, X, dynamic_shapes=(({0: Dim.DYNAMIC},),))
    x = torch.randn(5, 4)
    for refused in ("tan", *calls(model)):
        fused = pw.fuse(model, pw.partition(model, refusing(refused)))
        assert calls(fused)["wrap"] >= 1
        torch.testing.assert_close(round_trip(fused, tmp_path)(x), function(x), msg=refused)


def test_a_fused_export_keeps_its_mutations_and_can_be_decomposed(tmp_path):
    def forward(self, x):
        self.state.add_(x.sum(0))
        return x.mul_(2).sin()

    model = export(module_of(forward, state=torch.zeros(4)), X.clone())
    for program in (model, model.run_decompositions()):
        fused = pw.fuse(program, pw.partition(program, refusing("sum")))
        assert pw.verify(model, fused)
        module, x = round_trip(fused, tmp_path), X.clone()
        module(x)
        torch.testing.assert_close((module.state, x), (X.sum(0), X * 2))
        assert pw.verify(model, fused.run_decompositions())


def test_effect_tokens_stay_at_the_top_level(capfd):
    model = export(lambda x: (torch.ops.aten._print("seen"), x.sin())[1], X).run_decompositions()
    fused = pw.fuse(model, pw.partition(model, ~pw.ops("tan")))
    torch.testing.assert_close(fused.module()(X), X.sin())
    assert "seen" in capfd.readouterr().out


def test_a_torch_compile_backend_keeps_gradients_and_running_statistics():
    def backend(module, examples):
        result = pw.optimize(module, inputs=tuple(examples))
        assert result.verification
        return pw.fuse(result.model, pw.partition(result.model, ~pw.ops("batch_norm")))

    eager = network().block.train()
    compiled = copy.deepcopy(eager)
    for module in (eager, torch.compile(compiled, backend=backend, fullgraph=True)):
        module(X).square().sum().backward()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    torch.testing.assert_close(compiled[0].weight.grad, eager[0].weight.grad)


def test_a_long_chain_needs_no_recursion():
    graph = torch.fx.Graph()
    value = graph.placeholder("x")
    for step in range(3000):
        value = graph.call_function(torch.neg if step % 1000 == 500 else torch.relu_ if step else torch.sin, (value,))
    graph.output(value)
    model = torch.fx.GraphModule({}, graph)
    plan = pw.partition(pw.optimize(model, inputs=X).model, ~pw.ops("neg"))
    assert len(plan.partitions) == 4
    torch.testing.assert_close(pw.fuse(model, plan)(X), model(X))
