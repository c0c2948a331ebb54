"""Rules, plans and verification inside the bodies of higher-order ops."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan, while_loop

import passwright as pw
from fx.programs import export, module_of

X = torch.arange(1.0, 9).view(2, 4) / 4


def wasteful(self, x):
    return (x * 1).sin() + self.shift.neg().exp()


def in_cond(self, x):
    return torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: wasteful(self, x), (x,))


def in_while_loop(self, x):
    return while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, wasteful(self, x)), (torch.tensor(0), x))[1]


def in_scan(self, x):
    return scan(lambda total, row: (total + row, wasteful(self, row)), torch.zeros(4), x)[1]


def in_map(self, x):
    return map_op(lambda row: wasteful(self, row), x)


def in_no_grad(self, x):
    with torch.no_grad():
        return wasteful(self, x)


def in_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return wasteful(self, x)


NESTINGS = [in_cond, in_while_loop, in_scan, in_map, in_no_grad, in_autocast]


def nested(forward):
    with torch.enable_grad():
        return torch.export.export(module_of(forward, shift=torch.linspace(0, 1, 4)), (X,))


def inner_ops(program):
    bodies = [each for each in program.graph_module.modules() if each is not program.graph_module]
    return {
        str(node.target).split(".")[1] for body in bodies for node in body.graph.nodes if "aten." in str(node.target)
    }


@pytest.mark.parametrize("forward", NESTINGS)
def test_rules_and_folding_reach_inside(forward):
    program = nested(forward)
    assert {"mul", "neg", "exp"} <= inner_ops(program)
    result = pw.optimize(program)
    assert result.verification and "sin" in inner_ops(result.model)
    assert inner_ops(result.model).isdisjoint({"mul", "neg", "exp"})
    for x in (X, -X):
        torch.testing.assert_close(result.model.module()(x), program.module()(x))


@pytest.mark.parametrize("forward", NESTINGS)
def test_a_wrong_rewrite_inside_is_blamed(forward):
    @pw.fx.rule("aten.sin")
    def small_angle(node, op):
        return op.clone(node.args[0])

    with pytest.raises(pw.MismatchError) as raised:
        pw.optimize(nested(forward), passes=[small_angle], inputs=(X,))
    assert [(each.step, each.node.rpartition(".")[2]) for each in raised.value.culprits] == [("small_angle", "sin")]


def test_a_branch_that_no_input_takes_is_verified():
    def spoil(module):
        for node in module.true_graph_0.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.sin.default
        module.true_graph_0.recompile()

    program = export(lambda x: torch.cond(x.sin().sum() > 99, torch.cos, torch.neg, (x,)), X)
    with pytest.raises(pw.MismatchError):
        pw.optimize(program, passes=[spoil])


def test_partitions_are_made_inside_a_refused_op_and_survive_saving(tmp_path):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.layer(x).relu(), lambda x: x.sin().relu(), (x,))

    program = export(module_of(forward, layer=nn.Linear(4, 4)), X)
    plan = pw.partition(program, pw.ops("linear", "relu"))
    assert [len(each.nodes) for each in plan.partitions] == [2, 1] and "Inside true_graph_0" in plan.explain()
    plan.save(tmp_path / "plan.json")
    fused = pw.fuse(program, pw.load_plan(tmp_path / "plan.json", program))
    for x in (X, -X):
        torch.testing.assert_close(getattr(fused, "module", lambda: fused)()(x), program.module()(x))


def test_lowerings_reach_inside():
    program = export(lambda x: torch.cond(x.sum() > 0, torch.nn.functional.silu, torch.sigmoid, (x,)), X)
    result = pw.optimize(program, backend=pw.ops("sigmoid", "mul"))
    assert result.verification and inner_ops(result.model) == {"sigmoid", "mul"}
