import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.testing import parse_model
from random_graphs import graphs
from support import as_proto, assert_same_results, command, normal, saved, session

CONSTANTS = """<float[4] w = {1, -2, 3, 4}, float[2] g = {2, -1}, int64[1] last = {-1}, int64[1] one = {1},
    int64[2] pads = {1, 2}, float[1] twice = {2}, int64[2] flat = {-1, 4},
    float[1,2,1,2] grid = {0.1, 0.3, -0.5, 0.9}>"""
NEWER = {
    "Gelu": "y = Gelu(x)",
    "HardSwish and Mish": "a = HardSwish(x) y = Mish(a)",
    "LayerNormalization": "y = LayerNormalization(x, w, w)",
    "RMSNormalization": "y = RMSNormalization(x, w)",
    "GroupNormalization": "y = GroupNormalization<num_groups=1>(x, g, g)",
    "Attention": "y = Attention<is_causal=1>(x, x, x)",
    "Trilu": "y = Trilu(x)",
    "CastLike": "s = Shape(x) c = CastLike(s, x) y = Mul(x, c)",
    "reductions": "a = ReduceMean(x, last) b = ReduceSum<noop_with_empty_axes=1>(x, one) y = Add(a, b)",
    "a part of a shape": """s = Shape<start=1, end=-1>(x) c = Shape<end=1>(x) t = Concat<axis=0>(s, c, last)
        y = Reshape<allowzero=1>(x, t)""",
    "an uneven Split": "a, b = Split<axis=2, num_outputs=2>(x) y = Concat<axis=2>(b, a)",
    "an even Split": "a, b = Split<axis=3, num_outputs=2>(x) y = Sub(b, a)",
    "an inner Softmax": "a = Softmax<axis=1>(x) y = LogSoftmax(a)",
    "Pad": 'y = Pad(x, pads, "", last)',
    "Resize": 'y = Resize<axes=[3], mode="linear">(x, "", twice)',
    "Unsqueeze": "y = Unsqueeze(x, one)",
    "a comparison": "a = Neg(x) c = GreaterOrEqual(x, a) y = Where(c, x, w)",
    "a branch": """m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m)
        y = If<then_branch = t () => (a) { a = Gelu(x) },
               else_branch = e () => (b) { r = ReduceMin(x, last) b = Sub(x, r) }>(c)""",
}


@pytest.mark.parametrize("version", [11, 13, 17])
@pytest.mark.parametrize("body", NEWER.values(), ids=NEWER)
def test_newer_ops_go_down(body, version):
    model = parse_model(f"(float[N,2,3,4] x) => (y) {CONSTANTS} {{ {body} }}", opset=23)
    older = as_proto(pw.optimize(model, opset=version, passes="infer_shapes", verify=False).model)
    assert [each.version for each in older.opset_import] == [version] and older.ir_version <= 8
    onnx.checker.check_model(older, full_check=True)
    assert_same_results(model, older, {"x": normal(2, 2, 3, 4)})


@settings(max_examples=40)
@given(graphs(8), st.integers(11, 17))
def test_any_graph_goes_down(model, version):
    assert_same_results(model, pw.optimize(model, opset=version, verify=False).model, {"x": normal(3, 4)})


@pytest.mark.parametrize(
    ("body", "version", "message"),
    [
        ("[warp] y = GridSample(x, grid)", 13, "the GridSample 'warp' can't go down to opset 13: that has no such op"),
        (
            '[ring] y = Pad<mode="wrap">(x, pads, "", last)',
            18,
            "the Pad 'ring' can't go down to opset 18: it has no mode",
        ),
        ("[mean] y = ReduceMean(x, axes)", 17, "the ReduceMean 'mean' can't go down to opset 17: it computes its axes"),
        ("y = Relu(x)", 9, "must be from 11"),
    ],
)
def test_what_cannot_go_down_is_named(tmp_path, capsys, body, version, message):
    text = f"(float[1,2,3,4] x, int64[1] axes) => (y) {CONSTANTS} {{ {body} }}"
    words = [saved(tmp_path / "m.onnx", text, opset=20), "-o", tmp_path / "out.onnx", "--opset", version]
    printed = command(capsys, "optimize", *words)
    assert printed.status == 2 and message in " ".join(printed.err.split())
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (20, "(float[1,4,6,1] x) => (float[1,4,6,2] y) { y = DFT(x) }"),
        (20, '(float[1,4,6,1] x) => (float[1,4,6,2] y) <int64 axis = {1}> { y = DFT(x, "", axis) }'),
        *(
            (
                22,
                f"""(float[1,4,6,5] x) => (float[1,4,4,3] y) {{
                y = {pool}<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) }}""",
            )
            for pool in ("MaxPool", "AveragePool")
        ),
    ],
)
def test_a_default_or_a_shape_that_changed_keeps_its_meaning(opset, text):
    made = pw.optimize(model := parse_model(text, opset=opset), opset=17).model
    onnx.checker.check_model(as_proto(made), full_check=True)
    assert_same_results(model, made, {"x": normal(*model.graph.inputs[0].shape)})


@pytest.mark.parametrize(
    ("text", "version", "cause"),
    [
        ("(float[1,1,3,3,3] x, float[1,1,1,2,3] at) => (y) { y = GridSample(x, at) }", 19, "rank 4 only"),
        ("(uint8[2,3] x, float[3] scale) => (y) { y = DequantizeLinear(x, scale) }", 12, "one scale"),
    ],
)
def test_what_only_a_newer_definition_allows_is_refused(text, version, cause):
    with pytest.raises(pw.PasswrightError, match=cause):
        pw.optimize(parse_model(text, opset=20), opset=version)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("window", ["Blackman", "Hamming", "Hann"])
def test_a_window_of_any_length_goes_down(window, periodic):
    model = parse_model(f"(int64 n) => (float[?] y) {{ y = {window}Window<periodic={periodic}>(n) }}", opset=17)
    older = pw.optimize(model, opset=12, inputs={"n": np.array(2)}).model
    assert_same_results(model, older, *({"n": np.array(length)} for length in (1, 2, 3, 401)))


def test_relative_attention_from_torch_goes_down_and_takes_any_batch():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.DebertaV2Config(
        **sizes, num_hidden_layers=1, relative_attention=True, pos_att_type=["p2c", "c2p"], initializer_range=0.3
    )
    torch.manual_seed(0)
    encoder, ids = transformers.DebertaV2Model(config).eval(), torch.randint(50, (3, 6))
    exported = torch.onnx.export(encoder, (ids[:1],), input_names=["ids"], verbose=False).model_proto
    edited = pw.optimize(exported, opset=13, dynamic_shapes={"ids": ["N", 6]}).model
    (got,) = session(edited).run(None, {"ids": ids.numpy()})
    np.testing.assert_allclose(got, encoder(ids)[0].detach(), atol=1e-4)
