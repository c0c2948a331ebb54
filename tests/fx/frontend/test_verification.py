import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import passwright as pw
from fx.programs import calls, compiled_graph, export, module_of
from passwright.fx import rule
from passwright.fx.frontend.harness import FxHarness
from passwright.verification.verifier import Verifier

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@rule("aten.sub.Tensor")
def swapped(node, op):
    return op.add(op.neg(node.args[0]), node.args[1])


def test_the_first_value_that_differs_is_named():
    verdict = pw.verify(export(lambda x: (x.sin() * 2).cos(), X), export(lambda x: (x.sin() * 3).cos(), X))
    assert (verdict.outcome, verdict.first_value) == ("different", "mul")


def test_both_sides_draw_alike_and_the_callers_generator_is_untouched():
    def draws(x):
        return F.dropout(x, 0.5, True) + torch.rand(4)

    state = torch.get_rng_state()
    assert pw.verify(export(draws, X), export(draws, X))
    assert not pw.verify(export(draws, X), export(lambda x: torch.rand(4) + F.dropout(x, 0.5, True), X))
    assert torch.equal(state, torch.get_rng_state())


def test_writes_to_inputs_and_buffers_are_compared_and_never_reach_the_caller():
    def program(to_input, to_buffer):
        def forward(self, x):
            y = x + self.state
            x.add_(to_input) if to_input else None
            self.state.add_(to_buffer) if to_buffer else None
            return y

        return export(module_of(forward, state=torch.zeros(4)), X.clone())

    model, x = program(1, 1), X.clone()
    assert pw.verify(model, program(1, 1), inputs=x)
    assert "x after the call" in pw.verify(model, program(0, 1), inputs=x).reason
    assert "state after the call" in pw.verify(model, program(1, 0), inputs=x).reason
    assert "other weights" in pw.verify(program(1, 0), model, inputs=x).reason
    assert torch.equal(x, X)
    assert not model.state_dict["state"].any()


def test_a_traced_module_without_inputs_is_inconclusive():
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Embedding(5, 4), nn.Dropout()).eval())
    verdict = pw.optimize(model).verification
    assert (verdict.outcome, "--inputs" in verdict.reason) == ("inconclusive", True)
    assert pw.optimize(model, shapes={"input": [2, 30]}).verification


def test_inputs_come_in_many_forms(tmp_path):
    module = module_of(lambda self, x, scale=2, shift=0: x * scale + shift)
    shift, path = torch.ones(4), tmp_path / "inputs.npz"
    np.savez(path, x=X.double().numpy(), shift=shift.numpy())
    program = torch.export.export(module, (X, 2), {"shift": shift})
    for model in (program, program.module(), torch.fx.symbolic_trace(module)):
        for inputs in (path, {"x": X, "shift": shift}, ((X, 2), {"shift": shift}), [path, (X, 2, shift)]):
            assert pw.verify(model, model, inputs=inputs), inputs
        with pytest.raises(pw.InputError, match="named 'x'"):
            pw.verify(model, model, inputs={"shift": shift})
        with pytest.raises(pw.InputError, match="don't fit"):
            pw.verify(model, model, inputs=(X,) * 4)
    with pytest.raises(pw.InputError, match=r"has shape \[4, 3\]"):
        pw.verify(program, program, inputs=(X.t(), 2, shift))


def test_nested_inputs_and_outputs_in_bfloat16():
    def function(sign):
        return lambda pair, named: {"sum": [pair[0] + sign * pair[1]], "count": named["n"] * 2}

    inputs = ([X.bfloat16(), X.bfloat16() + 1], {"n": torch.tensor(3)})
    model = export(function(1), *inputs)
    assert pw.verify(model, model, inputs=[(inputs, {})])
    assert "3 sets" in pw.verify(model, model).reason
    assert pw.verify(model, export(function(-1), *inputs)).outcome == "different"


def test_generated_sizes_keep_to_ranges_and_relations():
    half = Dim("half", min=20, max=23)
    shapes = (({0: 2 * half}, {0: half}),)
    model = export(lambda x, y: x.view(-1, 2).sum(1) + y, torch.ones(42), torch.ones(21), dynamic_shapes=shapes)
    model.example_inputs = None
    assert pw.verify(model, model).outcome == "equal"
    sizes = {tuple(map(len, feed.values())) for feed in Verifier(FxHarness(model)).samples.feeds()}
    assert sizes
    assert all(20 <= short <= 23 and long == 2 * short for long, short in sizes)


@pytest.mark.parametrize("batch", [2, 3])
def test_a_fault_at_another_batch_size_is_found(batch):
    def program(function):
        return export(function, X[:batch].clone(), dynamic_shapes=(({0: Dim.DYNAMIC},),))

    assert pw.verify(program(lambda x: x.mean(0)), program(lambda x: x.sum(0) / batch)).outcome == "different"


def test_generated_indices_stay_inside_their_table_and_vary():
    def program(last_row):
        table = torch.arange(6.0).view(3, 2)
        table[2] = last_row
        module = module_of(lambda self, ids: F.embedding(ids.view(-1), self.table), table=table)
        return export(module, torch.zeros(5, 6, dtype=torch.int64))

    assert "3 sets" in pw.verify(program(0), program(0)).reason
    assert pw.verify(program(0), program(1)).outcome == "different"


def test_sizes_of_a_compiled_graph_follow_from_its_tensors():
    graph, _ = compiled_graph(lambda x: x.reshape(x.shape[0] * x.shape[1]).sin(), X, dynamic=True)
    assert pw.verify(graph, graph)
    assert pw.verify(graph, graph, inputs=torch.ones(5, 7))


def test_a_model_that_magnifies_rounding_is_sensitive_but_a_fault_in_it_is_found():
    @rule("aten.div.Tensor")
    def by_reciprocal(node, op):
        return op.mul(node.args[0], 1 / node.args[1])

    model = export(lambda x: ((x - x.sin()) / 7 * 1e7).sin(), torch.randn(64))
    assert pw.optimize(model, passes=[by_reciprocal]).verification.sensitive
    with pytest.raises(pw.MismatchError, match="swapped"):
        pw.optimize(model, passes=[by_reciprocal, swapped])


def test_an_opaque_pass_is_blamed_with_the_first_value_that_differs():
    def scale_weight(module):
        module.get_parameter("1.weight").data.mul_(1.01)

    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh()))
    with pytest.raises(pw.MismatchError) as caught:
        pw.optimize(model, passes=[scale_weight], inputs=X)
    (culprit,) = caught.value.culprits
    assert (culprit.step, culprit.node, culprit.source) == ("scale_weight", "_1", "1")


def test_a_rule_that_makes_the_program_invalid_is_blamed():
    @rule("cos")
    def not_aten(node, op):
        return op(torch.cos, node.args[0]) if node.target is not torch.cos else None

    with pytest.raises(pw.MismatchError, match=r"'not_aten' at node 'cos'.*invalid"):
        pw.optimize(export(lambda x: x.sin().cos(), X), passes=[not_aten])


def test_a_guilty_rewrite_is_left_out_and_reproduced(tmp_path):
    module = module_of(
        lambda self, x: (self.layer(x).sin() * 1 - x).tanh().view(x.shape[0], 2, 2), layer=nn.Linear(4, 4)
    )
    model = export(module, X, dynamic_shapes=({0: Dim.DYNAMIC},))
    folder = tmp_path / "fault"
    result = pw.optimize(model, passes="default, swapped", plugins=[swapped], on_mismatch="skip", reproducer=folder)
    assert result.verification
    assert [(each.step, each.node) for each in result.skipped] == [("swapped", "sub")]
    assert (calls(result.model)["sub"], calls(result.model)["mul"]) == (1, 0)
    assert calls(pw.load(folder / "model.pt2")) == {"sub": 1}
    with pytest.raises(pw.MismatchError):
        pw.optimize(folder / "model.pt2", passes=[swapped], inputs=folder / "inputs.npz")


@pytest.mark.parametrize(
    "bounded",
    [
        lambda x: x.clamp(max=100.0),
        lambda x: torch.nn.functional.hardtanh(x * 0.5, -500, 500) * 2,
        lambda x: torch.where(1 - x > 300, 0, x),
        lambda x: torch.minimum(x, torch.tensor(70.0)),
        lambda x: x + (x.sum(0) > 200),
    ],
)
def test_a_threshold_in_either_program_is_aimed_at(bounded):
    first, second = export(bounded, torch.ones(4)), export(lambda x: x * 1, torch.ones(4))
    assert (pw.verify(first, second).outcome, pw.verify(second, first).outcome) == ("different", "different")


def test_state_is_compared_over_several_calls():
    def decaying(rate):
        return export(module_of(lambda self, x: self.h.copy_(x + self.h * rate) + 0, h=torch.zeros(4)), torch.ones(4))

    assert pw.verify(decaying(0.9), decaying(0.9))
    assert "in call 2" in pw.verify(decaying(0.9), decaying(0.5)).reason
