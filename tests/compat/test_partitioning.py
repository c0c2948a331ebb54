"""The same calls on the drop-in support, partitioner and fuser, and on the installed originals."""

import copy
import itertools
import operator
import random

import pytest
import torch
from torch import nn
from torch.fx.passes import operator_support as torch_support
from torch.fx.passes.infra import partitioner as torch_partitioner
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.utils import fuser_utils as torch_fuser

import passwright as pw
from passwright.compat import fuser_utils, operator_support, partitioner

X = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.randn(4))
        self.register_buffer("offset", torch.randn(4))

    def forward(self, x):
        a = self.layer(x) + self.offset
        b = torch.add(a * self.gain, other=x.long())
        top = torch.max(torch.relu(b), dim=0)
        return top[0] + a, top[1] + 1


def named(module, *names):
    nodes = {node.name: node for node in module.graph.nodes}
    return [nodes[name] for name in names]


def refusing(*targets):
    return operator_support.create_op_support(lambda _, node: node.op.startswith("call") and node.target not in targets)


def test_operator_support_agrees():
    module = torch.fx.symbolic_trace(Network())
    ShapeProp(module).propagate(X)

    def answers(api):
        floats = [torch.float32]
        tables = [
            None,
            {"torch.nn.modules.linear.Linear": None, "long": None, "_operator.add": ((None, floats), {})},
            {"_operator.add": ((floats, floats, floats), {}), "torch.add": ((), {"other": floats, "absent": floats})},
            {"torch.add": ((floats,), {"other": [torch.int64]})},
        ]
        rules = [api.OperatorSupport(table) for table in tables]
        rules += [api.OpSupports.decline_if_input_dtype(torch.int64), api.OpSupports.decline_if_node_in_names({"add"})]
        rules += [api.chain(rules[1], rules[5]), api.any_chain(rules[1], rules[3]), api.chain(), api.any_chain()]
        assert all(isinstance(each, api.OperatorSupportBase) for each in rules)
        submodules = dict(module.named_modules())
        return [[each.is_node_supported(submodules, node) for node in module.graph.nodes] for each in rules]

    assert answers(operator_support) == answers(torch_support)


def test_dtypes_are_read_from_an_export_and_missed_in_a_bare_trace():
    support = operator_support.OpSupports.decline_if_input_dtype(torch.int64)
    (node,) = named(torch.export.export(Network(), (X,)), "add_1")
    assert not support.is_node_supported({}, node)
    with pytest.raises(KeyError, match="ShapeProp"):
        support.is_node_supported({}, *named(torch.fx.symbolic_trace(Network()), "relu"))


def proposed(api, module, support, bookends=False, **options):
    planner = api.CapabilityBasedPartitioner(module, support, **options)
    partitions = planner.propose_partitions()
    if bookends:
        planner.remove_bookend_non_compute_ops(partitions)
    return [[(node.name, order) for node, order in each.nodes.items()] for each in partitions]


@pytest.mark.parametrize("refused", [(), (torch.relu,), (torch.add,), ("long", torch.max), (operator.add,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"allows_single_node_partition": True},
        {"allows_single_node_partition": True, "skip_horizontal_fusion": True},
        {"non_compute_ops": ["_operator.add"]},
        {"non_compute_ops": ["_operator.add", "torch.relu"], "bookends": True},
        {"allowed_single_node_partition_ops": ["_operator.mul"]},
    ],
    ids=str,
)
def test_the_same_partitions_are_proposed(refused, options):
    def names(api):
        found = proposed(api, torch.fx.symbolic_trace(Network()), refusing(*refused), **options)
        return sorted(sorted(name for name, _ in each) for each in found)

    assert names(partitioner) == names(torch_partitioner)


def random_graph(rng):
    graph = torch.fx.Graph()
    values = [graph.placeholder("x")]
    for _ in range(25):
        target = rng.choice([torch.sin, torch.cos, torch.neg, operator.add, operator.mul])
        values.append(
            graph.call_function(target, tuple(rng.choices(values[-5:], k=1 + (target.__module__ != "torch"))))
        )
    graph.output([value for value in values if not value.users])
    return torch.fx.GraphModule({}, graph)


def test_random_graphs_get_the_same_nodes_in_no_more_partitions():
    support = refusing(torch.neg, operator.mul)
    for seed in range(60):
        module, options = random_graph(random.Random(seed)), {"allows_single_node_partition": True}
        ours = proposed(partitioner, module, support, **options)
        theirs = proposed(torch_partitioner, module, support, **options)
        assert sorted(itertools.chain(*ours)) == sorted(itertools.chain(*theirs))
        assert len(ours) <= len(theirs)
        for vertical in (False, True):
            planner = partitioner.CapabilityBasedPartitioner(copy.deepcopy(module), support, True, None, None, vertical)
            fused = planner.partition_and_fuse("part_")
            assert fused is planner.graph_module
            assert "part_0" in dict(fused.named_children())
            torch.testing.assert_close(fused(X), module(X))


def test_subclass_hooks_and_attributes():
    def scenario(api):
        class OnlyAdds(api.CapabilityBasedPartitioner):
            def _is_node_supported(self, node):
                return node.target is operator.add

        module = torch.fx.symbolic_trace(Network())
        planner = OnlyAdds(module, None, allows_single_node_partition=True)
        first, second = named(module, "add", "relu")
        partition = api.Partition(7, [first], [3])
        partition.add_node(second)
        partition.remove_node(first)
        with pytest.raises(AssertionError):
            api.Partition(0, [first], [])
        downstream = sorted(node.name for node in planner.dependency_viewer.downstreams_of(second))
        return downstream, repr(planner.propose_partitions()), partition.id, partition.size(), repr(partition)

    assert scenario(partitioner) == scenario(torch_partitioner)


@pytest.mark.parametrize("names", [["add", "mul"], ["add", "add_1"], ["layer", "offset", "add", "long"], ["relu"]])
@pytest.mark.parametrize("as_tuple", [False, True])
def test_the_steps_of_fusing_agree(names, as_tuple):
    def scenario(api):
        module = torch.fx.symbolic_trace(Network())
        nodes = api.topo_sort(named(module, *names)[::-1])
        if not api.validate_partition(nodes):
            with pytest.raises(AssertionError):
                api.fuse_as_graphmodule(module, nodes, "piece")
            with pytest.raises(AssertionError):
                api.fuse_by_partitions(module, [dict.fromkeys(nodes)])
            return None
        order, nodes = [node.name for node in nodes], sorted(nodes)
        piece, inputs, outputs = api.fuse_as_graphmodule(module, nodes, "piece", always_return_tuple=as_tuple)
        api.insert_subgm(module, piece, inputs, outputs)
        api.erase_nodes(module, nodes)
        torch.fx.passes.tools_common.legalize_graph(module)
        module.recompile()
        whole = torch.fx.symbolic_trace(Network())
        api.fuse_by_partitions(whole, [dict.fromkeys(named(whole, *names))], always_return_tuple=as_tuple)
        for each in (module, whole):
            torch.testing.assert_close(each(X), Network()(X))
        return order, module.piece.code, str(inputs), str(outputs), sorted(whole.state_dict())

    assert scenario(fuser_utils) == scenario(torch_fuser)


def with_a_write(x):
    a = x + 1
    b = a * 2
    a.neg_()
    return b + a, x.sin()


def test_a_partition_may_not_carry_a_read_past_a_write():
    module = torch.fx.symbolic_trace(with_a_write)
    assert not fuser_utils.validate_partition(named(module, "mul", "add_1"))
    nodes = named(module, "mul", "sin")
    fuser_utils.insert_subgm(module, *fuser_utils.fuse_as_graphmodule(module, nodes, "piece"))
    fuser_utils.erase_nodes(module, nodes)
    module.recompile()
    torch.testing.assert_close(module(X), with_a_write(X))


def test_foreign_nodes_and_overlapping_partitions_are_refused_before_any_change():
    module, other = torch.fx.symbolic_trace(Network()), torch.fx.symbolic_trace(Network())
    graph = str(module.graph)
    for second in (named(other, "relu"), named(module, "add")):
        with pytest.raises(AssertionError):
            fuser_utils.fuse_by_partitions(module, [named(module, "add"), second])
    assert str(module.graph) == graph


def test_a_second_fusion_overwrites_nothing():
    module = torch.fx.symbolic_trace(lambda x: x.sin().cos())
    for op in ("sin", "cos"):
        fuser_utils.fuse_by_partitions(module, [named(module, op)])
    torch.testing.assert_close(module(X), X.sin().cos())


def test_weights_inside_a_partition_stay_shared_after_a_cast():
    support = operator_support.OpSupports.decline_if_node_in_names({"relu"})
    fused = partitioner.CapabilityBasedPartitioner(torch.fx.symbolic_trace(Network()), support).partition_and_fuse()
    reference = Network().double()
    assert fused.double().fused_1.offset is fused.offset
    for module in (fused, reference):
        module.offset.add_(1)
        module.gain.data.mul_(2)
    for module in (fused, copy.deepcopy(fused)):
        torch.testing.assert_close(module(X.double()), reference(X.double()))


@pytest.mark.parametrize("seed", range(30))
def test_without_horizontal_fusion_the_partitions_are_torchs(seed):
    rng, graph = random.Random(seed), torch.fx.Graph()
    values = [graph.placeholder("x")]
    for _ in range(12):
        values.append(
            graph.call_function(rng.choice([torch.add, torch.mul, torch.sub]), tuple(rng.choices(values[-5:], k=2)))
        )
    graph.output([value for value in values if not value.users])
    module, options = (
        torch.fx.GraphModule({}, graph),
        {"allows_single_node_partition": True, "skip_horizontal_fusion": True},
    )
    ours, torchs = (proposed(api, module, refusing(torch.sub), **options) for api in (partitioner, torch_partitioner))
    assert sorted(ours) == sorted(torchs)


def test_nested_getitems_stay_with_their_tuple():
    graph = torch.fx.Graph()
    pair = graph.call_function(torch.atleast_1d, (graph.call_function(torch.relu, (graph.placeholder("x"),)),))
    inner = graph.call_function(operator.getitem, (graph.call_function(operator.getitem, (pair, 0)), 0))
    graph.output(graph.call_function(torch.relu, (inner,)))
    found = proposed(
        partitioner, torch.fx.GraphModule({}, graph), refusing(torch.atleast_1d), allows_single_node_partition=True
    )
    assert sorted([name for name, _ in each] for each in found) == [["relu"], ["relu_1"]]


def test_unknown_calls_that_freeze_the_order_are_warned_of(caplog):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(random.choice, (graph.placeholder("x"),)))
    module = torch.fx.GraphModule({}, graph)
    assert "nothing may move across 1 call" in pw.partition(module, pw.ops("relu")).explain()
    assert "whose effects are not known" in caplog.text
    assert "whose effects are not known" in pw.optimize(module, verify=False).notes[0]
