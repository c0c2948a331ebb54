"""Decoders with a cache of fixed size."""

import functools
import itertools
import json

import numpy as np
import pytest

import onnx
import passwright as pw
from decoders.tiny_decoders import (
    ENCODED,
    HEADS,
    LONGEST,
    SIZE,
    TOKENS,
    WEIGHTS,
    feed_of,
    from_text,
    from_torch,
    grouped,
    heads_of,
    interface,
    logits_by_hand,
    merged,
    multi_head,
    worst_step,
)
from passwright.testing import parse_model
from support import command, needs, session

KINDS = {
    "torch's exporter": functools.partial(from_torch, dynamo=True),
    "torch's older exporter": functools.partial(from_torch, dynamo=False),
    "standard Attention": functools.partial(from_torch, dynamo=True, opset=23),
    "model builder": grouped,
    "window, cap and interleaving": functools.partial(
        grouped, ", local_window_size=3, softcap=2.0, rotary_interleaved=1"
    ),
    "multi-head": multi_head,
    "merged": merged,
}
ROOM = 12


def made(model, folder, batch=1, job=pw.optimize, **options):
    options = {"static_cache": ROOM, "prefill": 4, "inputs": feed_of(model, TOKENS[-batch:, 20:23])} | options
    return job(model, output=folder / "m.onnx", **options)


def generated(path, ids, cuts=(0, 6, 7, ROOM), **others):
    sequence = pw.Runner(path, check=False).sequence()
    feeds = ({"ids": ids[:, start:end], **others} for start, end in itertools.pairwise(cuts))
    return np.concatenate([sequence(feed)["logits"] for feed in feeds], 1)


@needs(onnxruntime="1.23")
@pytest.mark.parametrize(("kind", "batch"), [*((kind, 2) for kind in KINDS), ("merged", 1)])
def test_each_kind_of_export_gives_the_same_tokens_until_its_cache_is_full(kind, batch, tmp_path):
    result = made(model := KINDS[kind](), tmp_path, batch)
    ids, others = TOKENS[:batch, :ROOM], {"encoded": ENCODED[:batch]} if kind == "merged" else {}
    assert worst_step(logits_by_hand(model, ids), generated(tmp_path / "m.onnx", ids, **others)) < 1e-4
    assert (result.verification.outcome, result.prefill.verification.outcome) == ("equal", "equal")
    for name in ("m.onnx", "m.prefill.onnx"):
        assert all(isinstance(dim, int) for each in session(tmp_path / name).get_inputs() for dim in each.shape)


def steps_in_plain_onnxruntime(run, ids):
    """The interface that the manual gives: a prompt of four tokens, and then one at a time."""
    held, rows = dict.fromkeys("ac", np.zeros((1, HEADS, 0, SIZE), np.float32)), []
    for start, end in [(0, 4), *((at, at + 1) for at in range(4, ids.shape[1]))]:
        feed = {
            name: np.pad(each, [(0, 0), (0, 0), (ROOM - end, 0), (0, 0)], constant_values=2)
            for name, each in held.items()
        }
        feed |= {"ids": ids[:, start:end], "position_ids": np.arange(start, end)[None]}
        logits, *new = run(
            "m.onnx" if start else "m.prefill.onnx", feed | {"seen": np.int64(np.arange(ROOM) >= ROOM - end)[None]}
        )
        held = {name: np.concatenate([each, entries], 2) for (name, each), entries in zip(held.items(), new)}
        rows.append(logits)
    return np.concatenate(rows, 1)


def test_the_command_writes_two_graphs_with_one_file_of_weights(tmp_path, capsys):
    onnx.save(model := from_torch(dynamo=False), tmp_path / "in.onnx")
    for _ in range(2):
        words = "--static-cache", ROOM, "--prefill", 4, "-o", tmp_path / "m.onnx", "--json"
        printed = command(capsys, "optimize", tmp_path / "in.onnx", *words)
    assert (printed.status, json.loads(printed.out)["prefill"]["output"]) == (0, str(tmp_path / "m.prefill.onnx"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.onnx", "m.onnx", "m.onnx.data", "m.prefill.onnx"]
    assert (tmp_path / "m.onnx.data").stat().st_size < 1.1 * model.ByteSize()
    got = steps_in_plain_onnxruntime(
        lambda name, feed: session(tmp_path / name).run(None, feed), ids := TOKENS[:1, :ROOM]
    )
    assert worst_step(logits_by_hand(model, ids), got) < 1e-4


@pytest.mark.parametrize(("chip", "number", "options"), [("SM8850", 87, {"precompiled": True}), ("SM8635", 68, {})])
def test_both_graphs_are_whole_on_the_npu(chip, number, options, tmp_path):
    from fitting.npu import on_npu

    made(model := from_torch(dynamo=False), tmp_path, job=pw.compile, backend=f"qnn:{chip}", max_error=0.03, **options)

    def run(name, feed):
        outputs, partitions, on_cpu = on_npu(tmp_path / name, feed, number)
        assert (partitions, set(on_cpu) - {"QuantizeLinear", "DequantizeLinear", "Cast"}) == (1, set())
        return outputs

    ids = TOKENS[:1, :7]
    assert worst_step(logits_by_hand(model, ids), steps_in_plain_onnxruntime(run, ids)) < 0.03


def test_unchecked_precompiled_graphs_share_one_file_of_code(tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    made(from_torch(dynamo=False), tmp_path, job=pw.compile, backend="qnn:SM8850", precompiled=True, verify=False)
    (code,) = (each.name for each in tmp_path.iterdir() if each.suffix != ".onnx")
    assert all(code in str(onnx.load(tmp_path / name)) for name in ("m.onnx", "m.prefill.onnx"))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_graphs_share_their_weights_and_keep_the_budget(precision, tmp_path):
    result = made(model := from_torch(dynamo=False), tmp_path, precision=precision, max_error=0.1)
    ids = TOKENS[:1, :ROOM]
    assert worst_step(logits_by_hand(model, ids), generated(tmp_path / "m.onnx", ids)) < 0.1
    assert list(result.accuracy.scores) == ["logits"]
    assert result.accuracy.scores["logits"].top1 > 0.8

    def weights(each):
        return {tensor.raw_data for tensor in each.model.graph.initializer if np.prod(tensor.dims) > 1000}

    assert weights(result) == weights(result.prefill) != set()


def test_a_first_token_whose_values_are_nearly_zero_is_no_miss_of_the_budget(tmp_path):
    """Language models make such a token, for attention to rest on."""
    model, first = multi_head(has_residual=True), WEIGHTS["table"][TOKENS[0, 0]]
    silenced = WEIGHTS["wv"] - 0.999 * np.outer(first, first @ WEIGHTS["wv"]) / (first @ first)
    next(each for each in model.graph.initializer if each.name == "wv").raw_data = silenced.tobytes()
    ids = TOKENS[:1, :ROOM]
    made(model, tmp_path, inputs={"ids": ids[:, :3]}, precision="w8a16", max_error=0.05)
    assert worst_step(logits_by_hand(model, ids), generated(tmp_path / "m.onnx", ids)) < 0.05


def test_tokens_alone_are_a_sample(tmp_path):
    made(model := multi_head(), tmp_path, inputs={"ids": TOKENS[:1, :3]})
    ids = TOKENS[:1, :ROOM]
    assert worst_step(logits_by_hand(model, ids), generated(tmp_path / "m.onnx", ids)) < 1e-4
    with pytest.raises(pw.InputError, match="no array named 'ids'"):
        made(model, tmp_path, inputs={"tokens": ids})


def test_a_recipe_builds_both_graphs_again(tmp_path):
    options = {"precision": "int8", "max_error": 0.1}
    made(model := from_torch(dynamo=False), tmp_path, save_recipe=tmp_path / "recipe.json", **options)
    first = (tmp_path / "m.onnx.data").read_bytes()
    made(model, tmp_path, recipe=tmp_path / "recipe.json")
    assert (tmp_path / "m.onnx.data").read_bytes() == first


def test_a_padded_row_gets_what_it_would_alone(tmp_path):
    made(model := grouped(), tmp_path, batch=2)
    sequence = pw.Runner(tmp_path / "m.onnx", check=False).sequence()
    sequence({"ids": TOKENS[:, :5], "seen": np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])})
    got = sequence(TOKENS[:, 5:6])["logits"]
    assert worst_step(logits_by_hand(model, TOKENS[1:, 2:6])[:, -1:], got[1:]) < 1e-4


def test_a_sequence_refuses_what_it_cannot_take_and_goes_on(tmp_path):
    made(model := grouped(), tmp_path, prefill=None)
    pw.optimize(tmp_path / "m.onnx", rename={"a": "keys"}, output=tmp_path / "m.onnx")
    sequence = pw.Runner(tmp_path / "m.onnx", check=False).sequence()
    sequence(TOKENS[0, :9].tolist())
    for bad, cause in [
        (TOKENS[:1, :4], "holds 12 tokens, and 9 and 4 more.*--static-cache"),
        (TOKENS[:, :1], "a batch of 2"),
        ([], "at least one new token"),
        ([1, 10**6], "can't run"),
        ({"ids": [[1]], "keys": 0}, "keeps 'keys' by itself"),
        ({"ids": [[1]], "seem": [[0]]}, "'seem' is no input of the model; did you mean 'seen'"),
        ({"ids": [[1]], "padding": [[0]]}, "'padding' is no input of the model.*give it as 'seen'"),
        ({"ids": [[1]], "seen": [[1]], "positions": [[0]]}, "'positions' is no input"),
        ({"ids": [[1]], "seen": [[1, 1]]}, "'seen' must cover the same 1 by 1"),
    ]:
        with pytest.raises(pw.InputError, match=cause):
            sequence(bad)
    assert worst_step(logits_by_hand(model, TOKENS[:1, :ROOM])[:, 9:], sequence(TOKENS[0, 9:ROOM])["logits"]) < 1e-4
    assert (sequence.length, sequence.capacity) == (ROOM, ROOM)


def test_what_a_tokenizer_adds_is_left_out_once_every_input_is_given():
    ids, sequence = TOKENS[:1, :3], pw.Runner(model := from_torch(dynamo=False), check=False).sequence()
    got = sequence({"ids": ids, "seen": np.ones_like(ids), "token_type_ids": 0 * ids})["logits"]
    assert worst_step(logits_by_hand(model, ids), got) < 1e-4


def test_the_prefill_graph_of_another_build_is_not_used(tmp_path):
    made(grouped(", softcap=0.5"), tmp_path)
    made(model := grouped(), tmp_path, prefill=None)
    ids = TOKENS[:1, :ROOM]
    assert worst_step(logits_by_hand(model, ids), generated(tmp_path / "m.onnx", ids)) < 1e-4


def test_the_keys_of_an_encoder_are_never_left_as_zeros(tmp_path):
    made(merged(), tmp_path, prefill=None)
    with pytest.raises(pw.InputError, match="'ea' is computed by the prefill graph"):
        generated(tmp_path / "m.onnx", TOKENS[:1])


def averaging():
    return from_text(f"""{interface(HEADS)} {{ x = Gather(table, ids) {heads_of("k", "x", "wk")}
        a2 = Concat<axis=2>(a, k) c2 = Concat<axis=2>(c, k) ["mixer"] mean = ReduceMean<keepdims=0>(a2)
        y = Add(x, mean) logits = MatMul(y, head) }}""")


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (averaging, {}, "ReduceMean 'mixer' reads the whole cache"),
        (functools.partial(grouped, operands="cos, sin, , , , , , gain, gain"), {}, "'attention' has norms inside"),
        (functools.partial(grouped, ", sliding_window_cache=1"), {}, "'attention' keeps only a window.*builder"),
        (merged, {"static_cache": LONGEST + 4}, "can't make 52 steps"),
        (grouped, {"prefill": ROOM}, "from 1 to 11 tokens"),
        (grouped, {"static_cache": None}, "needs a static cache"),
        (grouped, {"static_cache": 10**9}, "from 2 to"),
        (grouped, {"dims": {"n": 1}, "inputs": None}, "'ids' is fixed at 1"),
    ],
)
def test_what_cannot_be_static_is_refused_with_its_cause(build, options, cause, tmp_path):
    with pytest.raises(pw.PasswrightError, match=cause):
        made(build(), tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_model_with_no_cache_is_refused():
    with pytest.raises(pw.InputError, match="has no cache"):
        pw.optimize(parse_model("(float[2] x) => (y) { y = Relu(x) }"), static_cache=8)
