"""Tiny decoders in the forms that exporters give them, and a way to step through one with no part of passwright."""

import functools
import io

import numpy as np

import onnx
from onnx import numpy_helper
from support import normal, session

VOCABULARY, WIDTH, HEADS, GROUPS, SIZE, LONGEST = 40, 32, 2, 1, 16, 48
TOKENS = np.random.default_rng(3).integers(0, VOCABULARY, (2, LONGEST))
ENCODED = normal(2, 5, WIDTH, seed=9)


def weight(*shape, seed):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(shape[0]))


ANGLES = np.outer(np.arange(LONGEST), 100.0 ** -np.linspace(0, 1, SIZE // 2)).astype(np.float32)
WEIGHTS = {
    "table": normal(VOCABULARY, WIDTH, seed=1),
    "places": normal(LONGEST, WIDTH, seed=2),
    "wq": weight(WIDTH, WIDTH, seed=3),
    "wk": weight(WIDTH, WIDTH, seed=4),
    "wv": weight(WIDTH, WIDTH, seed=5),
    "wqkv": weight(WIDTH, WIDTH + 2 * GROUPS * SIZE, seed=6),
    "head": weight(WIDTH, VOCABULARY, seed=7),
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
    "far_cos": np.cos(ANGLES / 4),
    "far_sin": np.sin(ANGLES / 4),
    "sinks": np.array([2, -0.5], np.float32),
    "head_slopes": np.array([0.5, 0.1], np.float32).reshape(1, HEADS, 1, 1),
    "gain": 1 + normal(WIDTH, seed=8) / 8,
    "levels": np.random.default_rng(0).integers(0, 256, (VOCABULARY, 1, WIDTH // 2), np.uint8),
    "steps": np.full(VOCABULARY, 0.04, np.float32),
    "by_head": np.array([0, 0, HEADS, SIZE]),
    "packed": np.array([0, 0, WIDTH]),
    "one": np.array(1),
    "two": np.array(2),
    "axis1": np.array([1]),
}


def from_text(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> decoder '
    model = onnx.parser.parse_model(header + text)
    used = {name for name in WEIGHTS if name in text.replace(",", " ").replace("(", " ").replace(")", " ").split()}
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHTS[name], name) for name in sorted(used))
    return model


def interface(heads, *extra, outputs=""):
    cache = f"float[b,{heads},p,{SIZE}]"
    return (
        f"(int64[b,n] ids, {cache} a, {cache} c {''.join(', ' + each for each in extra)})"
        f" => (float[b,n,{VOCABULARY}] logits, float[b,{heads},t,{SIZE}] a2, float[b,{heads},t,{SIZE}] c2 {outputs})"
    )


def long_rope(limit):
    """An If on the `total64` of tokens picks the tables `cosines` and `sines`. The short ones end at the limit."""
    return f"""limit = Constant<value_int={limit}>() is_long = Greater(total64, limit)
        rows = Constant<value_ints={list(range(limit))}>() cosines, sines = If(is_long) <
        then_branch = far () => (float[r,8] fc, float[r,8] fs) {{ fc = Identity( far_cos ) fs = Identity( far_sin ) }},
        else_branch = near () => (float[r,8] nc, float[r,8] ns) {{ nc = Gather(cos, rows) ns = Gather(sin, rows) }}>"""


def grouped(attributes="", operands="cos, sin", before="", inputs=(), embedding="x = Gather(table, ids)"):
    """As onnxruntime's model builder writes it."""
    return from_text(f"""{interface(GROUPS, "int64[b,t] seen", *inputs)} {{
        count = ReduceSum<keepdims=0>(seen, axis1) last = Sub(count, one) lengths = Cast<to=6>(last)
        sizes = Shape(seen) total64 = Gather(sizes, one) total = Cast<to=6>(total64)
        {before} {embedding} h = SimplifiedLayerNormalization(x, gain) qkv = MatMul(h, wqkv)
        ["attention"] y, a2, c2 = com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads={GROUPS},
            do_rotary=1 {attributes}>(qkv, , , a, c, lengths, total, {operands})
        z = com.microsoft.SkipSimplifiedLayerNormalization(x, y, gain)
        logits = com.microsoft.MatMulNBits<K={WIDTH}, N={VOCABULARY}, bits=4, block_size=32>(z, levels, steps) }}""")


def multi_head(*, has_residual=False):
    ending = "z = Add(x, y) logits = MatMul(z, head)" if has_residual else "logits = MatMul(y, head)"
    return from_text(f"""{interface(HEADS, "int64[b,n] at")} {{
        x = Gather(table, ids) q0 = MatMul(x, wq) k0 = MatMul(x, wk) v = MatMul(x, wv)
        q = com.microsoft.RotaryEmbedding(q0, at, cos, sin) k = com.microsoft.RotaryEmbedding(k0, at, cos, sin)
        y, a2, c2 = com.microsoft.MultiHeadAttention<num_heads={HEADS}, unidirectional=1>(q, k, v, , , , a, c)
        {ending} }}""")


def heads_of(name, source, matrix):
    return f"""{name}0 = MatMul({source}, {matrix}) {name}1 = Reshape({name}0, by_head)
        {name} = Transpose<perm=[0,2,1,3]>({name}1)"""


def attended(name, query, keys, values):
    return f"""{name}t = Transpose<perm=[0,1,3,2]>({keys}) {name}s = MatMul({query}, {name}t)
        {name}w = Softmax<axis=-1>({name}s) {name}m = MatMul({name}w, {values})
        {name}u = Transpose<perm=[0,2,1,3]>({name}m) {name} = Reshape({name}u, packed)"""


def merged():
    """As optimum writes Whisper's: an If, no mask, a table of positions, and the keys of an encoder's output."""

    def branch(s, start, caches, crossed, returned):
        return f"""{s} () => ({s}logits, {s}a, {s}c, {s}ea, {s}ec) {{ {start}
            {s}sizes = Shape(ids) {s}n = Gather({s}sizes, one) {s}end = Add({s}start, {s}n)
            {s}at = Range({s}start, {s}end, one) {s}place = Gather(places, {s}at) {s}word = Gather(table, ids)
            {s}x = Add({s}word, {s}place) {heads_of(s + "q", s + "x", "wq")} {heads_of(s + "k", s + "x", "wk")}
            {heads_of(s + "v", s + "x", "wv")} {caches} {attended(s + "y", s + "q", s + "a", s + "c")} {returned}
            {heads_of(s + "r", s + "y", "wq")} {attended(s + "z", s + "r", *crossed)}
            {s}logits = MatMul({s}z, head) }}"""

    later = branch(
        "L",
        "Lpast = Shape(a) Lstart = Gather(Lpast, two)",
        "La = Concat<axis=2>(a, Lk) Lc = Concat<axis=2>(c, Lv)",
        ("ea", "ec"),
        "Lea = Constant<value=float[0,1,1,1] {}>() Lec = Constant<value=float[0,1,1,1] {}>()",
    )
    first = branch(
        "F",
        "Fstart = Sub(one, one)",
        "Fa = Identity(Fk) Fc = Identity(Fv)",
        ("Fea", "Fec"),
        f"{heads_of('Fea', 'encoded', 'wk')} {heads_of('Fec', 'encoded', 'wv')}",
    )
    cross = f"float[b,{HEADS},e,{SIZE}]"
    extra = f"float[b,e,{WIDTH}] encoded", f"{cross} ea", f"{cross} ec", "bool[1] cached"
    return from_text(f"""{interface(HEADS, *extra, outputs=f", {cross} ea2, {cross} ec2")} {{
        logits, a2, c2, ea2, ec2 = If<then_branch={later}, else_branch={first}>(cached) }}""")


@functools.cache
def from_torch(*, dynamo, opset=18):
    """Rotary positions and a causal mask, both from the length of the cache. The names say nothing."""
    import torch

    class Decoder(torch.nn.Module):
        def forward(self, ids, a, c, seen):
            w = {name: torch.from_numpy(WEIGHTS[name]) for name in ("table", "wq", "wk", "wv", "head")}
            x, (batch, count), past = w["table"][ids], ids.shape, a.shape[2]
            at = torch.arange(past, past + count)
            angles = at[:, None].float() * torch.from_numpy(ANGLES[1]).repeat(2)
            q, k, v = ((x @ w[name]).view(batch, count, HEADS, SIZE).transpose(1, 2) for name in ("wq", "wk", "wv"))
            q, k = (
                t * angles.cos() + torch.cat([-t[..., SIZE // 2 :], t[..., : SIZE // 2]], -1) * angles.sin()
                for t in (q, k)
            )
            a, c = torch.cat([a, k], 2), torch.cat([c, v], 2)
            is_open = (torch.arange(past + count) <= at[:, None]) & seen.bool()[:, None, None]
            y = torch.nn.functional.scaled_dot_product_attention(q, a, c, torch.where(is_open, 0, -1e9))
            return (x + y.transpose(1, 2).reshape(batch, count, WIDTH)) @ w["head"], a, c

    past = [torch.zeros(2, HEADS, 3, SIZE) for _ in "ac"]
    example = torch.from_numpy(TOKENS[:, :4]), *past, torch.ones(2, 7, dtype=torch.int64)
    names = {"input_names": ["ids", "a", "c", "seen"], "output_names": ["logits", "a2", "c2"], "opset_version": opset}
    axes = {"ids": {0: "b", 1: "n"}, "a": {0: "b", 2: "p"}, "c": {0: "b", 2: "p"}, "seen": {0: "b", 1: "n"}}
    if dynamo:
        shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]
        return torch.onnx.export(Decoder().eval(), example, dynamic_shapes=shapes, verbose=False, **names).model_proto
    torch.onnx.export(Decoder().eval(), example, file := io.BytesIO(), dynamic_axes=axes, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def feed_of(model, ids, held=None):
    """For the original, after the steps that left it `held`."""
    heads = model.graph.input[1].type.tensor_type.shape.dim[1].dim_value
    held = held or dict.fromkeys(("a", "c", "ea", "ec"), np.zeros((len(ids), heads, 0, SIZE), np.float32))
    (batch, count), past = ids.shape, held["a"].shape[2]
    feed = held | {
        "ids": ids,
        "seen": np.ones((batch, past + count), np.int64),
        "at": np.tile(np.arange(past, past + count), (batch, 1)),
        "encoded": ENCODED[:batch],
        "cached": np.array([past > 0]),
    }
    return {value.name: feed[value.name] for value in model.graph.input}


def logits_by_hand(model, ids):
    """Of the original, token by token."""
    run, held, rows = session(model), {}, []
    for at in range(ids.shape[1]):
        logits, *made = run.run(None, feed_of(model, ids[:, [at]], held))
        held = held | dict(zip(("a", "c") if held else ("a", "c", "ea", "ec"), made))
        rows.append(logits)
    return np.concatenate(rows, 1)


def worst_step(want, got):
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()
