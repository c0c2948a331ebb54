import itertools
from dataclasses import dataclass

import onnx_ir as ir
import onnx_ir.passes.common as upstream
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.instruments import Audit, Checks, Diffs, Instrument, NodeCounts, Timing
from passwright.onnx.rewriting.patterns import rule
from passwright.testing import parse_model
from support import as_proto, op_types

CHAIN = "(float[3] x) => (y) { a = Relu(x) b = Relu(a) unused = Neg(x) c = Identity(b) y = Tanh(c) }"


def appending(name, **declared):
    return pw.make_pass(name=name, **declared)(lambda items: items.append(name))


@dataclass(frozen=True)
class Append(pw.Pass):
    item: str = "x"
    times: int = 1

    def run(self, model):
        model += [self.item] * self.times
        return self.times > 0


@rule("Relu")
def relu_of_relu(node, op):
    inner = node.inputs[0].producer()
    return inner.outputs[0] if inner and inner.op_type == "Relu" else None


@pytest.mark.parametrize(
    ("function", "model", "changed"),
    [
        (lambda items: None, [1], False),
        (lambda items: items.append(2), [1, 2], True),
        (lambda items: [*items, 2], [1, 2], True),
        (lambda items: list(items), [1], False),
        (lambda items: ([3], True), [3], True),
        (lambda items: False, [1], False),
    ],
)
def test_a_function_may_report_in_any_way(function, model, changed):
    original = [1]
    result = pw.Pipeline([function])(original)
    assert (result.model, result.changed, original) == (model, changed, [1])


def test_in_place_work_is_on_request():
    model, proto = parse_model(CHAIN), as_proto(parse_model(CHAIN))
    assert pw.Pipeline([relu_of_relu])(model, in_place=True).model is model
    assert pw.Pipeline([relu_of_relu])(proto, in_place=True).model is proto
    assert op_types(model) == op_types(proto) == ["Relu", "Neg", "Identity", "Tanh"]


@pytest.mark.parametrize("verify", [True, False])
def test_optimize_in_place(verify):
    model = parse_model(CHAIN)
    assert pw.optimize(model, verify=verify, in_place=True).model is model
    assert op_types(model) == ["Relu", "Tanh"]


def test_a_model_comes_back_as_the_kind_that_went_in(tmp_path):
    proto = as_proto(parse_model(CHAIN))
    onnx.save(proto, tmp_path / "m.onnx")
    before = proto.SerializeToString()
    assert isinstance(pw.optimize(proto).model, onnx.ModelProto)
    assert isinstance(pw.optimize(tmp_path / "m.onnx").model, ir.Model)
    assert proto.SerializeToString() == before


def test_onnx_ir_passes_drop_in():
    passes = [relu_of_relu, upstream.RemoveUnusedNodesPass(), upstream.IdentityEliminationPass()]
    result = pw.Pipeline(passes)(parse_model(CHAIN), instruments=[Checks(), Audit()])
    assert op_types(result.model) == ["Relu", "Tanh"]
    assert [(step.name, step.node) for step in result.trace][:2] == [("relu_of_relu", None), ("relu_of_relu", "b")]


def test_repeats():
    assert pw.Repeat([Append()], times=3)([]).model == ["x"] * 3
    assert pw.RepeatWhile([Append()], condition=lambda items: len(items) < 4)([]).model == ["x"] * 4
    capped = pw.RepeatWhile([Append()], condition=lambda items: True, limit=2)([])
    assert (capped.model, len(capped.notes)) == (["x"] * 2, 1)


@pytest.mark.parametrize("claim", [True, False])
def test_a_fixed_point_does_not_rest_on_what_passes_claim(claim):
    def shorten(items):
        del items[-1:]
        return claim

    result = pw.UntilStable([shorten])([1, 2, 3])
    assert (result.model, len(result.trace), result.notes) == ([], 4, [])


def test_passes_that_undo_each_other_are_named():
    def push(items):
        items.append(1)

    def pop(items):
        items.pop()

    with pytest.raises(pw.UnstableError, match="'push' and 'pop' undo each other"):
        pw.UntilStable([push, Append(times=0), pop])([])


def test_rules_that_undo_each_other_are_named():
    @rule("Relu")
    def to_max(node, op):
        return op.Max(node.inputs[0], 0)

    @rule("Max")
    def to_relu(node, op):
        return op.Relu(node.inputs[0])

    with pytest.raises(pw.UnstableError, match="'to_max' and 'to_relu' undo each other"):
        pw.Pipeline([to_max, to_relu])(parse_model(CHAIN))


def test_editing_reaches_nested_pipelines_but_not_their_other_owners():
    inner = pw.Pipeline([appending("a"), appending("b")], name="inner")
    outer = pw.Pipeline([inner, appending("a")]).replace("b", appending("c")).add(appending("d"), before="a")
    assert outer([]).model == list("dacda")
    assert outer.remove("inner").add(appending("e"))([]).model == list("dae")
    assert inner([]).model == list("ab")
    with pytest.raises(pw.InputError, match="did you mean 'inner'"):
        pw.Pipeline([inner]).remove("iner")


def test_order_is_validated_or_solved():
    a, b, c = appending("a", after="b"), appending("b"), appending("c", needs="a")
    with pytest.raises(pw.OrderError, match="'b' must run before 'a'"):
        pw.Pipeline([a, b])([])
    with pytest.raises(pw.OrderError, match="'c' needs 'a', which is not in the pipeline"):
        pw.Pipeline([c])([])
    assert pw.Pipeline([c, a, a, b, b]).ordered()([]).model == list("bbaca")
    assert pw.Pipeline([pw.Pipeline([c]), b, pw.Pipeline([a])]).ordered()([]).model == list("bac")


def test_a_cycle_is_shown_as_one():
    passes = [appending("a", before="b"), appending("b", before="c"), appending("c", before="a")]
    with pytest.raises(pw.OrderError, match="cycle: a -> b -> c -> a"):
        pw.Pipeline(passes).ordered()


@given(
    st.lists(st.sampled_from("abcde"), max_size=7), st.sets(st.sampled_from(list(itertools.combinations("abcde", 2))))
)
def test_a_solved_order_meets_its_constraints_and_moves_nothing_needlessly(names, constraints):
    pipeline = pw.Pipeline(appending(name, before=[b for a, b in constraints if a == name]) for name in names)
    order = pipeline.ordered()([]).model

    def is_valid(sequence):
        return not any((later, earlier) in constraints for earlier, later in itertools.combinations(sequence, 2))

    assert sorted(order) == sorted(names)
    assert is_valid(order)
    assert order == names or not is_valid(names)


def test_a_failure_says_where_and_keeps_its_cause():
    def broken(items):
        raise KeyError("gone")

    with pytest.raises(pw.PassError) as caught:
        pw.Pipeline([appending("first"), pw.Repeat([appending("second"), broken], times=2, name="loop")])([])
    error = caught.value
    assert (error.name, error.path, error.earlier) == ("broken", ("pipeline", "loop"), ("first", "second"))
    assert isinstance(error.__cause__, KeyError)
    assert "'broken' (in pipeline > loop; after first, second) failed: KeyError: 'gone'" in str(error)


def test_a_rule_that_raises_is_named_with_its_node():
    @rule("Tanh")
    def careless(node, op):
        return node.inputs[5]

    with pytest.raises(pw.PassError, match=r"'careless' .* failed on the node 'y': IndexError"):
        pw.Pipeline([relu_of_relu, careless])(parse_model(CHAIN))


def test_requires_sees_the_input_and_ensures_the_output():
    seen = []
    grow = pw.make_pass(requires=lambda items: seen.append(len(items)), ensures=lambda items: len(items) < 3)
    with pytest.raises(pw.PassError, match="not what it ensures"):
        pw.Repeat([grow(lambda items: [*items, 0])], times=5)([])
    assert seen == [0, 1, 2]


def test_a_pass_must_work_in_place_if_it_says_so():
    with pytest.raises(pw.PassError, match="says that it works in place"):
        pw.Pipeline([pw.make_pass(in_place=True)(lambda items: [*items, 1])])([])


def test_checks_add_up_and_catch_an_invalid_model():
    def dangle(model):
        model.graph.remove(model.graph[0])

    calls = []
    checks = [Checks(lambda model: calls.append("a")), Checks(lambda model: calls.append("b"))]
    pw.Pipeline([relu_of_relu])(parse_model(CHAIN), instruments=checks)
    assert sorted(calls) == list("aabb")
    with pytest.raises(pw.PassError, match=r"'dangle' .* reads 'a', which nothing defines"):
        pw.Pipeline([dangle])(parse_model(CHAIN), instruments=[Checks()])


def test_the_audit_catches_both_lies_and_a_weight_edited_in_place():
    def quiet(model):
        model.graph.initializers["w"].const_value.numpy()[0] = 7
        return False

    model = parse_model("(float[2] x) => (y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    weight = model.graph.initializers["w"]
    weight.const_value = ir.tensor(weight.const_value.numpy().copy())
    with pytest.raises(pw.PassError, match="changed the model but reported no change"):
        pw.Pipeline([quiet])(model, instruments=[Audit()])
    with pytest.raises(pw.PassError, match="reported a change but made none"):
        pw.Pipeline([lambda model: True])(model, instruments=[Audit()])
    assert weight.const_value.numpy().tolist() == [1, 2]


def test_instruments_record_each_pass():
    timing, counts, diffs = Timing(), NodeCounts(), Diffs()
    pipeline = pw.Pipeline.parse("dead_code, dead_code, drop_identity")
    pipeline(parse_model(CHAIN), instruments=[timing, counts, diffs])
    assert [step.name for step, _ in timing.records] == ["dead_code", "dead_code", "drop_identity"]
    assert [record[1:] for record in counts.records] == [(5, 4), (4, 4), (4, 3)]
    assert [step.name for step, _ in diffs.records] == ["dead_code", "drop_identity"]
    assert "-  unused = Neg(x)" in diffs.records[0][1]


def test_a_vetoed_rewrite_leaves_no_trace():
    @rule("Tanh")
    def doubled(node, op):
        return op.Add(node.inputs[0], node.inputs[0])

    class Veto(Instrument):
        def allow(self, step):
            return step.node is None

    result = pw.Pipeline([doubled])(parse_model(CHAIN), instruments=[Veto()])
    assert not result.changed
    assert len(result.model.graph[-1].inputs[0].uses()) == 1
