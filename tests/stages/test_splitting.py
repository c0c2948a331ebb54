"""Splitting by memory."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.stages import balancing
from running.runtime_models import X, assert_right, layers, model

FEED = {"v0": np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)}


def stages_of(manifest):
    return [manifest.with_name(stage["file"]) for stage in json.loads(manifest.read_text())["stages"]]


def test_stages_are_valid_balanced_and_compute_the_same(tmp_path):
    manifest = pw.split(proto := layers(8), tmp_path / "out", stages=4)
    for path in stages_of(manifest):
        onnx.checker.check_model(path, full_check=True)
        assert len(onnx.load(path).graph.initializer) == 2
    for resident in (True, False):
        assert_right(pw.Runner(manifest, check=False, resident=resident), proto, FEED)


@pytest.mark.parametrize(("limit", "count"), [("5.5kB", 4), ("10 kb", 2), (14_500, 1), ("1MiB", 1)])
def test_a_shared_weight_counts_once_in_each_stage(tmp_path, limit, count):
    manifest = pw.split(proto := layers(4, tied=True), tmp_path / "out", max_size=limit)
    assert len(stages_of(manifest)) == count
    assert max(path.stat().st_size for path in stages_of(manifest)) <= {4: 5500, 2: 10_000, 1: 14_500}[count]
    assert_right(pw.Runner(tmp_path / "out", check=False), proto, FEED)


def test_the_cut_is_where_few_bytes_cross(tmp_path):
    proto = layers(2)
    wide = model("g(float[N,32] v1) => (float[N,32] o) { [t] t = Tile(v1, r) [s] o = ReduceMax(t, z) }").graph.node
    proto.graph.node[2].input[0] = "o"
    for node in reversed(wide):
        proto.graph.node.insert(2, node)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(v), k) for k, v in {"r": [9, 1], "z": [0]}.items()
    )
    first, _ = stages_of(pw.split(proto, tmp_path / "out", stages=2))
    assert [value.name for value in onnx.load(first).graph.output] == ["o"]


def test_defaults_and_outputs_that_no_node_makes(tmp_path):
    proto = model(
        "g(float[N,4] x, float[1] w) => (float[N,4] x, float[1] k, float[N,4] y) <float[1] w = {2}, float[1] k = {3}>"
        "{ a = Neg(x) y = Mul(a, w) }"
    )
    runner = pw.Runner(pw.split(proto, tmp_path / "out", stages=2), check=False)
    assert_right(runner, proto, {"x": X})
    assert_right(runner, proto, {"x": X, "w": np.float32([7])})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_size": "1kB"}, "the least is"),
        ({"max_size": "big"}, "write a size"),
        ({"stages": 99}, "at most"),
        ({"stages": 1, "max_size": "6kB"}, "or more"),
    ],
)
def test_what_cannot_be_done_leaves_nothing(tmp_path, options, cause):
    with pytest.raises(pw.InputError, match=cause):
        pw.split(layers(3), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new"),
    [('"version": 1', '"version": 2'), ("stage0", "../stage0"), ('"stages"', '"steps"'), ('"v0"', "5"), ("{", "[")],
)
def test_a_broken_manifest(tmp_path, old, new):
    manifest = pw.split(layers(2), tmp_path / "out", stages=2)
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(pw.InputError, match=r"not a whole manifest|reads up to 1"):
        pw.Runner(manifest)


@settings(max_examples=150)
@given(st.lists(st.sets(st.integers(1, 9), min_size=1, max_size=2), min_size=2, max_size=7), st.data())
def test_stages_are_near_the_smallest_that_brute_force_finds(needs, data):
    loads = [{item: item**2 for item in each} for each in needs]
    costs = [0, *(data.draw(st.sampled_from([1, 5, math.inf])) for _ in needs[1:]), 0]
    possible = [at for at in range(1, len(needs)) if costs[at] < math.inf]
    count = data.draw(st.integers(1, len(possible) + 1))

    def largest(cuts):
        return max(sum(item**2 for item in set().union(*needs[a:b])) for a, b in itertools.pairwise(cuts))

    best = min(largest([0, *cuts, len(needs)]) for cuts in itertools.combinations(possible, count - 1))
    cuts = balancing.balanced_cuts(loads, costs, count, math.inf)
    assert len(set(cuts)) == count + 1
    assert set(cuts[1:-1]) <= set(possible)
    assert largest(cuts) <= 1.1 * best
