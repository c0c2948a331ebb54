"""Masks and biases that follow the positions of the tokens, and not just their distances, in a static cache."""

import numpy as np
import pytest

import passwright as pw
from decoders.tiny_decoders import HEADS, TOKENS, from_text, heads_of, interface, logits_by_hand, worst_step

ROOM = 20
CHUNKS = "kc = Div(keys, five) qc = Div(queries, five) near = Equal(kc, qc) visible = And(plain, near)"
PATTERNS = {
    "chunks": CHUNKS,
    "a window with sinks": """gap = Sub(queries, keys) near = Less(gap, five) sink = Less(keys, two)
        either = Or(near, sink) both = And(either, causal) visible = And(both, used)""",
    "global queries": """phase = Mod(queries, five) global = Equal(phase, zero) gap = Sub(queries, keys)
        near = Less(gap, two) either = Or(near, global) visible = And(plain, either)""",
    "keys that are skipped": "phase = Mod(keys, five) kept = Less(phase, two) visible = And(plain, kept)",
    "global keys": """phase = Mod(keys, five) kept = Less(phase, two) gap = Sub(queries, keys)
        own = Equal(gap, zero) a0 = And(plain, kept) a1 = And(plain, own) visible = Or(a0, a1)""",
    "chunks that start after the padding": """count = ReduceSum(seen, axis1) unused = Sub(total, count)
        start = Unsqueeze(unused, middle) kp = Sub(keys, start) qp = Sub(queries, start)
        kc = Div(kp, five) qc = Div(qp, five) near = Equal(kc, qc) visible = And(plain, near)""",
}


def decoder(pattern="visible = Identity(plain)", bias="biased = Identity(scores)", *, has_positions=False):
    """The pattern makes `visible`, and the bias `biased`, from the positions of the `keys` and the `queries`."""
    extra, start = [], "x = Gather(table, ids)"
    if has_positions:
        extra, start = ["int64[b,n] at"], "word = Gather(table, ids) place = Gather(places, at) x = Add(word, place)"
    return from_text(f"""{interface(HEADS, "int64[b,t] seen", *extra)}
        <int64 zero = {{0}}, int64 five = {{5}}, int64[2] middle = {{1,2}}, float fill = {{-1e9}},
         float[2,1,1] slopes = {{0.5, 0.1}}> {{
        {start} {heads_of("q", "x", "wq")} {heads_of("k", "x", "wk")} {heads_of("v", "x", "wv")}
        a2 = Concat<axis=2>(a, k) c2 = Concat<axis=2>(c, v)
        before = Shape(a) past = Gather(before, two) after = Shape(a2) total = Gather(after, two)
        keys = Range(zero, total, one) new = Range(past, total, one) queries = Unsqueeze(new, axis1)
        causal = LessOrEqual(keys, queries) flags = Cast<to=9>(seen) used = Unsqueeze(flags, middle)
        plain = And(causal, used) {pattern}
        kt = Transpose<perm=[0,1,3,2]>(a2) scores = MatMul(q, kt) {bias} masked = Where(visible, biased, fill)
        shares = Softmax(masked) mixed = MatMul(shares, c2) u = Transpose<perm=[0,2,1,3]>(mixed)
        y = Reshape(u, packed) z = Add(x, y) logits = MatMul(z, head) }}""")


def assert_generates_alike(model, folder, batch=1):
    """The calls take a whole chunk of the prefill graph, a padded one, single tokens, and all that is left."""
    ids = TOKENS[:batch, :ROOM]
    pw.optimize(model, inputs={"ids": ids[:, :3]}, static_cache=ROOM, prefill=4, output=folder / "m.onnx")
    sequence = pw.Runner(folder / "m.onnx", check=False).sequence()
    got = [sequence(part)["logits"] for part in np.split(ids, [7, 8, 9], 1)]
    assert worst_step(logits_by_hand(model, ids), np.concatenate(got, 1)) < 1e-4


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_mask_that_follows_positions_gives_the_same_tokens(pattern, batch, tmp_path):
    assert_generates_alike(decoder(PATTERNS[pattern]), tmp_path, batch)


@pytest.mark.parametrize("counted", ["number = Mod(keys, five)", "sum = Add(keys, queries) number = Mod(sum, five)"])
def test_a_bias_that_follows_positions_gives_the_same_tokens(counted, tmp_path):
    bias = f"{counted} real = Cast<to=1>(number) bias = Mul(real, slopes) biased = Add(scores, bias)"
    assert_generates_alike(decoder(bias=bias), tmp_path, batch=2)


def test_a_padded_row_has_the_chunks_that_it_would_have_alone(tmp_path):
    assert_generates_alike(model := decoder(CHUNKS, has_positions=True), tmp_path, batch=2)
    seen = np.ones((2, 12), np.int64)
    seen[1, :2] = 0
    got = pw.Runner(tmp_path / "m.onnx", check=False).sequence()({"ids": TOKENS[:, :12], "seen": seen})["logits"]
    assert worst_step(logits_by_hand(model, TOKENS[1:, 2:12]), got[1:, 2:]) < 1e-4


@pytest.mark.parametrize(("capacity", "size"), [(32, 8), (256, 64)])
def test_chunks_that_no_table_can_hold_are_refused_though_they_divide_the_cache(capacity, size):
    """The tokens reach the chunks' numbers, so those can't be computed beforehand."""
    pattern = f"""size = Constant<value_int={size}>() some = ReduceMin<keepdims=0>(ids) nothing = Mul(some, zero)
        kc = Div(keys, size) qc = Div(queries, size) apart = Sub(qc, kc) near = Equal(apart, nothing)
        visible = And(plain, near)"""
    with pytest.raises(pw.MismatchError):
        pw.optimize(decoder(pattern), inputs={"ids": TOKENS[:1, :3]}, static_cache=capacity)


def test_a_bias_by_distance_needs_no_positions_and_generates_in_stages(tmp_path):
    bias = "gap = Sub(keys, queries) real = Cast<to=1>(gap) bias = Mul(real, slopes) biased = Add(scores, bias)"
    model, ids = decoder(bias=bias), TOKENS[:1, :ROOM]
    static = pw.optimize(model, inputs={"ids": ids[:, :3]}, static_cache=ROOM).model
    assert not any("position_ids" in node.input for node in static.graph.node)
    pw.split(static, tmp_path / "stages", stages=2)
    with pw.Runner(tmp_path / "stages", check=False) as runner:
        assert worst_step(logits_by_hand(model, ids), runner.sequence()(ids)["logits"]) < 1e-4
