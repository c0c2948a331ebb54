"""What a fitted model leaves to the CPU."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from passwright.backends.placed import refusal_of
from passwright.onnx.analysis.view import OnnxView
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.support import predicate


class Footprint(NamedTuple):
    """What a model costs beyond one partition. Conversions of its inputs and outputs don't count."""

    further_partitions: int = 0
    work_on_cpu: int = 0
    on_cpu: frozenset[str] = frozenset()
    """The names of the nodes there."""

    def is_no_worse_than(self, other: "Footprint") -> bool:
        has_no_more_cuts = self.further_partitions <= other.further_partitions
        return has_no_more_cuts and self.work_on_cpu <= other.work_on_cpu


def footprint_of(model: ir.Model, refusals: Mapping[str, str] | None) -> Footprint:
    """Count what the model costs, if a toolchain leaves the nodes of these `refusals` to the CPU."""
    if not refusals:
        return Footprint()
    view = OnnxView(model)
    plan = make_plan(view, Target([predicate(lambda node: refusal_of(node, refusals) is None)]))
    left = [at for at, op in enumerate(view.ops) if op.node.outputs[0].name in refusals and not op.converts_at_edge()]
    work = sum(max(view.work(at), 1) for at in left)
    return Footprint(max(len(plan.partitions) - 1, 0), work, frozenset(view.ops[at].name for at in left))
