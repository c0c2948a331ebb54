import numpy as np
import pytest

import passwright as pw
from passwright.testing import parse_model
from support import as_proto, command, normal, run, saved


def declared(values):
    return [[dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values]


def assert_right_row_by_row(original, edited, x, rows=1):
    expected = np.concatenate([run(original, {"x": x[at : at + rows]})[0] for at in range(0, len(x), rows)])
    np.testing.assert_allclose(run(edited, {"x": x})[0], expected, rtol=1e-5, atol=1e-6)


PINNED = {
    "heads in the batch, with relative positions": """<int64[3] s = {2, 4, 3}, int64[3] t = {1, 4, 2},
        float[2,3,2] p = {1, 2, 3, 4, 5, 6, 0, -1, 2, 7, 1, 3}, int64[2,4,1] i = {0, 1, 1, 0, 1, 1, 0, 0}> {
        h = Reshape(x, s) m = MatMul(h, p) g = GatherElements<axis=2>(m, i) y = Reshape(g, t) }""",
    "a flat head": "<int64[2] s = {1, -1}> { y = Reshape(x, s) }",
    "merged rows": """<int64[2] s = {4, 6}, int64[4] t = {1, 4, 2, 3}> {
        a = Reshape(x, s) b = Softmax(a) y = Reshape(b, t) }""",
    "time first": """<int64[2] s = {4, 6}, int64[3] t = {4, 1, 6}> { p = Transpose<perm=[1,0,2]>(x) a = Reshape(p, s)
        b = Softmax(a) c = Reshape(b, t) y = Transpose<perm=[1,0,2]>(c) }""",
    "heads merged with the batch": """<int64[3] s = {4, 2, 3}, int64[2] f = {4, 6}, int64[3] t = {4, 1, 6}> {
        p = Transpose<perm=[1,0,2]>(x) a = Reshape(p, s) b = Softmax(a) c = Reshape(b, f) d = Softmax(c)
        e = Reshape(d, t) y = Transpose<perm=[1,0,2]>(e) }""",
    "a class token": "<float[1,1,6] c = {1, 2, 3, 4, 5, 6}> { y = Concat<axis=1>(c, x) }",
    "a squeezed batch": """<int64[1] z = {0}, int64[3] t = {1, 2, 12}> {
        a = Squeeze(x, z) b = Softmax(a) y = Reshape(b, t) }""",
    "a slice of all": "<int64[2] s = {0, 1}, int64[2] e = {1, 3}> { y = Slice(x, s, e) }",
    "a partly computed target": """<int64[1] one = {1}, int64[1] rest = {-1}> { n = Shape<start=2>(x)
        s = Concat<axis=0>(one, n, rest) y = Reshape(x, s) }""",
    "a resize": '<int64[3] s = {1, 4, 12}> { y = Resize(x, "", "", s) }',
    "indices of all": "<int64[1,4,2] i = {0, 0, 0, 1, 0, 2, 0, 3}> { y = GatherND(x, i) }",
    "a recurrence": """<float[1,1,6] w = {1, 2, 3, -1, -2, -3}, float[1,1,1] r = {0.5}, float[1,1,1] h = {0.2}> {
        p = Transpose<perm=[1,0,2]>(x)
        a, b = RNN<hidden_size=1>(p, w, r, "", "", h) y = Transpose<perm=[1,0,2]>(b) }""",
}


@pytest.mark.parametrize("body", PINNED.values(), ids=PINNED)
def test_a_batch_of_one_becomes_dynamic_or_another_size(body):
    model = parse_model(f"(float[1,4,6] x) => (y) {body}")
    dynamic = pw.optimize(model, dynamic_shapes={"x": ["N", 4, 6]})
    assert dynamic.verification and declared(as_proto(dynamic.model).graph.output)[0][0] == "N"
    for batch in (1, 3):
        assert_right_row_by_row(model, dynamic.model, normal(batch, 4, 6))
    assert_right_row_by_row(model, pw.optimize(model, fix_shapes={"x": [5, 4, 6]}).model, normal(5, 4, 6))


def test_a_batch_of_two_with_repeated_constants():
    model = parse_model("""(float[2,2,2] x) => (y) <float[1,1,2] c = {1, 2}, int64[3] e = {2, 1, 2},
        float[2,1,1] k = {3, 3}, int64[2] s = {2, 6}> {
        t = Expand(c, e) a = Concat<axis=1>(t, x) b = Mul(a, k) y = Reshape(b, s) }""")
    assert_right_row_by_row(model, pw.optimize(model, dynamic_shapes={"x": ["N", 2, 2]}).model, normal(6, 2, 2), rows=2)


def test_several_dimensions_become_dynamic_at_once(tmp_path, capsys):
    body = "<int64[2] s = {4, 6}, int64[4] t = {1, 4, 2, 3}> { a = Reshape(x, s) b = Relu(a) y = Reshape(b, t) }"
    model, out = saved(tmp_path / "m.onnx", f"(float[1,4,6] x) => (y) {body}"), tmp_path / "out.onnx"
    words = ["optimize", model, "-o", out, "--dynamic", "x = [batch, max_length, 6]"]
    refused = command(capsys, *words)
    assert (refused.status, out.exists(), "--unchecked-edits" in refused.out) == (3, False, True)
    assert command(capsys, *words, "--unchecked-edits").status == 0
    x = normal(3, 5, 6)
    np.testing.assert_array_equal(run(out, {"x": x})[0], np.maximum(x, 0).reshape(3, 5, 2, 3))


@pytest.mark.parametrize(
    ("flag", "shape", "node"),
    [
        ("--dynamic", "x=1,S,2", "the Add 'placed'"),
        ("--fix-shape", "x=1,5,2", "the Add 'placed'"),
        ("--fix-shape", "x=1,3,4", "'mix'"),
    ],
)
def test_an_edit_that_cannot_be_made_names_the_node(tmp_path, capsys, flag, shape, node):
    text = """(float[1,3,2] x) => (y) <float[3,1] table = {1, 2, 3}, float[2] w = {1, 2}> {
        [placed] a = Add(x, table) [mix] y = LayerNormalization(a, w) }"""
    printed = command(capsys, "optimize", saved(tmp_path / "m.onnx", text), "-o", tmp_path / "out.onnx", flag, shape)
    assert printed.status == 2 and node.strip("'") in printed.err
    assert not (tmp_path / "out.onnx").exists()


def test_one_token_becomes_many_and_the_verdict_admits_that_nothing_could_be_compared():
    model = parse_model("""(float[1,1,6] x) => (y) <int64[2] f = {1, 6}, int64[4] s = {1, 1, 2, 3}> {
        a = Reshape(x, f) b = Softmax(a) y = Reshape(b, s) }""")
    for edit in ({"dynamic_shapes": {"x": [1, "L", 6]}}, {"fix_shapes": {"x": [1, 7, 6]}}):
        result = pw.optimize(model, **edit, unchecked_edits=True)
        assert run(result.model, {"x": normal(1, 7, 6)})[0].shape == (1, 7, 2, 3)
        assert result.verification.outcome == "inconclusive" and "no answer there" in result.verification.reason


def test_a_size_that_is_no_multiple_stays_in_a_resize():
    model = parse_model('(float[1,1,8] x) => (y) <int64[3] s = {1, 1, 4}> { y = Resize(x, "", "", s) }')
    assert run(
        pw.optimize(model, dynamic_shapes={"x": ["N", 1, "W"]}, unchecked_edits=True).model, {"x": normal(2, 1, 12)}
    )[0].shape == (
        2,
        1,
        4,
    )


def test_rows_that_affect_each_other_leave_the_result_unverified():
    model = parse_model("(float[1,4] x) => (y) { m = ReduceMax(x) y = Sub(x, m) }")
    verdict = pw.optimize(model, dynamic_shapes={"x": ["N", 4]}, unchecked_edits=True).verification
    assert verdict.outcome == "inconclusive" and "rows of a batch affect each other" in verdict.reason
    with pytest.raises(pw.InconclusiveError):
        pw.optimize(model, dynamic_shapes={"x": ["N", 4]})


def test_a_dimension_is_fixed_by_name_everywhere(tmp_path, capsys):
    text = "(float[batch,S] x, float[batch,1] z) => (float[batch,S] y) { s = Shape(x) e = Expand(z, s) y = Add(x, e) }"
    model, out = saved(tmp_path / "m.onnx", text), tmp_path / "out.onnx"
    assert command(capsys, "optimize", model, "-o", out, "--dim", "batch=2").status == 0
    graph = as_proto(pw.load(out)).graph
    assert declared([*graph.input, *graph.output]) == [[2, "S"], [2, 1], [2, "S"]]
    for wrong, message in (("bach=2", "did you mean 'batch'"), ("batch", "NAME=SIZE"), ("S=1,S=2", "two values")):
        assert message in command(capsys, "optimize", model, "-o", out, "--dim", wrong).err
