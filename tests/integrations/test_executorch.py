"""On stock ExecuTorch and its XNNPACK backend, which both lowers and runs here."""

import functools
import logging
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import passwright as pw
from fx.programs import calls, export, module_of
from passwright.compat import fuser_utils, partitioner
from support import command

pytest.importorskip("executorch")

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import lowered_backend_module, to_edge, to_edge_transform_and_lower
from executorch.exir.backend.canonical_partitioners import group_partitioner, pattern_op_partitioner
from executorch.exir.backend.partitioner import DelegationSpec
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.pass_base import ExportPass
from executorch.runtime import Runtime

from passwright.integrations.executorch import RulePartitioner

X = torch.randn(1, 2, 4, 8, generator=torch.Generator().manual_seed(0))
IMAGE = torch.randn(1, 2, 5, 5, generator=torch.Generator().manual_seed(0))


def delegates_and_result(program, chosen, *inputs):
    edge = to_edge_transform_and_lower(program, partitioner=[chosen])
    targets = [node.target for node in edge.exported_program().graph.nodes if node.op == "call_function"]
    names = [target.__name__ for target in targets if target is not operator.getitem]
    loaded = Runtime.get().load_program(edge.to_executorch().buffer)
    return names, loaded.load_method("forward").execute(inputs)[0].clone()


def attending():
    def forward(self, x, mask):
        x = self.first(x)
        x = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.last(F.scaled_dot_product_attention(x, x, x, mask))

    return module_of(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))


@functools.cache
def convolving():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU()).eval()


def test_stock_executorch_cuts_the_result_less_and_a_closed_row_stays_right():
    model, mask = attending(), torch.ones(4, 4, dtype=torch.bool).tril()
    result = pw.optimize(export(model, X, mask), backend=XnnpackPartitioner())
    assert result.verification and result.notes[0].startswith("xnnpack makes 1 partition, where it made")
    mask[2] = False
    names, actual = delegates_and_result(result.model, XnnpackPartitioner(), X, mask)
    assert names.count("executorch_call_delegate") == 1
    torch.testing.assert_close(actual, model(X, mask), rtol=1e-4, atol=1e-5)


def test_a_plan_gives_the_vendors_reasons(tmp_path, capsys):
    program = export(lambda x: x.tanh().mean(1).tanh(), X)
    plan = pw.partition(program, XnnpackPartitioner())
    assert "mean.dim is refused: " in plan.fallback[0].reason
    assert "support aten.mean.dim and 2 partitions become 1" in plan.explain()
    pw.save(program, tmp_path / "m.pt2")
    printed = command(capsys, "partition", tmp_path / "m.pt2", "-b", "xnnpack", "--report", tmp_path / "page.html")
    assert printed.status == 0 and "mean.dim is refused: " in (tmp_path / "page.html").read_text()
    with pytest.raises(pw.InputError, match="needs an ExportedProgram"):
        pw.partition(program.module(), "xnnpack")


def test_passes_that_would_cut_more_are_not_run():
    @pw.fx.rule("aten.relu")
    def through_sign(node, op):
        return op.mul(node.args[0], op.sign(op.clamp(node.args[0], 0)))

    def harmful(module):
        return pw.optimize(module, passes=[through_sign], verify=False).model

    result = pw.optimize(export(lambda x: x.tanh().relu().tanh(), X), passes=[harmful], backend="xnnpack")
    assert calls(result.model) == {"tanh": 2, "relu": 1} and "no pass was run" in result.notes[0]


def test_an_edge_program_is_first_class(caplog):
    edge = to_edge(export(lambda x: ((x + x) * x).tanh().view(2, 32).neg(), X)).exported_program()
    with caplog.at_level(logging.WARNING, "passwright"):
        plan = pw.partition(edge, pw.ops("add", "aten.mul.Tensor", edge_ops.edge.aten.tanh.default))
    assert [node.op for node in plan.fallback] == ["aten.view_copy.default", "aten.neg.default"]
    assert not [record for record in caplog.records if record.name == "passwright"]
    assert pw.optimize(edge, passes=[ExportPass()]).verification

    @pw.fx.rule("aten.neg")
    def as_difference(node, op):
        return op.sub(op.sub(node.args[0], node.args[0]), node.args[0])

    result = pw.optimize(edge, passes=[as_difference])
    assert result.verification
    assert [node.target for node in result.model.graph.nodes].count(edge_ops.edge.aten.sub.Tensor) == 2


def test_a_pass_that_takes_the_whole_program_gets_it():
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    class Constructed(ExportPass):
        def __init__(self, exported_program):
            super().__init__()
            seen.append(exported_program)

    seen, model = [], module_of(lambda self, x: x + self.layer.bias.neg(), layer=nn.Linear(8, 8))
    result = pw.optimize(to_edge(export(model, X)).exported_program(), passes=[Constructed, constant_prop_pass])
    assert result.verification and isinstance(seen[0], torch.export.ExportedProgram)
    assert sum(node.op == "call_function" for node in result.model.graph.nodes) == 1


def test_a_support_rule_makes_a_real_partitioner():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU()).eval()
    spec = DelegationSpec("XnnpackBackend", [])
    chosen = RulePartitioner(pw.ops("linear", "relu"), spec, keep_whole=[torch.ops.aten.linear.default])
    names, actual = delegates_and_result(export(model, X), chosen, X)
    assert names == ["executorch_call_delegate", "aten.tanh.default", "executorch_call_delegate"]
    assert chosen.plan.fallback[0].reason == "aten.tanh.default is not listed"
    torch.testing.assert_close(actual, model(X), rtol=1e-4, atol=1e-5)


def test_xnnpack_gives_its_stock_result_on_the_drop_ins(monkeypatch):
    stock = delegates_and_result(export(convolving(), IMAGE), XnnpackPartitioner(), IMAGE)

    def ungrouped(module, support, node_groups, **options):
        return partitioner.CapabilityBasedPartitioner(module, support, **options)

    monkeypatch.setattr(pattern_op_partitioner, "GroupBasedPartitioner", ungrouped)
    monkeypatch.setattr(group_partitioner, "Partition", partitioner.Partition)
    for name in ("erase_nodes", "fuse_as_graphmodule", "insert_subgm", "legalize_graph", "topo_sort"):
        monkeypatch.setattr(lowered_backend_module, name, getattr(fuser_utils, name))
    names, actual = delegates_and_result(export(convolving(), IMAGE), XnnpackPartitioner(), IMAGE)
    assert names == stock[0] == ["executorch_call_delegate"]
    assert torch.equal(actual, stock[1])


def test_a_buffer_that_the_program_writes_is_not_delegated_as_a_constant():
    def forward(self, x):
        self.state.copy_(new := (self.state * 0.5 + x).tanh())
        return new * x

    mine = RulePartitioner(pw.ops("add", "mul", "tanh"), DelegationSpec("XnnpackBackend", []))
    program = export(module_of(forward, state=torch.zeros(2, 4)), torch.ones(2, 4))
    lowered = to_edge_transform_and_lower(program, partitioner=[mine]).exported_program()
    assert (len(mine.plan.partitions), lowered.graph_signature.buffers) == (1, ("state",))


def test_a_dynamic_length_stays_dynamic_in_one_delegate():
    def forward(self, x):
        heads = self.first(x).view(1, -1, 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return self.last(mixed.transpose(1, 2).reshape(1, x.shape[1], 8))

    model = module_of(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    program = torch.export.export(model, (X[0, :1],), dynamic_shapes=({1: torch.export.Dim("n", min=2, max=16)},))
    result, unseen = pw.optimize(program, backend="xnnpack"), X.view(1, 8, 8)[:, :7].contiguous()
    assert result.verification and list(map(str, result.model.range_constraints.values())) == ["VR[2, 16]"]
    names, actual = delegates_and_result(result.model, XnnpackPartitioner(), unseen)
    assert names.count("executorch_call_delegate") == 1
    torch.testing.assert_close(actual, model(unseen), rtol=1e-4, atol=1e-5)


def test_a_cond_with_linear_layers_lowers():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.first(x).relu(), lambda x: self.last(x).neg(), (x,))

    model = module_of(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    result = pw.optimize(export(model, X), backend="xnnpack")
    for x in (X, -X):
        torch.testing.assert_close(delegates_and_result(result.model, XnnpackPartitioner(), x)[1], model(x))


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_a_quantised_program_gives_the_same_results_in_no_more_delegates(is_dynamic):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as quantizing
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    mask, config = torch.ones(4, 4, dtype=torch.bool).tril(), {"is_per_channel": True, "is_dynamic": is_dynamic}
    quantizer = quantizing.XNNPACKQuantizer().set_global(quantizing.get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(export(attending(), X, mask).module(), quantizer)
    observed(X, mask)
    program = torch.export.export(convert_pt2e(observed), (X, mask))
    result = pw.optimize(program, backend="xnnpack")
    before, expected = delegates_and_result(program, XnnpackPartitioner(), X, mask)
    after, actual = delegates_and_result(result.model, XnnpackPartitioner(), X, mask)
    assert result.verification and after.count("executorch_call_delegate") < before.count("executorch_call_delegate")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
