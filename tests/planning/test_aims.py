"""Plans for several backends that minimise partitions or latency."""

import itertools
import random

import numpy as np
import pytest

import passwright as pw
from passwright.backends import OnnxRuntime
from passwright.testing import parse_model
from running.runtime_models import assert_right, chain, layers
from support import assert_same_results, command, normal, saved

PAIRS = chain(*["Relu", "Erf"] * 10)
NARROW, WIDE = pw.ops("Relu").named("narrow"), pw.ops("Relu", "Erf").named("wide")


def test_a_second_backend_no_longer_makes_a_plan_worse():
    by_priority = pw.partition(PAIRS, [NARROW, WIDE])
    assert len(by_priority.partitions) == 20
    assert "--minimize partitions would give 1 partition, with 0 nodes on the fallback" in by_priority.explain()
    fewest = pw.partition(PAIRS, [NARROW, WIDE], minimize="partitions")
    assert [(each.backend, len(each.nodes)) for each in fewest.partitions] == [("wide", 20)]
    assert "--minimize" not in fewest.explain()


def test_the_ranking_counts_nodes_that_a_later_backend_has():
    assert [tuple(gain) for gain in pw.partition(PAIRS, [NARROW, WIDE]).ranking()] == [(("Erf",), 1, 10)]


def test_pins_and_required_nodes_hold():
    pinned = pw.partition(PAIRS, [NARROW, WIDE], minimize="partitions", pin={"n0": "narrow"})
    assert [each.backend for each in pinned.partitions] == ["narrow", "wide"]
    halves, model = [NARROW, pw.ops("Erf").named("other")], chain("Relu", "Relu", "Erf")
    alone = pw.partition(model, halves, minimize="partitions")
    assert [each.reason for each in alone.fallback] == ["the plan is in fewer partitions without it"]
    assert pw.partition(model, halves, minimize="partitions", require_all=True).coverage == 1
    with pytest.raises(pw.InputError, match="'partitions' or 'latency'"):
        pw.partition(model, halves, minimize="bytes")


def random_case(seed):
    rng, lines, before = random.Random(seed), [], []
    for node in range(9):
        before.append(rng.choices(range(max(node - 3, 0), node), k=2) if node else [])
        lines.append(f"[n{node}] v{node} = Add({', '.join(f'v{other}' for other in before[-1]) or 'x, x'})")
    model = parse_model(f"(float[2] x) => ({', '.join(f'v{node}' for node in range(9))}) {{ {' '.join(lines)} }}")
    takers = [set(rng.sample(range(3), rng.choice([1, 1, 2, 2, 3]))) for _ in before]
    names = [[f"n{node}" for node in range(9) if lane in takers[node]] for lane in range(3)]
    return model, [pw.names(*each).named(f"b{lane}") for lane, each in enumerate(names)], before, takers


def optimum(before, takers):
    for count in range(1, len(before)):
        for lanes in itertools.product(range(3), repeat=count):
            done = set()
            for lane, node in itertools.product(lanes, range(len(before))):
                done |= {node} if lane in takers[node] and done.issuperset(before[node]) else set()
            if len(done) == len(before):
                return count
    return len(before)


def test_on_random_graphs_it_is_near_the_optimum_and_never_worse_than_one_backend():
    gaps = []
    for seed in range(150):
        model, backends, before, takers = random_case(seed)
        whole = pw.partition(model, backends, minimize="partitions", require_all=True)
        gaps.append(len(whole.partitions) - optimum(before, takers))
        singles = [len(pw.partition(model, each).partitions) for each in backends]
        assert len(pw.partition(model, backends, minimize="partitions").partitions) <= min(filter(None, singles))
        if seed < 10:
            assert_same_results(model, pw.fuse(model, whole), {"x": normal(2)})
    assert min(gaps) == 0 and max(gaps) <= 1 and np.mean(gaps) < 0.05


def table(folder, name, text):
    (folder / f"{name}.toml").write_text(text)
    return folder / f"{name}.toml"


@pytest.mark.parametrize(("crossing_ms", "partitions"), [(0, 4), (1000, 0)])
def test_a_table_gives_a_throughput_and_the_price_of_a_crossing(tmp_path, crossing_ms, partitions):
    npu = table(tmp_path, "npu", f'ops = ["MatMul"]\nGFLOPS = 1e9\ncrossing-ms = {crossing_ms}\ntransfer_gbps = 1e9')
    plan = pw.partition(layers(4, 256), npu, minimize="latency", inputs={"v0": normal(64, 256)})
    assert len(plan.partitions) == partitions and 0 < plan.predicted_seconds < 1
    assert "predicted to take" in plan.explain()


def test_only_the_nodes_that_pay_for_their_crossing_are_moved(tmp_path):
    npu = table(tmp_path, "npu", 'ops = ["MatMul"]\ngflops = 1e9\ncrossing_ms = 1')
    model = parse_model(
        """(float[900,900] x, float[2,2] z) => (y) {
        [large] a = MatMul(x, x) b = ReduceMax(a) c = Mul(z, b) [small] y = MatMul(c, c) }"""
    )
    (only,) = pw.partition(model, npu, minimize="latency").partitions
    assert [node.name for node in only.nodes] == ["large"]


@pytest.mark.parametrize("line", ["gflops = 0", "crossing_ms = -1", 'transfer_gbps = "fast"', "gflops = nan"])
def test_a_speed_must_be_a_number(tmp_path, line):
    with pytest.raises(pw.InputError, match=f"'{line.split()[0]}', expected a number"):
        pw.table(table(tmp_path, "npu", f'ops = ["Relu"]\n{line}'))


def test_a_backend_that_is_measured_to_be_slow_gets_nothing():
    class Slow(OnnxRuntime):
        def compile(self, piece):
            import time

            compiled = super().compile(piece)
            return lambda feed: time.sleep(0.02) or compiled(feed)

    runner = pw.Runner(model := layers(2), [Slow().named("slow"), "onnxruntime"], minimize="latency")
    assert_right(runner, model, {"v0": normal(2, 32)})
    assert "slow" not in [each.backend for each in runner.plan.partitions]


def test_a_node_is_timed_with_what_prepares_its_weights():
    timed = []

    class Recording(OnnxRuntime):
        version = None

        def compile(self, piece):
            timed.append(tuple(piece.inputs))
            return super().compile(piece)

    model = parse_model(
        """(float[4,2] x) => (y) <float[2,2] w = {1, 2, 3, 4}> {
        negated = Neg(w) a = Tanh(x) turned = Transpose(negated) b = MatMul(a, turned) y = MatMul(b, turned) }"""
    )
    pw.Runner(model, Recording(optimize=False), minimize="latency", check=False)({"x": normal(4, 2)})
    assert ("a",) in timed and ("a", "turned") not in timed


def test_bench_prints_the_prediction_beside_the_measurement(tmp_path, capsys):
    np.savez(tmp_path / "feed.npz", x=normal(4))
    model = saved(tmp_path / "m.onnx", "(float[4] x) => (y) { y = Tanh(x) }")
    printed = command(capsys, "bench", model, "--inputs", tmp_path / "feed.npz", "--minimize", "Latency", "--runs", 3)
    assert printed.status == 0 and "the plan, as predicted" in printed.out


def test_a_pin_outranks_the_least_size():
    plan = pw.partition(chain("Relu", "Erf"), [NARROW, WIDE], pin={"n1": "wide"}, min_size=3)
    assert [each.backend for each in plan.partitions] == ["wide"]
