"""What a picture of a plan shows: its lanes, each segment's work and bytes, and the refusals."""

from collections import Counter
from dataclasses import dataclass, field

from passwright.planning.plan import Plan
from passwright.planning.scheduling import transfer_cost
from passwright.planning.scheduling.schedule import FALLBACK


@dataclass
class Block:
    """One segment: a partition, or a gap that the fallback runs."""

    lane: int
    members: list[int]
    work: int
    partition: int | None
    """Its number; None for a gap."""
    bytes_in: int = 0
    bytes_out: int = 0
    """Both are counted for partitions only, as values that pass between gaps stay where they are."""
    successor: int | None = None
    """The block of the next partition on the same backend."""
    path: list[int] = field(default_factory=list)
    """The nodes that keep it apart from its successor."""
    readers: list[int] = field(default_factory=list)
    """The nodes of other lanes that read its results."""


@dataclass
class Lane:
    name: str
    colour: str
    """The name of one of the stylesheet's colours."""
    nodes: int = 0
    work: int = 0


class Layout:
    """The blocks of a plan in running order, and their lanes: the backends', then the fallback's."""

    COLOURS = ("blue", "green", "violet", "pink", "cyan")

    def __init__(self, plan: Plan) -> None:
        numbers = {name: number for number, name in enumerate(dict.fromkeys(plan.placement.backends))}
        self.lanes = [Lane(name, self.COLOURS[number % len(self.COLOURS)]) for name, number in numbers.items()]
        self.lanes.append(Lane("fallback", "amber"))
        self.work = [plan.placement.view.work(node) for node in range(len(plan.placement.slots))]
        partitions = {segment: number for number, segment in enumerate(plan.placement.partition_segments)}
        self.blocks: list[Block] = []
        for number, segment in enumerate(plan.placement.segments):
            lane = numbers[segment.backend] if segment.backend else len(numbers)
            work = sum(self.work[node] for node in segment.members)
            block = Block(lane, segment.members, work, partitions.get(number))
            self.blocks.append(block)
            self.lanes[lane].nodes += len(block.members)
            self.lanes[lane].work += block.work
        self._count_bytes(plan)
        self._trace_paths(plan)
        self._find_readers(plan)

    @property
    def total_work(self) -> int:
        return sum(lane.work for lane in self.lanes)

    def _count_bytes(self, plan: Plan) -> None:
        entering: Counter[int] = Counter()
        leaving: Counter[int] = Counter()
        for flow in plan.placement.view.flows():
            home, *readers = transfer_cost.places(flow, plan.placement.slots)
            if elsewhere := set(readers) - {home}:
                size = plan.placement.view.nbytes(flow.value)
                leaving[home] += size
                for place in elsewhere:
                    entering[place] += size
        for block in self.blocks:
            if (place := transfer_cost.place(plan.placement.slots[block.members[0]])) != FALLBACK:
                block.bytes_in, block.bytes_out = entering[place], leaving[place]

    def _find_readers(self, plan: Plan) -> None:
        block_of = {node: block for block in self.blocks for node in block.members}
        for node, block in block_of.items():
            makers = {id(block_of[each]): block_of[each] for each in plan.placement.view.predecessors[node]}
            for maker in makers.values():
                if maker.lane != block.lane and maker.partition is not None:
                    maker.readers.append(node)

    def _trace_paths(self, plan: Plan) -> None:
        latest: dict[int, int] = {}
        for partition, at in enumerate(plan.placement.partition_segments):
            lane = self.blocks[at].lane
            if lane in latest:
                earlier = self.blocks[plan.placement.partition_segments[latest[lane]]]
                earlier.successor, earlier.path = at, plan.placement.path_between(latest[lane], partition)
            latest[lane] = partition


def refusal_counts(plan: Plan) -> list[tuple[tuple[str, str], int]]:
    """How many nodes are on the fallback for each op and reason, the commonest first."""
    return Counter((refusal.op, refusal.reason) for refusal in plan.fallback).most_common()
