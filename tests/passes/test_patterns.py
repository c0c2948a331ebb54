"""The pattern language, on both IRs, and the reasons that it gives."""

import gc
import operator

import pytest
import torch

import passwright as pw
from fx.programs import calls, export
from passwright import fx
from passwright.instruments import Why
from passwright.onnx.rewriting.patterns import rule
from passwright.testing import assert_rewrites, parse_model
from support import command, saved

CONSTANTS = "<float one = {1}, float two = {2}, float[3] row = {1, 1, 1}, float[1,1,1] deep = {1}>"


def model(body, outputs="y"):
    return parse_model(f"(float[2,3] a, float[2,3] b) => ({outputs}) {CONSTANTS} {{ {body} }}")


def matched(pattern, body, outputs="y"):
    """The names of what `x` matched."""
    seen = []

    @rule(pattern)
    def look(node, op, x):
        seen.append(getattr(x, "name", x))

    pw.Pipeline([look])(model(body, outputs))
    return seen


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        ("Add(Neg(x), _)", "n = Neg(a) y = Add(b, n)", ["a"]),
        ("Sub(Neg(x), _)", "n = Neg(a) y = Sub(b, n)", []),
        ("Add(x, _)", "y = Add(a, b)", ["a", "b"]),
        ("Sub(x, x)", "y = Sub(a, b)", []),
        ("Mul(x, 2)", "y = Mul(two, a)", ["a"]),
        ("Mul(x, 2)", "y = Mul(one, a)", []),
        ("Mul(x, 1)", "y = Mul(a, deep)", []),
        ("Mul(_, x := number)", "y = Mul(two, a)", [2.0]),
        ("Mul(_, x := number)", "y = Mul(a, row)", []),
        ("Mul(_, x := constant)", "y = Mul(a, row)", ["row"]),
        ("Relu(Neg(x) | Abs(x))", "n = Abs(a) y = Relu(n)", ["a"]),
        ("Relu((Neg | Abs)(x))", "n = Sin(a) y = Relu(n)", []),
        ("Relu(optional(Neg(Abs(x))))", "n = Abs(a) y = Relu(n)", ["a"]),
        ("Relu(optional(Neg(Abs(x))))", "n = Abs(a) m = Neg(n) y = Relu(m)", ["a"]),
        ("Relu(optional(Mul(_, x := number)))", "y = Relu(a)", [None]),
        ("Relu(Neg(x))", "n = Neg(a) r = Relu(n) y = Add(r, n)", []),
        ("Relu(shared(Neg(x)))", "n = Neg(a) r = Relu(n) y = Add(r, n)", ["a"]),
        ("Sub(Neg(x), _)", "n = Neg(a) y = Sub(n, n)", []),
        ("Sub(n := Neg(x), Relu(n))", "n = Neg(a) r = Relu(n) y = Sub(n, r)", ["a"]),
        ("Sum(x)", "y = Sum(a, b)", []),
        ("Sum(x, ...)", "y = Sum(a, b)", ["a"]),
        ("LeakyRelu(x, alpha=0.01)", "y = LeakyRelu(a)", ["a"]),
        ("LeakyRelu(x, alpha=0.01)", "y = LeakyRelu<alpha=0.2>(a)", []),
        ("Sub(Split(x)[1], Split(x)[0])", "p, q = Split<num_outputs=2>(a) y = Sub(q, p)", ["a"]),
        ("Sub(Split(x)[1], Split(x)[0])", "p, q = Split<num_outputs=2>(a) y = Sub(p, q)", []),
    ],
)
def test_what_matches(pattern, body, expected):
    assert matched(pattern, body) == expected


def test_an_output_of_the_graph_is_another_user():
    assert matched("Relu(Neg(x))", "n = Neg(a) y = Relu(n)", outputs="y, n") == []


@rule("Relu(x), Neg(Abs(x))")
def both_at_once(node, op, x):
    return op.Max(x, 0), op.Min(x, op.Mul(x, -1))


@pytest.mark.parametrize("order", ["r = Relu(a) s = Abs(a) n = Neg(s)", "s = Abs(a) n = Neg(s) t = Sin(n) r = Relu(a)"])
def test_several_outputs_are_replaced_together(order):
    result = pw.optimize(model(order, "r, n, t" if "Sin" in order else "r, n"), passes=[both_at_once])
    assert result.verification
    assert {node.op_type for node in result.model.graph} - {"Sin"} == {"Max", "Min", "Mul"}


def test_an_inner_output_stays_for_a_user_that_comes_before_the_root():
    @rule("Relu(total := Add(x, y)), total")
    def renew(node, op, x, y):
        return op.Max(op.Sum(x, y), 0), op.Sum(x, y)

    assert_rewrites(renew, model("t = Add(a, b) y = Relu(t) z = Sin(t)", "y, z"), ["Sum", "Max", "Sum", "Sin"])
    assert_rewrites(
        renew, model("t = Add(a, b) z = Sin(t) y = Relu(t)", "y, z, t"), ["Add", "Sin", "Sum", "Max", "Sum"]
    )


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("Add(x,", "cannot read"),
        ("Add(x, y + 1)", "y \\+ 1 is no op"),
        ("(x)", "must start with an op"),
        ("Neg(y)", "takes 'x'"),
    ],
)
def test_a_bad_pattern_is_refused_where_it_is_written(pattern, message):
    with pytest.raises(pw.InputError, match=message):
        rule(pattern)(lambda node, op, x: None)


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("g = Sigmoid(a) y = Mul(a, g)", "y", "the Sigmoid 'g' does not match `HardSigmoid(x, beta=0.5)`"),
        ("g = HardSigmoid<beta=0.1>(a) y = Mul(a, g)", "y", "the HardSigmoid 'g' has another beta"),
        ("g = HardSigmoid(b) y = Mul(a, g)", "y", "the input 'b' is not the value that `x` matched before"),
        ("g = HardSigmoid(a) y = Mul(a, g)", "y, g", "the HardSigmoid 'g' is also used outside the pattern"),
        ("g = HardSigmoid(a) y = Mul(a, g)", "y", "stopped at the condition `_is(attribute(gate, 'alpha'"),
    ],
)
def test_why_names_the_part_or_the_condition_that_failed(body, outputs, reason):
    pw.optimize(model(body, outputs), instruments=[why := Why("fuse_hard_swish")], verify=False)
    assert reason in why.reasons["y"]


def test_why_covers_plain_rules_lowerings_and_the_backend(tmp_path, capsys):
    path = saved(
        tmp_path / "in.onnx", "(float[2] a, int64[1] s) => (y) { r = Relu(a) n = Neg(r) t = Reshape(n, s) y = Relu(t) }"
    )
    (table := tmp_path / "npu.txt").write_text("Relu Reshape")
    words = (
        "optimize",
        path,
        "-o",
        tmp_path / "out.onnx",
        "-b",
        table,
        "--no-verify",
        "--why",
        "constant_reshape_target,neg_as_mul",
    )
    assert command(capsys, *words, "--json").json["why"] == {
        "constant_reshape_target": {"t": "it needs the contents of 's', which only running tells"},
        "neg_as_mul": {"n": "the backend refuses the Mul that it makes"},
    }
    assert "n: the backend refuses" in command(capsys, *words).out
    assert "did you mean 'fuse_gelu'" in command(capsys, *words, "--why", "fuse_gleu").err


@fx.rule("div(a, sqrt(add(b, eps := number)))")
def by_rsqrt(node, op, a, b, eps):
    return op.mul(a, op.rsqrt(op.add(b, eps)))


def test_the_same_language_serves_pytorch():
    x = torch.rand(2, 3)
    result = pw.optimize(export(lambda x: x / (x.exp() + 0.5).sqrt(), x), passes=[by_rsqrt])
    assert result.verification and "rsqrt" in calls(result.model)

    pw.optimize(
        export(lambda x: (x / (root := (x + 0.5).sqrt()), root), x),
        passes=[by_rsqrt],
        instruments=[why := Why("by_rsqrt")],
    )
    assert why.reasons == {"div": "the aten.sqrt.default 'sqrt' is also used outside the pattern"}


def test_several_outputs_in_pytorch():
    @fx.rule("amin(x, ..., dim=[1]), amax(x, ..., dim=[1])")
    def extremes(node, op, x):
        both = op.aminmax(x, dim=1)
        return op(operator.getitem, both, 0), op(operator.getitem, both, 1)

    result = pw.optimize(export(lambda x: x.amax(1).sin() - x.amin(1), torch.rand(2, 3)), passes=[extremes])
    assert result.verification
    assert [name for name in calls(result.model) if name != "getitem"] == ["aminmax", "sin", "sub"]


def test_the_garbage_collector_runs_while_a_rule_does():
    states = []

    @rule("Neg")
    def look(node, op):
        states.append((gc.isenabled(), gc.get_threshold()[:2]))

    before = gc.get_threshold()
    pw.Pipeline([look])(model("y = Neg(a)"))
    assert states == [(True, before[:2])]
    assert gc.get_threshold() == before


def test_a_named_optional_op_is_none_where_it_is_absent():
    for pattern in ("Relu(x := optional(Abs(_)))", "Relu(optional(x := Abs(_)))"):
        assert matched(pattern, "n = Neg(a) y = Relu(n)") == [None]
        assert matched(pattern, "[abs] n = Abs(a) y = Relu(n)")[0] == "abs"


def test_matches_that_can_not_be_replaced_are_passed_over():
    assert matched("Mul(x, _), Mul(x, _)", "y = Mul(a, b)") == []
    second = rule("Split(x)[1]")(lambda node, op, x: op.Slice(x, [1], [2]))
    assert not pw.optimize(model("p, q = Split<num_outputs=2>(a)", "p, q"), passes=[second]).changed
    assert pw.optimize(model("p, q = Split<num_outputs=2>(a)", "q"), passes=[second]).changed
    dependent = rule("Add(x, u), Mul(x, v)")(lambda node, op, x, u, v: (op.Sum(x, u), op.Div(x, op.Reciprocal(v))))
    assert pw.optimize(model("s = Add(a, b) y = Mul(a, s)"), passes=[dependent]).verification


@pytest.mark.parametrize(("index", "name"), [(0, "amax"), (1, "argmax")])
def test_one_result_of_a_pytorch_call(index, name):
    single = fx.rule(f"max(x, dim=1)[{index}]")(lambda node, op, x: getattr(op, name)(x, 1 if index else [1]))
    result = pw.optimize(export(lambda x: x.max(1)[index], torch.rand(4, 3)), passes=[single])
    assert result.verification and list(calls(result.model)) == [name]


def test_a_keyword_argument_that_the_pattern_does_not_name_stops_the_match():
    floored = export(lambda x: torch.div(x, (x + 0.5).sqrt(), rounding_mode="floor"), torch.rand(3))
    assert not pw.optimize(floored, passes=[by_rsqrt]).changed
