"""Faults are found, narrowed, reported and remembered."""

import os

import numpy as np
import pytest

import passwright as pw
from running.runtime_models import Faulty, X, assert_right, chain, model, reference
from support import normal

OPS = ("Relu", "Neg", "Tanh", "Abs", "Sin", "Neg", "Tanh", "Cos")
CHAIN = chain(*OPS)


@pytest.mark.parametrize("kind", ["refused", "crashed", "miscomputed"])
def test_each_guilty_node_goes_to_the_fallback_and_no_other(kind, caplog):
    runner = pw.Runner(CHAIN, Faulty(kind, "Sin" if kind == "crashed" else "Tanh"))
    assert_right(runner, CHAIN, {"v0": X})
    guilty = ["n4"] if kind == "crashed" else ["n2", "n6"]
    assert [(fault.node, fault.kind) for fault in runner.faults] == [(name, kind) for name in guilty]
    assert [each.name for each in runner.plan.fallback] == guilty
    assert kind in runner.plan.explain()
    assert runner.faults[0].reproducer in caplog.text


def test_a_hang_is_a_crash():
    backend, proto = Faulty("hangs", "Sin"), chain("Sin")
    backend.timeout = 1
    runner = pw.Runner(proto, backend)
    assert_right(runner, proto, {"v0": X})
    assert "no answer" in runner.faults[0].detail


def test_a_fault_that_needs_two_nodes():
    runner = pw.Runner(CHAIN, Faulty("miscomputed", "Abs", "Sin"))
    assert_right(runner, CHAIN, {"v0": X})
    (fault,) = runner.faults
    assert [node.op_type for node in pw.load(f"{fault.reproducer}/model.onnx").graph] == ["Abs", "Sin"]
    assert len(runner.plan.fallback) == 1


@pytest.mark.parametrize("rows", ["N", "M"], ids=["one name for two sizes", "a name each"])
def test_rounding_that_the_model_amplifies_is_no_fault(rows):
    nodes = "m = MatMul(a, b) s = Mul(m, gain) y = Sin(s) z = Relu(c)"
    inputs = f"float[N,64] a, float[64,64] b, float[{rows},4] c"
    proto = model(f"g({inputs}) => (float[N,64] y, float[{rows},4] z) <float gain = {{1000}}> {{ {nodes} }}")
    feed = {"a": normal(3, 64), "b": normal(64, 64, seed=1), "c": X}
    runner = pw.Runner(proto, Faulty("rounded"))
    assert np.abs(runner(feed)["y"] - reference(proto, feed)["y"]).max() > 1e-3
    assert not runner.faults and not runner.plan.fallback


def test_a_node_taken_from_one_backend_goes_to_the_next():
    runner = pw.Runner(CHAIN, [Faulty("refused", "Sin"), "onnxruntime"])
    assert_right(runner, CHAIN, {"v0": X})
    assert [each.backend for each in runner.plan.partitions] == ["faulty", "onnxruntime", "faulty"]


def test_outcomes_are_cached_and_a_damaged_cache_is_rebuilt(tmp_path, cache_folder):
    log = tmp_path / "log"

    def probes(proto=CHAIN, version="1", **options):
        log.write_text("")
        backend = Faulty("miscomputed", "Sin", log=str(log))
        backend.version = version
        runner = pw.Runner(proto, backend, **options)
        assert_right(runner, proto, {"v0": X})
        assert [fault.op for fault in runner.faults] == ["Sin"]
        return bool(set(log.read_text().split()) - {str(os.getpid())})

    assert [probes(), probes(), probes(recheck=True), probes(version="2")] == [True, False, True, True]
    assert probes(chain("Sin", "Neg"))
    for damage in (lambda text: text[:40], lambda text: text.replace('"4":', '"3":')):
        for entry in cache_folder.glob("*.json"):
            entry.write_text(damage(entry.read_text()))
        assert [probes(), probes()] == [True, False]


def test_a_cache_that_cannot_be_written_costs_only_time(cache_folder):
    cache_folder.write_text("a file, and no folder")
    runner = pw.Runner(proto := chain("Sin"), Faulty("miscomputed", "Sin"))
    assert_right(runner, proto, {"v0": X})
    assert runner.faults[0].reproducer is None


def test_an_op_that_only_the_backend_has(caplog):
    proto = model("g(float[N,4] x) => (float[N,4] y) <float[N,4] t> { a = Neg(x) t = own.Twice(a) y = Relu(t) }")
    np.testing.assert_array_equal(pw.Runner(proto, Faulty())({"x": X})["y"], np.maximum(-2 * X, 0))
    assert "is not checked" in caplog.text
    with pytest.raises(pw.InputError, match="own:Twice"):
        pw.Runner(proto)({"x": X})


def test_tuning_drops_a_partition_that_loses():
    runner = pw.Runner(proto := chain("Relu", "Erf", "Sin"), Faulty("slow", "Sin") & ~pw.ops("Erf"), tune=True)
    assert_right(runner, proto, {"v0": X})
    assert "n2" in [each.name for each in runner.plan.fallback]
    assert "faster without" in runner.plan.explain()


@pytest.mark.parametrize("backend", ["onnxruntime", pw.ops("Erf")])
def test_the_fallback_loses_an_optimisation_that_changes_results(backend):
    proto = model(
        "g(float[N,4] x) => (float[N,4] y) <float s = {0.5}, float t = {0.02}, uint8 z = {128}> {"
        "a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) "
        "c = QuantizeLinear(b, t, z) y = DequantizeLinear(c, t, z) }"
    )
    runner = pw.Runner(proto, backend)
    assert_right(runner, proto, {"x": X})
    assert [fault.kind for fault in runner.faults] == ["miscomputed"]
