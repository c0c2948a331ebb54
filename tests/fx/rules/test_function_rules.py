"""A pattern and a replacement that are written as two PyTorch functions."""

import pytest
import torch

import passwright as pw
from fx.programs import calls, export
from passwright.fx import rule_from

X = torch.linspace(-2, 2, 12).view(3, 4)


def gated(x):
    return x * torch.sigmoid(x)


def as_silu(x):
    return torch.nn.functional.silu(x)


def twice(x):
    return gated(gated(x) + 1)


@pytest.mark.parametrize("capture", [torch.fx.symbolic_trace, lambda function: export(function, X)])
def test_each_match_is_a_step(capture):
    result = pw.optimize(capture(twice), passes=[rule_from(gated, as_silu)], inputs=(X,))
    assert result.verification and sum(step.name == "as_silu" and step.atomic for step in result.trace) == 2


def test_a_wrong_one_is_blamed_and_skipped_and_the_right_one_stays():
    rules = [rule_from(gated, as_silu), rule_from(lambda x: x + 1, lambda x: x + 2, name="off_by_one")]
    result = pw.optimize(export(twice, X), passes=rules, on_mismatch="skip")
    assert [each.step for each in result.skipped] == ["off_by_one"] and calls(result.model) == {"silu": 2, "add": 1}


def test_a_value_that_is_read_outside_the_match_stops_it():
    program = export(lambda x: (x * (gate := torch.sigmoid(x)), gate), X)
    assert not pw.optimize(program, passes=[rule_from(gated, as_silu)]).changed


def test_dynamic_sizes_stay_dynamic():
    program = torch.export.export(torch.fx.symbolic_trace(twice), (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    through_flat = rule_from(gated, lambda x: as_silu(x.flatten()).view(x.shape))
    other = torch.ones(7, 4)
    torch.testing.assert_close(pw.optimize(program, passes=[through_flat]).model.module()(other), twice(other))


def test_functions_that_do_not_fit_are_refused():
    with pytest.raises(pw.InputError, match="the same parameters"):
        rule_from(gated, lambda x, y: x)
    with pytest.raises(pw.InputError, match="can't be traced"):
        rule_from(lambda x: x if x.sum() > 0 else -x, as_silu)
