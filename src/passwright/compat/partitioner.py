"""In place of `torch.fx.passes.infra.partitioner`, on passwright's planner."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from passwright.base.errors import LOG
from passwright.base.wording import printable
from passwright.compat.fuser_utils import fuse_by_partitions
from passwright.fx.analysis.view import FxView
from passwright.fx.graph.torch_internals import qualified_name
from passwright.planning.assign import Target, assign
from passwright.planning.scheduling import schedule
from passwright.planning.scheduling.groups import DisjointSets, reachable
from passwright.planning.scheduling.schedule import FALLBACK, Edges
from passwright.planning.support import predicate

__all__ = ["CapabilityBasedPartitioner", "Partition"]

_NEVER_COMPUTE = ("torch.ops.aten.view", "_operator.getitem")


class Partition:
    """`nodes` maps each node to its distance from the end of the graph, or to None."""

    def __init__(
        self, id: int | None = None, nodes: Iterable[Node] | None = None, node_orders: Iterable[int] | None = None
    ) -> None:
        members = list(nodes or ())
        orders = [None] * len(members) if nodes is None or node_orders is None else list(node_orders)
        if len(orders) != len(members):
            raise AssertionError(f"{len(orders)} node orders were given for {len(members)} nodes")
        self.id = id
        self.nodes: dict[Node, int | None] = dict(zip(members, orders))

    def __repr__(self) -> str:
        return repr(self.nodes)

    def add_node(self, node: Node, node_order: int | None = None) -> None:
        self.nodes[node] = node_order

    def remove_node(self, node: Node) -> None:
        self.nodes.pop(node)

    def size(self) -> int:
        return len(self.nodes)


class _Dependencies:
    def downstreams_of(self, node: Node) -> set[Node]:
        """Find all nodes that depend on this one. Holding them for every node would take quadratic memory."""
        return set(reachable(node.users, lambda each: each.users))


class CapabilityBasedPartitioner:
    """Groups the supported nodes into the fewest partitions, with each node as late as it can run."""

    def __init__(
        self,
        graph_module: GraphModule,
        operator_support: Any,
        allows_single_node_partition: bool = False,
        non_compute_ops: Sequence[str] | None = None,
        allowed_single_node_partition_ops: Sequence[str] | None = None,
        skip_horizontal_fusion: bool = False,
    ) -> None:
        self.graph_module, self.operator_support = graph_module, operator_support
        self.allows_single_node_partition = allows_single_node_partition
        self.non_compute_ops = [] if non_compute_ops is None else non_compute_ops
        self.allowed_single_node_partition_ops = allowed_single_node_partition_ops or []
        self.skip_horizontal_fusion = skip_horizontal_fusion
        self.dependency_viewer = _Dependencies()

    def propose_partitions(self) -> list[Partition]:
        """The partitions, from the last to run to the first."""
        vars(self).pop("_submodules", None)
        view = FxView(self.graph_module)
        for caution in view.cautions():
            LOG.warning(printable(caution))
        lanes = assign(view, Target([predicate(self._is_node_supported)])).lanes
        slots = schedule.latest(view.predecessors, lanes, schedule.earliest(view.predecessors, lanes).partitions)
        places = _joined_with_users(view.predecessors, lanes) if self.skip_horizontal_fusion else slots

        nodes, place_of = self.graph_module.graph.nodes, dict[Node, int | None]()
        for node in nodes:
            if node in view.index:
                place_of[node] = None if lanes[view.index[node]] == FALLBACK else places[view.index[node]]
                if node.target is operator.getitem and _is_only_indexed(whole := node.args[0]):
                    place_of[node] = place_of.get(whole)
        for node in nodes:  # a weight or an input joins the first of its users
            if node.op in ("get_attr", "placeholder") and self._is_node_supported(node):
                users = (user for user in node.users if user in view.index)
                first = min(users, key=lambda user: (slots[view.index[user]], place_of[user] is None), default=None)
                place_of[node] = first and place_of[first]
        members: dict[int, dict[Node, int | None]] = {}
        for order, node in zip(reversed(range(len(nodes))), nodes):
            if (place := place_of.get(node)) is not None:
                members.setdefault(place, {})[node] = order
        kept = [members[place] for place in sorted(members, reverse=True) if self._is_worthwhile(members[place])]
        return [Partition(number, each, each.values()) for number, each in enumerate(kept)]  # type: ignore[arg-type]

    def fuse_partitions(self, partitions: list[Partition], prefix: str = "fused_") -> GraphModule:
        """Fuse in place, and return the module."""
        return fuse_by_partitions(self.graph_module, [partition.nodes for partition in partitions], prefix)

    def partition_and_fuse(self, prefix: str = "fused_") -> GraphModule:
        return self.fuse_partitions(self.propose_partitions(), prefix=prefix)

    def remove_bookend_non_compute_ops(self, partitions: list[Partition]) -> None:
        """Take out the `non_compute_ops` that have no computing node of their partition before them, or none after."""
        for partition in partitions:
            idle = sorted(node for node in partition.nodes if _function_name(node) in self.non_compute_ops)
            leading, trailing = set(), set()
            for node in idle:
                if all(each in leading or each not in partition.nodes for each in node.all_input_nodes):
                    leading.add(node)
            for node in reversed(idle):
                if all(each in trailing or each not in partition.nodes for each in node.users):
                    trailing.add(node)
            for node in leading | trailing:
                partition.remove_node(node)

    def _is_node_supported(self, node: Node) -> bool:
        return bool(self.operator_support.is_node_supported(self._submodules, node))

    @functools.cached_property
    def _submodules(self) -> dict[str, Any]:
        return dict(self.graph_module.named_modules(remove_duplicate=False))

    def _is_worthwhile(self, nodes: Iterable[Node]) -> bool:
        if self.allows_single_node_partition:
            return True
        names = [name for name in map(_function_name, nodes) if name]
        computing = sum(name not in _NEVER_COMPUTE and name not in self.non_compute_ops for name in names)
        return computing + sum(name in self.allowed_single_node_partition_ops for name in names) > 1


def _function_name(node: Node) -> str | None:
    return _qualified_name(node.target) if node.op == "call_function" else None


_qualified_name = functools.lru_cache(maxsize=4096)(qualified_name)


def _is_only_indexed(value: object) -> bool:
    return isinstance(value, Node) and all(user.target is operator.getitem for user in value.users)


def _joined_with_users(predecessors: Edges, lanes: Sequence[int]) -> list[int]:
    """From the last node to the first, each joins the partitions of its users, wherever that makes no cycle.

    The place of a partition is the number of its last node.
    """
    parts, successors = DisjointSets(), schedule.reverse(predecessors)
    leaving = {node: set(users) for node, users in enumerate(successors)}
    last = list(range(len(lanes)))

    def would_close_a_cycle(pair: set[int]) -> bool:
        reached = {parts.find(user) for part in pair for user in leaving[part]} - pair
        waiting = list(reached)
        while waiting:
            waiting += (new := set(map(parts.find, leaving[waiting.pop()])) - reached)
            if not pair.isdisjoint(new):
                return True
            reached |= new
        return False

    for node in reversed(range(len(lanes))):
        if lanes[node] == FALLBACK:
            continue
        for user in successors[node]:
            pair = {parts.find(node), parts.find(user)}
            if lanes[user] != FALLBACK and len(pair) == 2 and not would_close_a_cycle(pair):
                users, end = set().union(*map(leaving.pop, pair)), max(last[part] for part in pair)
                parts.join(list(pair))
                root = parts.find(node)
                leaving[root], last[root] = {each for each in users if parts.find(each) != root}, end
    return [last[parts.find(node)] for node in range(len(lanes))]
