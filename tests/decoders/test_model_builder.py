"""What onnxruntime's model builder and its kin put around attention, in a static cache."""

import functools

import numpy as np
import pytest

import passwright as pw
from decoders.tiny_decoders import (
    HEADS,
    TOKENS,
    feed_of,
    from_text,
    grouped,
    interface,
    logits_by_hand,
    long_rope,
    worst_step,
)
from passwright.testing import parse_model
from support import needs, normal

ROOM = 12
BIAS_SHAPE = """pair = Shape(ids) batch = Shape<end=1>(ids) n = Shape<start=1>(ids) t = Shape<start=1>(seen)
    full = Concat<axis=0>(batch, axis1, n, t) bias = Expand(by_key, full)"""
BY_DISTANCE = f"""zero = Sub(one, one) keys = Range(zero, total64, one) gap = Sub(keys, total64)
    real = Cast<to=1>(gap) by_key = Mul(real, head_slopes) {BIAS_SHAPE}"""
FROM_MASK = f"""closed = Sub(seen, one) real = Cast<to=1>(closed) fill = Constant<value_float=1e9>()
    flat = Mul(real, fill) middle = Constant<value_ints=[1,2]>() by_key = Unsqueeze(flat, middle) {BIAS_SHAPE}"""
EXPERTS = """words = Gather(table, ids) flat = Flatten<axis=2>(words) first = Constant<value_ints=[0]>()
    all = Unsqueeze(wq, first) routes = ReduceMean(flat, axis1)
    x = com.microsoft.MoE<k=1, activation_type="relu">(words, routes, all, , all)"""
PACKED_TABLE = """shape = Constant<value_ints=[40,16]>() rows4 = Reshape(levels, shape) by_row = Unsqueeze(steps, axis1)
    x = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(rows4, ids, by_row)"""


def grouped_long_rope(limit):
    return grouped(operands="cosines, sines", before=long_rope(limit))


def separate_long_rope(limit):
    return from_text(f"""{interface(HEADS, "int64[b,n] at")} {{
        last = ReduceMax<keepdims=0>(at) total64 = Add(last, one) {long_rope(limit)}
        x = Gather(table, ids) q0 = MatMul(x, wq) k0 = MatMul(x, wk) v = MatMul(x, wv)
        q = com.microsoft.RotaryEmbedding(q0, at, cosines, sines)
        k = com.microsoft.RotaryEmbedding(k0, at, cosines, sines)
        y, a2, c2 = com.microsoft.MultiHeadAttention<num_heads={HEADS}, unidirectional=1>(q, k, v, , , , a, c)
        logits = MatMul(y, head) }}""")


KINDS = {
    "LongRoPE": functools.partial(grouped_long_rope, ROOM),
    "LongRoPE in an op of its own": functools.partial(separate_long_rope, ROOM),
    "smooth Softmax": functools.partial(grouped, ", smooth_softmax=1"),
    "sinks in a window": functools.partial(grouped, ", local_window_size=3", "cos, sin, , , sinks"),
    "a bias after the cap": functools.partial(grouped, ", softcap=2.0", "cos, sin, , bias", BY_DISTANCE),
    "a bias from the mask, and sinks": functools.partial(grouped, "", "cos, sin, , bias, sinks", FROM_MASK),
    "a table in 4 bits": functools.partial(grouped, embedding=PACKED_TABLE),
    "experts": functools.partial(grouped, embedding=EXPERTS),
}


def assert_generates_alike(model, folder, batch):
    ids = TOKENS[:batch, :ROOM]
    pw.optimize(model, inputs=feed_of(model, ids[:, :3]), static_cache=ROOM, prefill=4, output=folder / "m.onnx")
    sequence = pw.Runner(folder / "m.onnx", check=False).sequence()
    got = [sequence(part)["logits"] for part in np.split(ids, [6, 7], 1)]
    assert worst_step(logits_by_hand(model, ids), np.concatenate(got, 1)) < 1e-4


@needs(onnxruntime="1.24")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_same_tokens(kind, tmp_path):
    assert_generates_alike(KINDS[kind](), tmp_path, batch=2)


def test_a_window_is_as_wide_as_the_installed_runtime_takes_it(tmp_path):
    assert_generates_alike(grouped(", local_window_size=3"), tmp_path, batch=1)


@pytest.mark.parametrize("build", [grouped_long_rope, separate_long_rope])
@pytest.mark.parametrize("limit", [7, ROOM - 1])
def test_a_cache_that_reaches_the_long_tables_is_refused_with_the_size_that_fits(build, limit):
    with pytest.raises(pw.PasswrightError, match=f"LongRoPE.*at most {limit},"):
        pw.optimize(build(limit), inputs={"ids": TOKENS[:1, :3]}, static_cache=ROOM)


def test_a_bias_that_is_fed_is_refused_by_name():
    model = grouped(operands="cos, sin, , bias", inputs=["float[b,1,n,t] bias"])
    with pytest.raises(pw.InputError, match="'bias' is added to the scores"):
        pw.optimize(model, static_cache=ROOM)


def test_an_op_whose_shape_is_unknown_is_named():
    embedding = """words = Gather(table, ids) kept = IsNaN(words) any = Not(kept) first = Constant<value_int=0>()
        row = Gather(any, first) flags = Gather<axis=1>(row, first) ["picker"] x = Compress<axis=1>(words, flags)"""
    with pytest.raises(pw.PasswrightError, match="only running tells the shape that the Compress 'picker'"):
        pw.optimize(grouped(embedding=embedding), inputs={"ids": TOKENS[:1, :3]}, static_cache=ROOM)


@needs(onnxruntime="1.25")
@pytest.mark.parametrize("count", [1, 2])
def test_a_cache_that_is_written_in_place_needs_no_edit_and_runs_without_that_op(count):
    text = f"""(float[1,1,{count},8] x, float[1,1,6,8] cache, int64[1] at) => (y, written) <int64[1] n = {{{count}}}> {{
        written = TensorScatter(cache, x, at) length = Add(at, n) y = Attention(x, written, written, , , , length) }}"""
    model = parse_model(text, opset=24)
    with pytest.raises(pw.InputError, match=r"TensorScatter.*needs no --static-cache.*--state written=cache"):
        pw.optimize(model, static_cache=6)
    steps = [{"x": normal(1, 1, count, 8, seed=at), "at": np.array([at])} for at in range(0, 6, count)]
    older = pw.optimize(model, opset=18, inputs=steps[1] | {"cache": normal(1, 1, 6, 8)}).model
    original, lowered = (pw.Runner(each, check=False).sequence({"written": "cache"}) for each in (model, older))
    assert all(worst_step(original(step)["y"], lowered(step)["y"]) < 1e-5 for step in steps)


def test_a_norm_that_only_onnxruntime_knows_goes_up_an_opset():
    newer = pw.optimize(grouped(), opset=21, inputs=feed_of(grouped(), TOKENS[:1, :3])).model
    assert {each.domain: each.version for each in newer.opset_import} == {"": 21, "com.microsoft": 1}
    assert worst_step(logits_by_hand(grouped(), TOKENS[:1, :3]), logits_by_hand(newer, TOKENS[:1, :3])) < 1e-5
