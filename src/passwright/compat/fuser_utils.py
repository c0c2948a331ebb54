"""In place of `torch.fx.passes.utils.fuser_utils`. A partition is valid only if it keeps effects in order too."""

import weakref
from collections.abc import Collection, Iterable, Sequence

from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.tools_common import NodeList, legalize_graph  # noqa: F401 - people import them from here

from passwright.fx.analysis.effects import Effects
from passwright.fx.frontend import fusing
from passwright.fx.graph.program import program_of
from passwright.fx.graph.subgraph import Subgraph, subgraph
from passwright.fx.graph.torch_internals import is_erased
from passwright.passes.errors import OrderError
from passwright.passes.ordering import stable_order

__all__ = [
    "erase_nodes",
    "fuse_as_graphmodule",
    "fuse_by_partitions",
    "insert_subgm",
    "topo_sort",
    "validate_partition",
]

_SOURCES: weakref.WeakKeyDictionary[GraphModule, frozenset[str]] = weakref.WeakKeyDictionary()
"""The names of the nodes that each module from `fuse_as_graphmodule` was copied from."""


def topo_sort(nodes: Sequence[Node]) -> list[Node]:
    """The nodes with each after its inputs, and otherwise in the order given."""
    at = {node: number for number, node in enumerate(nodes)}
    edges = [(at[each], at[node]) for node in nodes for each in node.all_input_nodes if each in at]
    return [nodes[number] for number in _ordered([node.name for node in nodes], edges)]


def validate_partition(partition: Collection[Node]) -> bool:
    """Whether the nodes can run as one, with nothing that must come between them."""
    try:
        return not partition or bool(_running_order(next(iter(partition)).graph, [partition]))
    except AssertionError:
        return False


def fuse_as_graphmodule(
    gm: GraphModule,
    nodes: Sequence[Node],
    module_name: str,
    partition_lookup_table: dict[Node, int | None] | None = None,
    *,
    always_return_tuple: bool = False,
) -> tuple[GraphModule, tuple[Node, ...], tuple[Node, ...]]:
    """Copy nodes into a new module. Return it, the nodes of `gm` that it takes, and those that it stands for.

    A placeholder among the nodes moves into the module, and so is not among those that it takes.
    """
    _check_members(gm, nodes)
    ordered = next((members for number, members in _running_order(gm.graph, [nodes]) if number == 0), [])
    members = [*sorted(node for node in nodes if node.op == "placeholder"), *ordered]
    module, inputs, outputs = subgraph(program_of(gm), members, module_name, always_tuple=always_return_tuple)
    _SOURCES[module] = frozenset(node.name for node in ordered)
    return module, inputs, outputs


def insert_subgm(
    gm: GraphModule,
    sub_gm: GraphModule,
    orig_inputs: tuple[Node, ...],
    orig_outputs: tuple[Node, ...],
    insertion_point: Node | None = None,
) -> GraphModule:
    """Call `sub_gm` from `gm`, and use its results in place of `orig_outputs`."""
    insertion_point = insertion_point or max(orig_outputs, default=None)
    if insertion_point is None:
        raise AssertionError("a module without outputs needs an insertion_point; pass the last node of its partition")
    sources = [node for node in gm.graph.nodes if node.name in _SOURCES.get(sub_gm, ())]
    if insertion_point in sources:  # bring them together, so that the call can stand where they all did
        output = gm.graph.output_node()
        for _, members in _running_order(gm.graph, [sources]):
            for node in members:
                output.prepend(node)
        insertion_point = sources[-1]
    name = program_of(gm).free_name(type(sub_gm).__name__)
    gm.add_submodule(name, sub_gm)
    with gm.graph.inserting_before(insertion_point.next):
        results = fusing.call(gm.graph, name, Subgraph(sub_gm, orig_inputs, orig_outputs), orig_inputs)
    for old, new in zip(orig_outputs, results):
        old.replace_all_uses_with(new)
    return gm


def erase_nodes(gm: GraphModule, nodes: Sequence[Node]) -> None:
    """Erase nodes that are given in running order."""
    for node in nodes[::-1]:
        gm.graph.erase_node(node)


def fuse_by_partitions(
    gm: GraphModule,
    partitions: Sequence[Collection[Node]],
    prefix: str = "fused_",
    always_return_tuple: bool = False,
) -> GraphModule:
    """Replace each partition of `gm` by a call to a new submodule, numbered in the order given."""
    for partition in partitions:
        _check_members(gm, partition)
    program = program_of(gm)
    names = dict(zip(range(len(partitions)), fusing.unused_names(program, prefix)))
    groups = [fusing.NodeGroup(names.get(number), members) for number, members in _running_order(gm.graph, partitions)]
    fusing.fuse_groups(gm.graph, groups, program, always_tuple=always_return_tuple)
    return gm


def _check_members(gm: GraphModule, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.graph is not gm.graph or is_erased(node):
            raise AssertionError(f"'{node.name}' is not in the graph of this module")


def _running_order(graph: Graph, partitions: Sequence[Collection[Node]]) -> list[tuple[int, list[Node]]]:
    """Each partition with its number, and each other node alone with -1, in an order in which they can run."""
    numbers = {node: number for number, partition in enumerate(partitions) for node in partition}
    if len(numbers) < sum(len(set(partition)) for partition in partitions):
        raise AssertionError("a node is in two partitions")
    grouped: dict[Node | int, list[Node]] = {}
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            grouped.setdefault(numbers.get(node, node), []).append(node)
    units = sorted(grouped.values(), key=lambda members: members[-1])
    unit_of = {node: at for at, members in enumerate(units) for node in members}
    needs = [(node, node.all_input_nodes) for node in unit_of]
    if graph.owning_module is not None:
        needs += Effects(program_of(graph.owning_module)).constraints()
    edges = {(unit_of[each], unit_of[node]) for node, earlier in needs for each in earlier if each in unit_of}
    order = _ordered([members[0].name for members in units], [(a, b) for a, b in edges if a != b])
    return [(numbers.get(units[at][0], -1), units[at]) for at in order]


def _ordered(names: Sequence[str], edges: Iterable[tuple[int, int]]) -> list[int]:
    try:
        return stable_order(names, edges)
    except OrderError as error:
        raise AssertionError(f"Invalid partition, found dependency cycles: {error}") from None
