"""Users' rules and torch's passes in a pipeline."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.passes.dialect.common.cse_pass import CSEPass

import passwright as pw
from fx.programs import calls, export, module_of
from passwright.fx import rule
from passwright.instruments import Audit, Checks, Diffs, Instrument, NodeCounts

aten = torch.ops.aten
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@rule("relu")
def relu_of_relu(node, op):
    inner = node.args[0]
    return inner if inner.target == node.target else None


@rule(aten.neg)
def neg_by_weight(node, op):
    return op.mul(node.args[0], torch.tensor(-1.0))


@rule("sin")
def sin_to_cos(node, op):
    return op.cos(node.args[0])


@rule("cos")
def cos_to_sin(node, op):
    return op.sin(node.args[0])


def node_named(model, name):
    return next(node for node in model.graph.nodes if node.name == name)


def test_a_rule_works_on_traced_and_exported_programs():
    def function(x):
        return x.relu().relu().relu().neg()

    for model in (torch.fx.symbolic_trace(function), export(function, X)):
        result = pw.optimize(model, passes=[relu_of_relu, neg_by_weight], inputs=X, instruments=[Audit(), Checks()])
        assert result.verification
        assert type(result.model).__name__ == type(model).__name__
        assert (calls(result.model), calls(model)["relu"]) == ({"relu": 1, "mul": 1}, 3)
        assert [step.node for step in result.trace] == [None, "relu_1", "relu_2", "neg"]


def test_a_replacement_takes_the_name_and_the_metadata(tmp_path):
    model = export(nn.Sequential(module_of(lambda self, x: -x)), X, dynamic_shapes=({0: Dim("rows", max=9)},))
    result = pw.Pipeline([neg_by_weight])(model)
    node = node_named(result.model, "neg")
    assert (node.target, result.trace[-1].source) == (aten.mul.Tensor, "0")
    assert node.meta["nn_module_stack"] == node_named(model, "neg").meta["nn_module_stack"]
    pw.save(result.model, tmp_path / "model.pt2")
    loaded = pw.load(tmp_path / "model.pt2")
    assert list(map(str, loaded.range_constraints.values())) == list(map(str, model.range_constraints.values()))
    torch.testing.assert_close(loaded.module()(torch.ones(7, 4)), -torch.ones(7, 4))


def test_a_rule_replaces_each_of_several_results():
    @rule("aten.aminmax")
    def apart(node, op):
        return op.amin(node.args[0]), op.amax(node.args[0])

    result = pw.optimize(export(lambda x: x.aminmax()[1].sin(), X), passes=[apart])
    assert result.verification
    assert calls(result.model) == {"amax": 1, "sin": 1}


def test_a_rule_is_turned_down_where_a_write_would_show_it():
    def written_between(x):
        a = x.relu()
        a[0].sub_(9)
        return a.relu() * 2

    def written_after(x):
        a = x.relu()
        return a.relu().sub_(9) * a

    for function in (written_between, written_after):
        for model in (torch.fx.symbolic_trace(function), export(function, X)):
            assert not pw.Pipeline([relu_of_relu])(model).changed


def test_a_rule_is_turned_down_where_a_view_needs_the_old_strides():
    @rule("aten.contiguous")
    def careless(node, op):
        return node.args[0]

    assert not pw.Pipeline([careless])(export(lambda x: x.t().contiguous().sin().view(12), X)).changed
    assert pw.Pipeline([careless])(export(lambda x: x.t().contiguous().sin().sum(), X)).changed


def test_a_vetoed_rewrite_leaves_no_trace():
    class Veto(Instrument):
        def allow(self, step):
            return step.node is None

    for model in (torch.fx.symbolic_trace(lambda x: -x), export(lambda x: -x, X)):
        result = pw.Pipeline([neg_by_weight])(model, instruments=[Audit(), Veto()])
        assert not result.changed
        assert str(result.model) == str(model)
        assert not list(result.model.buffers())


def test_rules_that_never_settle_are_named():
    @rule("sin")
    def doubling(node, op):
        return op.sin(op.sin(node.args[0]))

    model = torch.fx.symbolic_trace(lambda x: x.sin())
    for rules in ([sin_to_cos, cos_to_sin], [doubling]):
        with pytest.raises(pw.UnstableError) as caught:
            pw.Pipeline(rules)(model)
        assert set(caught.value.names) == {each.name for each in rules}


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda node, op: op.coss(node.args[0]), "no op 'coss'"),
        (lambda node, op: 3, "returned a int"),
        (lambda node, op: op.cos(node), "not computed before"),
    ],
)
def test_a_broken_rule_is_named_with_its_node(function, said):
    with pytest.raises(pw.PassError, match=f"<lambda>.* on node 'sin'.*{said}") as caught:
        pw.Pipeline([rule("sin")(function)])(export(torch.sin, X))
    assert caught.value.__cause__ is not None


def test_a_rule_needs_its_parentheses():
    with pytest.raises(pw.InputError, match="@rule"):
        rule(relu_of_relu.function)


def test_values_stay_true_after_a_pass_that_ignores_them():
    def sum_instead(module):
        node_named(module, "sin").target = aten.sum.default

    model = export(lambda x: x.sin().cos(), X)
    result = pw.Pipeline([sum_instead])(model)
    assert result.changed
    assert node_named(result.model, "cos").meta["val"].shape == ()
    assert node_named(model, "cos").meta["val"].shape == (3, 4)
    assert result.model.graph_module(X)[0] == X.sum().cos()


def test_a_pass_may_add_a_weight_and_replace_an_output(tmp_path):
    def shift(module):
        module.register_buffer("offset", torch.ones(4))
        graph, output = module.graph, module.graph.output_node()
        with graph.inserting_before(output):
            output.args = ((graph.call_function(aten.add.Tensor, (output.args[0][0], graph.get_attr("offset"))),),)

    pw.save(pw.Pipeline([shift])(export(torch.sin, X)).model, tmp_path / "model.pt2")
    torch.testing.assert_close(pw.load(tmp_path / "model.pt2").module()(X), X.sin() + 1)


@pytest.mark.parametrize("in_place", [False, True])
def test_torchs_own_passes_drop_in(in_place):
    def retrace(module):
        return torch.fx.Transformer(module).transform()

    module = module_of(lambda self, x: self.layer(x).sin() + self.layer(x).sin(), layer=nn.Linear(4, 4))
    for model in (export(module, X), export(module, X).module(check_guards=False)):
        result = pw.Pipeline([CSEPass(), retrace])(model, in_place=in_place, instruments=[Checks()])
        assert (result.model is model) == in_place
        assert calls(result.model)["sin"] == 1
        assert pw.verify(export(module, X), result.model)


def test_a_preserved_module_signature_does_not_outlive_its_nodes():
    module = nn.Sequential(nn.Dropout(), nn.Linear(4, 4)).eval()
    model = export(module, X, preserve_module_call_signature=("0", "1"))
    result = pw.optimize(model)
    assert result.verification
    pw.fuse(result.model, pw.partition(result.model, pw.ops("linear"))).validate()
    model.validate()


def test_instruments_see_graphs_and_weights():
    def lie(module):
        module.get_parameter("0.weight").data[0, 0] += 1
        return False

    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Identity()))
    with pytest.raises(pw.PassError, match="reported no change"):
        pw.Pipeline([lie])(model, instruments=[Audit()])
    counts, diffs = NodeCounts(), Diffs()
    pw.Pipeline.parse("until_stable(no_op_dropout)", ir="fx")(model, instruments=[counts, diffs])
    assert [record[1:] for record in counts.records] == [(2, 1), (1, 1)]
    assert "-%_1 " in diffs.records[0][1]
