"""The runner on onnxruntime and OpenVINO."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.backends import OnnxRuntime, OpenVino
from passwright.onnx.rewriting.patterns import rule
from running.runtime_models import Faulty, X, assert_right, chain, model, reference
from support import NNAPI_OPS, needs

DET = model("g(float[N,2,2] x) => (float[N] y) { a = Relu(x) [det] d = Det(a) y = Neg(d) }")
BIG = model("g(int64[2] x) => (int64[2] y, float[2] f) { [add] y = Add(x, x) c = Cast<to=1>(y) f = Relu(c) }")
PAD = model(
    "g(float[3,4] x) => (float[3,1] y) <int64[4] p = {-1,2,1,-5}> { a = Relu(x) [pad] b = Pad(a, p) y = Neg(b) }"
)


def test_an_op_that_openvino_lacks_is_refused_alone():
    runner = pw.Runner(DET, "openvino")
    assert_right(runner, DET, {"x": X.reshape(3, 2, 2)})
    assert [(each.name, each.reason) for each in runner.plan.fallback] == [("det", "OpenVINO can't convert it")]
    assert [each.backend for each in runner.plan.partitions] == ["openvino", "openvino"]
    assert [each.name for each in pw.partition(DET, "openvino").fallback] == ["det"]


def test_large_integers_are_right_whether_they_come_first_or_later(caplog):
    large, small = {"x": np.array([2**40, 3])}, {"x": np.array([1, 3])}
    runner = pw.Runner(BIG, "openvino")
    assert_right(runner, BIG, small)
    assert not runner.faults
    assert_right(runner, BIG, large)
    assert "the fallback stood in" in caplog.text

    runner = pw.Runner(BIG, "openvino")  # the cache says that small values passed, which vouches for nothing here
    assert_right(runner, BIG, large)
    assert "add" in [fault.node for fault in runner.faults]


def test_an_overflow_inside_a_partition_is_narrowed_and_reproduced(tmp_path):
    square = model("g(int64[2] x) => (int64[2] y) { a = Neg(x) [square] y = Mul(a, a) }")
    runner = pw.Runner(square, "openvino", reproducer=tmp_path)
    assert_right(runner, square, {"x": np.array([2**20, 3])})
    (fault,) = runner.faults
    assert (fault.node, fault.kind, len(runner.plan.partitions)) == ("square", "miscomputed", 1)
    small, feed = Path(fault.reproducer, "model.onnx"), dict(np.load(Path(fault.reproducer, "inputs.npz")))
    assert [node.op_type for node in onnx.load(small).graph.node] == ["Mul"]
    assert [each.kind for each in faults_on(small, feed)] == ["miscomputed"]


def faults_on(source, feed):
    (runner := pw.Runner(source, "openvino"))(feed)
    return runner.faults


def test_the_cache_holds_a_reproducer_without_the_users_inputs(cache_folder):
    (fault,) = faults_on(model("g(int64[2] x) => (int64[2] y) { y = Mul(x, x) }"), {"x": np.array([2**20, 3])})
    assert sorted(each.name for each in Path(fault.reproducer).iterdir()) == ["fault.json", "model.onnx"]
    assert not list(cache_folder.rglob("*.npz"))


@pytest.mark.parametrize(
    ("dtype", "body", "later"),
    [
        ("int64", "p = Mul(x, x) y = Mod(p, x)", [3, 70_001]),
        ("int64", "y = ReduceSum(x)", [2**24 + 1, 2**28 + 3]),
        ("int32", "n = Neg(x) a = Abs(n) s = Sign(a) t = Add(s, s) y = Mod(a, t)", [2**24 + 1, 2**28 + 3]),
        ("int64", "f = Cast<to = 1>(x) p = Mul(f, f) y = Cast<to = 7>(p)", [3, 2**20]),
        ("int64", "c = Constant<value_int = 33554434>() y = Mod(c, x)", [3, 5]),
        ("float", "y = Relu(x)", [np.nan, 1]),
        ("float", "l = Log(x) y = Relu(l)", [-1, 1]),
    ],
)
def test_a_later_call_with_values_that_openvino_gets_wrong_is_right(dtype, body, later):
    source, kind = model(f"g({dtype}[2] x) => (y) {{ {body} }}"), dtype.replace("float", "float32")
    runner = pw.Runner(source, "openvino")
    assert_right(runner, source, {"x": np.array([1, 2], kind)})
    assert runner.plan.coverage == 1
    assert_right(runner, source, {"x": np.array(later, kind)})


def test_a_runtime_that_rounds_is_checked_again_at_another_magnitude():
    class Half(OnnxRuntime):
        precision, tolerance = "float16", pw.Tolerance(0.01)

        def compile(self, piece):
            run = super().compile(piece)
            return lambda feed: [np.clip(each, -65504, 65504) for each in run(feed)]

    runner = pw.Runner(square := model("g(float[2] x) => (y) { y = Mul(x, x) }"), Half())
    for each in ([1, 2], [1, 2000]):
        assert_right(runner, square, {"x": np.float32(each)})


@needs(onnxruntime="1.23")  # whose reference takes this Pad
def test_a_pad_that_aborts_openvino_does_not_take_this_process():
    runner = pw.Runner(PAD, "openvino")
    assert_right(runner, PAD, {"x": X})
    assert [each.name for each in runner.plan.fallback] == ["pad"]


@pytest.mark.parametrize("runtime", [OnnxRuntime, OpenVino, Faulty])
def test_shapes_vary_threads_share_and_results_stay(runtime):
    proto = chain("Relu", "Erf", "Neg", "Erf", "Identity")
    runner = pw.Runner(proto, runtime() & ~pw.ops("Erf"), threads=1)
    feeds = [{"v0": np.tile(X[:1], (at % 4, 1)) * (at - 20)} for at in range(1, 41)]
    feeds[5]["v0"].flags.writeable = False
    feeds[6]["v0"] = np.asfortranarray(feeds[6]["v0"])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(runner, feeds))
    assert (len(runner.plan.partitions), runner.faults) == (3, [])
    for feed, result in zip(feeds, results):
        np.testing.assert_allclose(result["v5"], reference(proto, feed)["v5"], atol=1e-5)


def test_a_rank_that_changes_between_calls():
    proto = model("g(float[N,4] x) => (float[] y) { s = Squeeze(x) y = Neg(s) }")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    runner = pw.Runner(proto, pw.ops("Neg"))
    assert_right(runner, proto, {"x": X})
    assert_right(runner, proto, {"x": X[:1]})
    assert (len(runner.plan.partitions), runner.faults) == (1, [])


def test_sizes_cross_from_onnxruntime_to_openvino():
    proto = model("g(float[N,4] x) => (float[N,4] y) { s = Shape(x) c = ConstantOfShape(s) y = Sub(c, x) }")
    runner = pw.Runner(proto, pw.ops("ConstantOfShape", "Sub") & OpenVino())
    assert_right(runner, proto, {"x": X})
    assert (runner.plan.coverage, runner.faults) == (pytest.approx(2 / 3), [])


AWKWARD = {
    "outputs that no node makes": "g(float[N,4] x) => (float[N,4] x, float[1] w, float[N,4] y) <float[1] w = {2}>"
    "{ y = Mul(x, w) }",
    "a sequence between backends": "g(float[N,4] x) => (float[4] y) <int64 i = {0}>"
    "{ a = Relu(x) s = SplitToSequence<keepdims=0>(a) b = SequenceAt(s, i) y = Neg(b) }",
    "a dtype that NumPy lacks": "g(float[N,4] x) => (float[N,4] y) { h = Cast<to=16>(x) f = Cast<to=1>(h) y = Erf(f) }",
    "an op that ONNX can't type": "g(float[N,4] x) => (float[N,4] y) { a = com.microsoft.Gelu(x) y = Neg(a) }",
    "a captured value": "g(float[N,4] x) => (float[N,4] y) <bool c = {1}> { a = Erf(x) y = If(c) <"
    "then_branch = t() => (float[N,4] p) { p = Neg(a) }, else_branch = e() => (float[N,4] q) { q = Relu(a) }> }",
    "a dead node": "g(float[N,4] x) => (float[N,4] y) { unused = Erf(x) y = Neg(x) }",
}


@pytest.mark.parametrize("text", AWKWARD.values(), ids=AWKWARD)
def test_awkward_cuts(text):
    proto = model(text)
    runner = pw.Runner(proto, pw.ops("Relu", "Neg", "Mul", "SequenceAt", "If") | pw.dtypes("bfloat16"), check=False)
    got = assert_right(runner, proto, {"x": X})
    assert runner.plan.partitions
    assert not any(np.shares_memory(array, X) for array in got.values())


def test_a_default_can_be_overridden():
    proto = model("g(float[N,4] x, float[1] w) => (float[N,4] y) <float[1] w = {2}> { y = Mul(x, w) }")
    runner = pw.Runner(proto, "openvino")
    for feed in ({"x": X}, {"x": X, "w": np.float32([5])}, {"x": X}):
        assert_right(runner, proto, feed)


def test_a_fused_model_is_planned_anew():
    proto = chain("Relu", "Erf", "Neg")
    runner = pw.Runner(pw.fuse(proto, pw.partition(proto, NNAPI_OPS)), NNAPI_OPS, check=False)
    assert_right(runner, proto, {"v0": X})
    assert len(runner.plan.partitions) == 2


def test_random_ops_pass_the_check_and_stay_random():
    proto = chain("RandomNormalLike", "Neg")
    for backend, partitioned in (("onnxruntime", 2), ("openvino", 1)):
        runner = pw.Runner(proto, backend)
        assert not np.array_equal(runner({"v0": X})["v2"], runner({"v0": X})["v2"])
        assert (len(runner.plan.partitions[0].nodes), runner.faults) == (partitioned, [])


@st.composite
def graphs(draw):
    nodes = []
    for at in range(1, draw(st.integers(2, 10))):
        op = draw(st.sampled_from(["Add", "Mul", "Tanh", "Erf", "Neg", "Identity"]))
        operands = ", ".join(f"v{draw(st.integers(0, at - 1))}" for _ in range(1 + (op in ("Add", "Mul"))))
        nodes.append(f"v{at} = {op}({operands})")
    outputs = ", ".join(f"float[N,4] v{at}" for at in sorted(draw(st.sets(st.integers(1, len(nodes)), min_size=1))))
    return model(f"g(float[N,4] v0) => ({outputs}) {{ {' '.join(nodes)} }}")


@settings(max_examples=30)
@given(graphs())
def test_any_plan_computes_what_the_model_does(proto):
    backends = {"first": pw.ops("Add", "Tanh"), "second": pw.ops("Mul", "Identity") & Faulty()}
    assert_right(pw.Runner(proto, backends, check=False), proto, {"v0": X / 2})


def test_bad_inputs_are_the_users_fault_and_no_backends():
    proto = model("g(int64[1] i) => (float[1] y) <float[2] w = {1, 2}> { y = Gather(w, i) }")
    runner = pw.Runner(proto)
    with pytest.raises(pw.InputError, match="on these inputs"):
        runner({"i": np.array([7])})
    assert runner({"i": np.array([1])})["y"] == 2
    with pytest.raises(pw.InputError, match="on these inputs"):
        runner({"i": np.array([7])})
    assert not runner.faults


def test_rewriting_toward_a_runtime_asks_it_about_new_nodes():
    proto = model("g(float[N,2,2] x) => (float[N] y) { a = Identity(x) b = Neg(a) c = Neg(b) y = Det(c) }")
    to_mul = rule("Neg")(lambda node, op: op.Mul(node.inputs[0], np.float32(-1)))
    result = pw.optimize(proto, passes=[to_mul], backend="openvino")
    assert [node.op_type for node in result.model.graph.node].count("Mul") == 2


def test_openvino_is_imported_late_and_sends_nothing(tmp_path):
    onnx.save(chain("Relu"), tmp_path / "model.onnx")
    script = """
import sys, passwright as pw
assert not {"numpy", "onnxruntime", "openvino"} & set(sys.modules)
import numpy
pw.Runner("model.onnx", "openvino")({"v0": numpy.ones((1, 4))})
import openvino_telemetry
assert not openvino_telemetry.Telemetry().consent
"""
    # CI=true makes OpenVINO send nothing even if passwright failed to opt out, which the last check would show.
    environment = os.environ | {"HOME": str(tmp_path), "CI": "true", "OPENVINO_TELEMETRY_OPTOUT": ""}
    script += "assert openvino_telemetry.Telemetry.opted_out_by_env()"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert not (tmp_path / "intel").exists()


def test_inputs_that_openvino_must_copy_outlive_the_call():
    proto = model("g(float[3,4] a, float[3,4] b) => (float[3,4] y) { y = Sub(a, b) }")
    assert_right(
        pw.Runner(proto, "openvino", check=False), proto, {"a": np.asfortranarray(X), "b": np.asfortranarray(-X)}
    )


LOG_OF_POSITIVES = "z = Greater(x, zero) l = Log(x) r = Relu(l)"
NORM = "p = Mul(x, x) m = ReduceMean(p) e = Add(m, one) s = Sqrt(e) n = Div(x, s)"


@pytest.mark.parametrize(
    ("dtype", "body", "ordinary", "wrong"),
    [
        ("float", f"{LOG_OF_POSITIVES} y = Where(z, r, x)", [-1, 0], [np.nan, 1]),
        ("float", f"{LOG_OF_POSITIVES} i = Cast<to=7>(l) k = Cast<to=7>(z) y = Where(z, i, k)", [-1, 0], [np.nan, 1]),
        ("float", f"{LOG_OF_POSITIVES} w = Where(z, r, x) y = Add(w, r)", [3, 1], [-1, 1]),
        ("float", f"{LOG_OF_POSITIVES} y = Where(z, x, r)", [3, 1], [-1, 1]),
        ("float", "n = IsNaN(x) c = Where(n, one, x) l = Log(c) y = Relu(l)", [np.nan, 2], [-1, 2]),
        ("float", f"{NORM} y = Relu(n)", [0, 0], [np.inf, 2]),
        ("int64", "s = Less(x, one) p = Mul(x, x) y = Where(s, p, x)", [2**20, -3], [-(2**20), 3]),
        ("int64", "a = Add(x, one) y = Equal(a, x)", [-7, 7], [2**25, 3]),
        ("int32", "m = ReduceMin(x) y = Greater(x, m)", [-7, 7], [2**25 + 1, 2**25]),
        ("int32", "y = Max(x, one)", [-7, 7], [2**25 + 1, 3]),
        ("uint8", "y = Add(x, x)", [0, 127], [200, 3]),
        ("uint8", "y = Sub(x, one)", [1, 255], [0, 3]),
    ],
)
def test_a_guard_trips_only_on_a_value_that_is_used(dtype, body, ordinary, wrong, caplog):
    source = model(f"g({dtype}[2] x) => (y) <{dtype} zero = {{0}}, {dtype} one = {{1}}> {{ {body} }}")
    runner, kind = pw.Runner(source, "openvino"), dtype.replace("float", "float32")
    for values in ([1, 2], ordinary):
        assert_right(runner, source, {"x": np.array(values, kind)})
    assert not runner.faults and "stood in" not in caplog.text
    assert_right(runner, source, {"x": np.array(wrong, kind)})
    assert "stood in" in caplog.text
