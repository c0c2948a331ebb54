"""Attention as torch's exporters write it, fused into the standard ops and into onnxruntime's own."""

import functools

import numpy as np
import pytest
import torch
import transformers

import passwright as pw
from passwright.backends import OnnxRuntime
from passwright.testing import parse_model
from support import NNAPI_OPS, assert_same_results, command, normal, op_types, saved

MASKS = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0, 0, 0, 0, 0, 0]])
"""No padding, on the left, scattered, and a row that is all padding."""
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 50}


class Step(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, mask, *past):
        if not past:
            extra = {"decoder_input_ids": ids % 7} if self.inner.config.is_encoder_decoder else {}
            return self.inner(ids, mask, **extra)[0]
        (cache := transformers.DynamicCache()).update(*past, 0)
        return (
            self.inner(ids, mask, past_key_values=cache, use_cache=True)[0],
            cache.layers[0].keys,
            cache.layers[0].values,
        )


@functools.cache
def exported(kind, implementation):
    torch.manual_seed(0)
    options = {"llama": {"num_key_value_heads": 2}, "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1}}.get(
        kind, {}
    )
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options, use_cache=False, initializer_range=0.3)
    inner = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    feed = {"ids": torch.randint(1, 50, (4, 6)), "mask": torch.from_numpy(MASKS)}
    free = torch.export.Dim.DYNAMIC
    shapes = [{0: free, 1: free}] * 2
    if kind == "llama":
        feed |= {"ids": feed["ids"][:, 4:].clone(), "key": torch.randn(4, 2, 4, 8), "value": torch.randn(4, 2, 4, 8)}
        shapes.append(({0: free, 2: free},) * 2)
    program = torch.onnx.export(
        Step(inner).eval(), tuple(feed.values()), input_names=list(feed), dynamic_shapes=tuple(shapes), verbose=False
    )
    return program.model_proto, {name: each.numpy() for name, each in feed.items()}


MODELS = pytest.mark.parametrize(
    ("kind", "implementation", "count"),
    [("bert", "sdpa", 1), ("llama", "sdpa", 1), ("llama", "eager", 1), ("t5", "eager", 3)],
)


@MODELS
def test_standard_and_native_attention_are_right_for_any_padding(kind, implementation, count):
    model, feed = exported(kind, implementation)
    result = pw.optimize(model, opset=23, non_empty=True)
    made = op_types(result.model)
    assert (made.count("Attention"), made.count("RotaryEmbedding")) == (count, 2 * (kind == "llama"))
    assert result.verification
    assert_same_results(model, result.model, feed)

    rules = [rule for rules in OnnxRuntime().native_fusions().values() for rule in rules]
    result = pw.optimize(pw.optimize(model, verify=False).model, passes=rules, inputs=feed)
    assert op_types(result.model).count("MultiHeadAttention") == count
    assert_same_results(model, result.model, feed)


def test_native_ops_are_made_only_on_request_and_each_kind_is_timed():
    model, feed = exported("llama", "sdpa")
    assert not any(node.domain for node in pw.optimize(model, backend="onnxruntime", inputs=feed).model.graph.node)
    result = pw.optimize(model, backend="onnxruntime", native_ops=True, inputs=feed)
    (note,) = (note for note in result.notes if "fusion of attention" in note)
    assert note.startswith("kept") == ("MultiHeadAttention" in op_types(result.model))
    assert result.verification


def test_a_fusion_that_loses_is_left_out():
    class Slowing(OnnxRuntime):
        def native_fusions(self):
            @pw.onnx.rule("Relu")
            def by_a_detour(node, op):
                return op.Max(op.MatMul(node.inputs[0], np.eye(512, dtype=np.float32)), 0)

            return {"detours": [by_a_detour]}

    model = parse_model("(float[64,512] x) => (y) { y = Relu(x) }")
    result = pw.optimize(model, backend=Slowing(), native_ops=True)
    assert op_types(result.model) == ["Relu"] and "left out the fusion of detours" in result.notes[0]


@pytest.mark.parametrize(("batch", "fused"), [(1, "GroupQueryAttention"), (2, "MultiHeadAttention")])
@pytest.mark.parametrize("bias_heads", [1, 4])
def test_grouped_heads_with_a_cache_and_a_bias(batch, fused, bias_heads):
    shapes = {"q": (4, 3, 8), "k": (2, 3, 8), "v": (2, 3, 8), "pk": (2, 2, 8), "pv": (2, 2, 8), "m": (bias_heads, 3, 5)}
    declared = ", ".join(f"float{[batch, *shape]} {name}" for name, shape in shapes.items())
    model = parse_model(f"""({declared}) => (y, ck, cv) <int64[4] i = {{0, 0, 1, 1}}> {{
        ck = Concat<axis=2>(pk, k) cv = Concat<axis=2>(pv, v) rk = Gather<axis=1>(ck, i) rv = Gather<axis=1>(cv, i)
        t = Transpose<perm=[0,1,3,2]>(rk) s = MatMul(q, t) b = Add(s, m) p = Softmax(b) y = MatMul(p, rv) }}""")
    result = pw.optimize(model, passes=OnnxRuntime().native_fusions()["attention"])
    assert result.verification and fused in op_types(result.model) and "Gather" not in op_types(result.model)


@pytest.mark.parametrize("words", [[], ["-b", NNAPI_OPS]])
def test_native_ops_need_a_runtime(tmp_path, capsys, words):
    model = saved(tmp_path / "m.onnx", "(float[2] x) => (y) { y = Relu(x) }")
    printed = command(capsys, "optimize", model, "-o", tmp_path / "out.onnx", "--native-ops", *words)
    assert printed.status == 2 and "one backend that runs it" in printed.err


def by_hand(masking):
    return parse_model(
        f"""(float[N,2,3,4] x, bool[N,1,3,3] seen, bool[N,1,3,3] also) => (y)
        <float zero = {{0}}, float low = {{-10000}}, float less = {{-1}}> {{
        minus = Div(less, zero) t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) {masking}
        p = Softmax(m) y = MatMul(p, x) }}""",
        opset=23,
    )


def test_a_row_that_minus_infinity_closes_stays_nan_at_any_batch():
    result = pw.optimize(model := by_hand("m = Where(seen, s, minus)"), non_empty=True)
    assert result.verification and "Attention" in op_types(result.model)
    seen = np.tile(np.tri(3, k=-1, dtype=bool), (2, 1, 1, 1))
    assert_same_results(model, result.model, {"x": normal(2, 2, 3, 4), "seen": seen, "also": seen})


def test_by_default_attention_is_fused_only_where_no_size_can_be_0():
    model = by_hand("m = Where(seen, s, minus)")
    feed = {"x": normal(0, 2, 3, 4), "seen": np.ones((0, 1, 3, 3), bool), "also": np.ones((0, 1, 3, 3), bool)}
    assert_same_results(model, pw.optimize(model).model, feed)
    assert "Attention" in op_types(pw.optimize(model, dims={"N": 2}).model)


def test_unused_keys_that_a_where_hides_may_be_nan():
    model = parse_model(
        """(float[1,2,3,4] q, float[1,2,3,4] k, float[1,2,3,4] v, bool[1,1,3,3] seen) => (y) <float low = {-inf}> {
        t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) m = Where(seen, s, low) p = Softmax(m) y = MatMul(p, v) }""",
        opset=23,
    )
    feed = {name: normal(1, 2, 3, 4) for name in "qkv"} | {"seen": np.tile([True, True, False], (1, 1, 3, 1))}
    feed["k"][:, :, 2] = np.nan
    assert_same_results(model, pw.optimize(model).model, feed)


def test_multi_query_attention_raises_no_false_alarm():
    repeated = """{0}1 = Unsqueeze({0}, two) {0}2 = Expand({0}1, times) {0}b = Shape<end=1>({0})
        {0}r = Shape<start=2>({0}) {0}s = Concat<axis=0>({0}b, four, {0}r) {0}3 = Reshape({0}2, {0}s)"""
    model = parse_model(f"""(float[B,4,S,16] q, float[B,1,T,16] k, float[B,1,T,16] v, float[B,1,S,T] m) => (y)
        <int64[1] two = {{2}}, int64[5] times = {{1,1,4,1,1}}, int64[1] four = {{4}}> {{ {repeated.format("k")}
        {repeated.format("v")} t = Transpose<perm=[0,1,3,2]>(k3) z = MatMul(q, t) s = Add(z, m) p = Softmax(s)
        o = MatMul(p, v3) y = Relu(o) }}""")
    assert pw.optimize(model).verification


def test_two_masks_never_fail_the_run():
    assert pw.optimize(
        by_hand("a = Where(seen, zero, low) b = Where(also, zero, low) h = Add(s, a) m = Add(h, b)")
    ).verification
