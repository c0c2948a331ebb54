import graphlib
import itertools
import json

import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx
import passwright as pw
from passwright.testing import parse_model
from random_graphs import BINARY, UNARY, graphs
from support import as_proto, assert_same_results, normal, op_types

OP_SETS = st.sets(st.sampled_from(UNARY + BINARY))
CHAIN = """(float[N,4] x) => (y) {
    ["/a/relu"] r = Relu(x)  ["/a/erf"] e = Erf(r)  ["/b/neg"] n = Neg(e)  ["/b/sin"] s = Sin(n)
    ["/b/cos"] c = Cos(s)  ["/c/abs"] b = Abs(c)  ["/c/add"] y = Add(b, r) }"""


def nodes_of(model):
    return [node for node in model.graph if node.op_type != "Constant"]


def is_acyclic(model, place):
    """Whether the graph stays acyclic once the nodes that share a place are merged."""
    edges = {}
    for node in nodes_of(model):
        before = {place.get(other, other) for other in node.predecessors()} - {place.get(node, node)}
        edges.setdefault(place.get(node, node), set()).update(before)
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError:
        return False
    return True


def places(plan):
    return {node: number for number, partition in enumerate(plan.partitions) for node in partition.nodes}


def names(plan):
    return [[node.name.rpartition("/")[2] for node in partition.nodes] for partition in plan.partitions]


@settings(max_examples=150)
@given(graphs(), OP_SETS)
def test_a_plan_is_as_small_as_brute_force_finds_and_computes_the_same(model, supported):
    plan = pw.partition(model, pw.ops(*supported))
    inside = [node for node in nodes_of(model) if node.op_type in supported]
    assert places(plan).keys() == set(inside)
    assert {refusal.node for refusal in plan.fallback} == set(nodes_of(model)) - set(inside)
    assert is_acyclic(model, places(plan))
    assert plan.lower_bound == len(plan.partitions)
    for choice in itertools.product(range(len(plan.partitions) - 1), repeat=len(inside)) if inside else ():
        assert not is_acyclic(model, dict(zip(inside, choice)))
    fused = as_proto(pw.fuse(model, plan))
    onnx.checker.check_model(fused, full_check=True)
    assert sum(node.domain == "passwright.backend" for node in fused.graph.node) == len(plan.partitions)
    assert_same_results(model, fused, {"x": normal(3, 4)})


@settings(max_examples=100)
@given(
    graphs(14),
    OP_SETS,
    OP_SETS,
    st.integers(1, 3),
    st.lists(st.tuples(*[st.sampled_from(UNARY + BINARY)] * 2), max_size=2),
)
def test_every_demand_holds_with_several_backends(model, first, second, min_size, together):
    plan = pw.partition(model, {"a": pw.ops(*first), "b": pw.ops(*second)}, min_size=min_size, together=together)
    place = places(plan)
    assert is_acyclic(model, place)
    assert plan.lower_bound <= len(plan.partitions)
    for partition in plan.partitions:
        assert len(partition.nodes) >= min_size
        assert {node.op_type for node in partition.nodes} <= {"a": first, "b": second}[partition.backend]
        assert together or partition.backend == "a" or first.isdisjoint(node.op_type for node in partition.nodes)
    for node in nodes_of(model):
        assert all(place.get(node) == place.get(u) for u in node.successors() if (node.op_type, u.op_type) in together)
    assert_same_results(model, pw.fuse(model, plan), {"x": normal(3, 4)})


@settings(max_examples=200)
@given(graphs(16), OP_SETS)
def test_cuts_cost_no_more_than_placing_nodes_earliest_or_latest(model, supported):
    def stages(nodes, neighbours):
        stage = {}
        for node in nodes:
            reached = max((stage[other] for other in neighbours(node) if other in stage), default=0)
            stage[node] = reached + (reached % 2 != (node.op_type in supported))
        return {node: number for node, number in stage.items() if number % 2}

    def crossings(place):
        values = [model.graph.inputs[0], *(node.outputs[0] for node in nodes_of(model))]
        ends = ([value.producer(), *value.consumers(), *[None] * value.is_graph_output()] for value in values)
        return sum(len({place.get(node) for node in nodes}) - 1 for nodes in ends)

    plan = pw.partition(model, pw.ops(*supported))
    earliest, latest = stages(nodes_of(model), ir.Node.predecessors), stages(nodes_of(model)[::-1], ir.Node.successors)
    assert crossings(places(plan)) <= min(crossings(earliest), crossings(latest))
    assert plan.boundary_bytes == crossings(places(plan)) * 16 * 4 * 4


def test_a_cut_slides_to_the_narrowest_value():
    model = parse_model("""(float[64,64] x) => (y) <int64[2] wide = {256, 256}> {
        [relu] r = Relu(x) [erf] e = Erf(r) [small] s = ReduceSum(e) [shrink] a = ReduceMax(r) [keep] k = Neg(a)
        [grow] g = Expand(k, wide) [add] y = Add(g, s) }""")
    first, second = names(pw.partition(model, ~pw.ops("Erf")))
    assert "shrink" in first
    assert "grow" in second


def test_no_recursion_by_the_length_of_the_graph():
    body = " ".join(
        f"v{at + 1} = {'Erf' if at % 1000 == 999 else 'Identity' if at % 2 else 'Sin'}(v{at})" for at in range(5000)
    )
    result = pw.optimize(parse_model(f"(float[N] v0) => (v5000) {{ {body} }}"), verify=False)
    plan = pw.partition(result.model, pw.ops("Sin") & pw.dtypes("float32"))
    assert op_types(pw.fuse(result.model, plan)) == [op for at in range(5) for op in (f"partition_{at}", "Erf")]


def test_explanations():
    plan = pw.partition(parse_model(CHAIN), pw.ops("Relu", "Neg", "Abs", "Add").named("npu"))
    assert [(refusal.name, refusal.reason) for refusal in plan.fallback][:1] == [("/a/erf", "Erf is not listed")]
    assert plan.path_between(1, 2) == ["/b/neg", "/b/sin", "/b/cos", "/c/abs"]
    assert [tuple(gain) for gain in plan.ranking()] == [(("Erf",), 2, 1), (("Cos", "Sin"), 2, 2)]
    for said in ("3 partitions on npu", "support Erf and 3 partitions become 2", "/b/cos", "kept from the next by Erf"):
        assert said in plan.explain()


def test_pins_and_exclusions_go_by_name_or_module():
    model, backends = parse_model(CHAIN), {"npu": pw.ops("Relu", "Neg"), "gpu": ~pw.ops("Erf")}
    plan = pw.partition(model, backends, pin={"b": "gpu"}, exclude="*/add")
    assert [partition.backend for partition in plan.partitions] == ["npu", "gpu"]
    assert names(plan) == [["relu"], ["neg", "sin", "cos", "abs"]]
    assert plan.fallback[-1].reason == "npu: excluded by '*/add'; gpu: excluded by '*/add'"
    with pytest.raises(pw.InputError, match="'/b/sin' can't be pinned to npu: Sin is not listed"):
        pw.partition(model, backends, pin={"b": "npu"})
    with pytest.raises(pw.InputError, match="matches '/a/rleu'; did you mean '/a/relu'"):
        pw.partition(model, backends, exclude="/a/rleu")
    with pytest.raises(pw.CoverageError, match="1 node would stay on the fallback, such as '/a/erf'"):
        pw.partition(model, backends, require_all=True)


def test_a_group_takes_in_what_lies_between_its_nodes():
    plan = pw.partition(parse_model(CHAIN), ~pw.ops("Sin"), together=[["/b/neg", "/b/cos"]])
    assert [refusal.name for refusal in plan.fallback] == ["/b/neg", "/b/sin", "/b/cos"]
    assert plan.fallback[0].reason.startswith("it stays with '/b/sin'")


def test_a_branch_is_supported_only_with_all_inside_it_and_its_captures_are_edges():
    model = parse_model("""(float[3] x, bool c) => (y) { r = Relu(x) e = Erf(r)
        y = If(c) <then_branch = a () => (float[3] p) { p = Neg(e) },
                   else_branch = b () => (float[3] q) { q = Sin(x) }> }""")
    assert pw.partition(model, pw.ops("Relu", "If", "Neg")).fallback[-1].reason == "inside it, Sin is not listed"
    plan = pw.partition(model, ~pw.ops("Erf"))
    assert len(plan.partitions) == 2
    assert pw.verify(model, pw.fuse(model, plan))


def test_fusing_twice_keeps_the_first_partitions():
    model = parse_model(CHAIN)
    once = pw.fuse(model, pw.partition(model, pw.ops("Sin")))
    twice = pw.fuse(once, pw.partition(once, ~pw.ops("Erf")))
    assert len(twice.functions) == 4
    assert pw.verify(model, twice)


def test_a_saved_plan_applies_again_but_not_to_another_graph(tmp_path):
    model, path = parse_model(CHAIN), tmp_path / "plan.json"
    plan = pw.partition(model, {"npu": pw.ops("Relu", "Neg"), "gpu": pw.ops("Abs", "Add")})
    plan.save(path)
    loaded = pw.load_plan(path, parse_model(CHAIN))
    assert loaded.explain() == plan.explain()
    assert as_proto(pw.fuse(model, loaded)) == as_proto(pw.fuse(model, plan))
    other = parse_model(CHAIN.replace("Add(b, r)", "Add(b, e)"))
    for refused in (lambda: pw.load_plan(path, other), lambda: pw.fuse(other, plan)):
        with pytest.raises(pw.InputError, match="made for another graph"):
            refused()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: plan.update(version=2), "format version 2"),
        (lambda plan: plan["stages"].reverse(), "before a node that it depends on"),
        (lambda plan: plan["stages"].pop(), "each node once"),
        (lambda plan: plan.pop("stages"), "lacks 'stages'"),
        (lambda plan: plan["stages"][0].update(nodes=3), "not a whole plan"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, damage, message):
    model, path = parse_model(CHAIN), tmp_path / "plan.json"
    pw.partition(model, pw.ops("Relu", "Add")).save(path)
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(pw.InputError, match=message):
        pw.load_plan(path, model)


def test_a_later_backend_is_asked_only_about_what_the_earlier_refuse():
    asked = []
    later = pw.predicate(lambda node: asked.append(node.op_type) or True).named("later")
    plan = pw.partition(parse_model("(float[2] x) => (y) { r = Relu(x) y = Erf(r) }"), [pw.ops("Relu"), later])
    assert (len(plan.partitions), asked) == (2, ["Erf"])
