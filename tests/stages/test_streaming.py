"""Many feeds through a split model: in this process, and on Ray."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import passwright as pw
from passwright.stages.ray_cluster import kept_private
from passwright.testing import parse_model
from running.runtime_models import layers, reference
from support import normal

MODEL = layers(4)
FEEDS = [{"v0": normal(2, 32, seed=seed)} for seed in range(5)]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    path = tmp_path_factory.mktemp("split") / "model.onnx"
    pw.optimize(MODEL, passes=[], external_data=True, output=path)
    return pw.split(path, path.with_name("stages"), stages=2)


def assert_in_order(results, feeds):
    for result, feed in zip(results, feeds, strict=True):
        np.testing.assert_allclose(result["v4"], reference(MODEL, feed)["v4"], atol=1e-5)


def assert_streams(runner):
    taken, buffer = [], {"v0": normal(2, 32)}

    def refilled():
        for feed in FEEDS:
            taken.append(np.copyto(buffer["v0"], feed["v0"]))
            yield buffer

    results = runner.map(refilled(), in_flight=3)
    first = next(results)
    assert len(taken) <= 3
    assert_in_order([first, *results], FEEDS)

    results = runner.map([FEEDS[0], {"v0": normal(2, 5)}, FEEDS[1]])
    before = next(results)
    with pytest.raises(pw.InputError, match=r"feed 1: .*'v0'"):
        next(results)
    assert_in_order([before, *results], FEEDS[:2])


@pytest.mark.parametrize("options", [{}, {"resident": False}, None], ids=["resident", "not resident", "whole"])
def test_results_come_in_order_and_a_bad_feed_fails_alone(manifest, options):
    with pw.Runner(MODEL if options is None else manifest, check=False, **options or {}) as runner:
        assert_streams(runner)


def test_stages_are_cut_by_time_where_the_weights_are_elsewhere(tmp_path):
    squares = " ".join(f"m{at} = MatMul(v{at}, v{at}) v{at + 1} = Tanh(m{at})" for at in range(8))
    model = parse_model(
        f"(float[400,400] v0) => (y) <float[400] w = {{{', '.join(['1'] * 400)}}}> {{ {squares} y = Add(v8, w) }}"
    )
    manifest = pw.split(model, tmp_path / "stages", stages=2, balance="time", verify=False)
    first = pw.load(manifest.with_name(json.loads(manifest.read_text())["stages"][0]["file"]))
    assert 2 <= sum(node.op_type == "MatMul" for node in first.graph) <= 6


def test_ray_is_for_split_models():
    with pytest.raises(pw.InputError, match="stages of a split model"):
        pw.Runner(MODEL, ray=True)


def test_on_two_nodes_a_killed_actor_loses_nothing(manifest, tmp_path):
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    with kept_private() as options:
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(**options, num_cpus=1, object_store_memory=2**27)
            ray.init(cluster.address, log_to_driver=False)
            with pw.Runner(manifest, ray=True, check=False) as runner:
                assert_streams(runner)
                where = [
                    each.__ray_call__.remote(lambda _: (os.getpid(), ray.get_runtime_context().get_node_id()))
                    for each in runner._engine.actors
                ]
                (process, node), (_, other_node) = ray.get(where)
                assert node != other_node
                results = runner.map(FEEDS * 6)
                seen = [next(results) for _ in range(5)]
                os.kill(process, signal.SIGKILL)
                assert_in_order([*seen, *results], FEEDS * 6)
            with pytest.raises(pw.InputError, match="closed"):
                runner(FEEDS[0])
            assert ray.is_initialized()
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_a_private_cluster_stays_on_this_machine_and_leaves_no_process(manifest, tmp_path):
    pytest.importorskip("ray")
    np.savez(tmp_path / "feed.npz", **FEEDS[0])
    words = ["run", manifest, "--ray", "--inputs", tmp_path / "feed.npz", "-o", tmp_path / "out.npz"]
    started = psutil.Popen([sys.executable, "-m", "passwright", *words], stdout=subprocess.DEVNULL)
    addresses, children = set(), {}
    while started.poll() is None:
        try:
            for each in (started, *started.children(recursive=True)):
                children[each] = " ".join(each.cmdline()) or children.get(each, "")
                addresses |= {end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end}
            started.wait(0.3)
        except psutil.Error:
            pass
    assert started.returncode == 0 and addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in line for line in children.values())
    alive = psutil.wait_procs(children, timeout=20)[1]
    assert [children[each] for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert_in_order([np.load(tmp_path / "out.npz")], FEEDS[:1])
