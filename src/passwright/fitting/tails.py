"""The tail of a model: the nodes after one whose result has a size that depends on the data, such as NonZero."""

from typing import NamedTuple, cast

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts, is_static
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.walk import is_standard, label, op_name, reads
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

_SIZED_BY_DATA = ("NonMaxSuppression", "NonZero", "Unique")
_MOST_WORK = 0.05
"""If more of the work comes after it at fixed sizes, that is no tail, and is worth a partition of its own."""


class Tail(NamedTuple):
    start: ir.Node
    nodes: frozenset[str]
    """Their names, which a node keeps in another dtype."""

    @property
    def reason(self) -> str:
        return f"the sizes after '{label(self.start)}' ({op_name(self.start)}) depend on the data"


def tail_of(view: OnnxView) -> Tail | None:
    nodes: dict[ir.Node, None] = {}
    fixed_work, facts = 0, view.facts
    for number, node in enumerate(op.node for op in view.ops):
        if any(value.producer() in nodes for value in reads(node)) or _is_sized_by_data(node, facts):
            nodes[node] = None
            fixed_work += view.work(number) if is_static(node, facts) else 0
    if not nodes or fixed_work > _MOST_WORK * sum(map(view.work, range(len(view.ops)))):
        return None
    return Tail(next(iter(nodes)), frozenset(map(label, nodes)))


class BeforeTail(Support):
    """Refuses the tail whole. A device with fixed shapes could take bits of it, each at the cost of a partition."""

    def __init__(self, tail: Tail | None = None) -> None:
        self._tail = tail

    def for_model(self, view: GraphView) -> Support:
        return BeforeTail(tail_of(cast(OnnxView, view)))

    def check(self, op: Op) -> Verdict:
        if self._tail is not None and op.name in self._tail.nodes:
            return Verdict(False, self._tail.reason)
        return Verdict(True, "its sizes don't depend on the data")


def _is_sized_by_data(node: ir.Node, facts: Facts) -> bool:
    if is_standard(node, "Compress"):
        return facts.tensor(node.inputs[1]) is None
    return is_standard(node, *_SIZED_BY_DATA)
