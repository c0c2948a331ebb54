import math

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import passwright as pw
from passwright.onnx.frontend.reference_run import ReferenceRun
from passwright.onnx.rewriting.patterns import rule
from passwright.testing import parse_model
from support import assert_same_results, normal, op_types

LAYERS = 20


def deep_model(tail="y = Neg(h20)", layers=LAYERS):
    body = " ".join(
        f'i{n} = Identity(h{n}) ["/layer.{n}/ff/Sub"] s{n} = Sub(i{n}, w) '
        f'["/layer.{n}/Softsign"] t{n} = Softsign(s{n}) h{n + 1} = Add(t{n}, i{n})'
        for n in range(layers)
    )
    return parse_model(
        f"(float[N,4] h0) => (y) <float[4] w = {{0.3, -0.7, 1.1, 0.2}}, float big = {{30000.7}}> {{ {body} {tail} }}"
    )


def sub_as_add(*wrong_layers):
    @rule("Sub")
    def sub_as_add(node, op):
        a, b = node.inputs[:: -1 if any(f".{layer}/" in node.name for layer in wrong_layers) else 1]
        return op.Add(a, op.Neg(b))

    return sub_as_add


@rule("Softsign")
def rounds_otherwise(node, op):
    (x,) = node.inputs
    return op.Div(op.Mul(x, 3), op.Mul(op.Add(op.Abs(x), 1), 3))


def mismatch(model, passes, **options):
    with pytest.raises(pw.MismatchError) as caught:
        pw.optimize(model, passes=passes, **options)
    return caught.value


@settings(max_examples=12)
@given(st.sets(st.integers(0, 7), min_size=1, max_size=4))
def test_wrong_rewrites_are_found_among_right_ones(layers):
    model, passes = deep_model("y = Neg(h8)", 8), [pw.Pipeline.parse("default"), rounds_otherwise, sub_as_add(*layers)]
    expected = [("sub_as_add", f"/layer.{layer}/ff/Sub", f"layer.{layer}.ff") for layer in sorted(layers)]
    assert [(each.step, each.node, each.source) for each in mismatch(model, passes).culprits] == expected[:2]

    result = pw.optimize(model, passes=passes, on_mismatch="skip")
    assert [(each.step, each.node, each.source) for each in result.skipped] == expected
    assert op_types(result.model).count("Sub") == len(layers)
    assert result.verification
    assert_same_results(model, result.model, {"h0": normal(2, 4)})


def test_a_clean_run_costs_one_comparison_and_a_search_about_log2_of_the_steps(monkeypatch):
    loaded, load = [], ReferenceRun.__init__
    monkeypatch.setattr(
        ReferenceRun, "__init__", lambda *given, **more: load(*given, **more) or loaded.append(given[1])
    )

    def whole_models():
        return sum(len(model.graph) > LAYERS for model in loaded)

    pw.optimize(deep_model(), passes=[rounds_otherwise, sub_as_add()])
    assert whole_models() == 2
    loaded.clear()
    pw.optimize(deep_model(), passes=[rounds_otherwise, sub_as_add(13)], on_mismatch="skip")
    assert whole_models() <= math.log2(2 * LAYERS) + 9


def test_an_opaque_pass_is_blamed_whole_with_the_first_value_that_differs():
    def careless(model):
        model.graph.node("/layer.7/Softsign").op_type = "Tanh"

    (culprit,) = mismatch(deep_model(), [sub_as_add(), careless, pw.Pipeline.parse("default")]).culprits
    assert (culprit.step, culprit.node, culprit.value) == ("careless", "/layer.7/Softsign", "t7")


def test_a_rule_that_edits_a_weight_in_place_is_blamed_and_skipped():
    @rule("Sub")
    def meddling(node, op):
        if ".5/" in node.name:
            node.inputs[1].const_value.numpy()[0] += 1
        return op.Add(node.inputs[0], op.Neg(node.inputs[1]))

    model = deep_model()
    weight = model.graph.initializers["w"]
    weight.const_value = ir.tensor(weight.const_value.numpy().copy())
    result = pw.optimize(model, passes=[meddling], on_mismatch="skip")
    assert [culprit.node for culprit in result.skipped] == ["/layer.5/ff/Sub"]
    assert weight.const_value.numpy()[0] == np.float32(0.3)


@pytest.mark.parametrize(
    "build", [lambda x, op: op.NoSuchOp(x), lambda x, op: op.Cast(x, to=7), lambda x, op: op.Add(x)]
)
def test_the_step_that_made_the_model_invalid_is_found(build):
    @rule("Softsign")
    def breaking(node, op):
        return build(node.inputs[0], op) if ".11/" in node.name else None

    (culprit,) = mismatch(deep_model(), [sub_as_add(), breaking]).culprits
    assert (culprit.step, culprit.node) == ("breaking", "/layer.11/Softsign")
    assert "invalid" in culprit.reason


@pytest.mark.parametrize("tail", ["p = Mul(h20, big) y = Sin(p)", "p = Mul(h20, big) r = Round(p) y = Cos(r)"])
def test_a_sensitive_model_is_not_broken_but_a_wrong_rewrite_in_it_is(tail):
    model, inputs = deep_model(tail), {"h0": normal(64, 4)}
    verdict = pw.optimize(model, passes=[rounds_otherwise], inputs=inputs).verification
    assert (verdict.outcome, verdict.sensitive) == ("equal", True)
    assert verdict.largest_difference > 0.01
    (culprit,) = mismatch(model, [rounds_otherwise, sub_as_add(9)], inputs=inputs).culprits
    assert (culprit.step, culprit.node) == ("sub_as_add", "/layer.9/ff/Sub")


def test_a_dropped_epsilon_is_a_fault_however_small():
    @rule("Add")
    def drop_tiny(node, op):
        return node.inputs[0] if abs(op.array(node.inputs[1])) < 1e-8 else None

    model = parse_model("(float[16] x) => (y) <float e = {1e-9}> { r = Relu(x) [guard] s = Add(r, e) y = Log(s) }")
    assert [(each.step, each.node) for each in mismatch(model, [drop_tiny]).culprits] == [("drop_tiny", "guard")]


def test_a_pass_that_keeps_state_blames_nobody():
    calls = []

    def only_once(model):
        if not calls:
            model.graph[-1].op_type = "Abs"
        calls.append(model)

    error = mismatch(deep_model(), [sub_as_add(), only_once], on_mismatch="skip")
    assert (error.culprits, "keep state" in str(error)) == ([], True)
