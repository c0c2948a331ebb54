"""Where the nodes of a fitted model run: as its runtime placed them, or else as the backend's rules say."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.narrowing import HIDES_A_SHAPE
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.planning.planner import make_plan
from passwright.planning.support import Support, Verdict, predicate
from passwright.planning.view import GraphView, Op

_NEGLIGIBLE_WORK = 0.001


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
    """`refusals` are the nodes that the runtime left to the CPU."""
    if not refusals:
        return Footprint()
    view = OnnxView(model)
    plan = make_plan(view, Target([predicate(lambda node: node.outputs[0].name not in refusals)]))
    left = [at for at, op in enumerate(view.ops) if op.node.outputs[0].name in refusals and not _is_at_edge(op.node)]
    work = sum(max(view.work(at), 1) for at in left)
    return Footprint(max(len(plan.partitions) - 1, 0), work, frozenset(view.ops[at].name for at in left))


def _is_at_edge(node: ir.Node) -> bool:
    source = node.inputs[0] if is_standard(node, "Cast", "DequantizeLinear", "QuantizeLinear") else None
    return source is not None and (source.producer() is None or node.outputs[0].is_graph_output())


def plan_as_measured(
    view: GraphView,
    target: Target[Device],
    refusals: Mapping[str, str] | None,
    kept: Collection[str],
    require_all: bool,
) -> Plan:
    """`refusals` are the nodes that the runtime left to the CPU when the model ran, if it placed them itself.

    `kept` are the names of those that stay in float32.
    """
    if refusals is None:
        return _plan_without_preparation(view, target, require_all)
    (device,) = target.backends
    return make_plan(view, target.with_backends([_AsPlaced(device, refusals, kept)]), require_all=require_all)


def _plan_without_preparation(view: GraphView, target: Target[Device], require_all: bool) -> Plan:
    """A plan whose first partitions go to the fallback, if they only prepare masks and indices for the next."""
    plan = make_plan(view, target, require_all=require_all)
    if target.pin or not (ahead := _preparatory_nodes(plan)):
        return plan
    return make_plan(view, dataclasses.replace(target, exclude=[*target.exclude, *ahead]), require_all=require_all)


class _AsPlaced(Support):
    def __init__(self, device: Device, refusals: Mapping[str, str], kept: Collection[str]) -> None:
        self.name, self._refusals, self._runtime, self._kept = device.name, refusals, device.runtime, frozenset(kept)
        self._rules = device.restriction & device

    def check(self, op: Op) -> Verdict:
        if (reason := self._refusals.get(op.node.outputs[0].name)) is None:
            return Verdict(True, f"{self.name} takes {op.type}")
        if op.name in self._kept:
            return Verdict(False, "it stays in float32, as a narrower format would overflow or miss the budget")
        if op.node.doc_string == HIDES_A_SHAPE:
            return Verdict(False, HIDES_A_SHAPE)
        said = self._rules.check(op)  # they may know more than that the node was left
        return Verdict(False, self._runtime.why_refused(op) or reason) if said else said


def _preparatory_nodes(plan: Plan) -> list[str]:
    view = plan.placement.view
    partitions = [segment.members for segment in plan.placement.segments if segment.backend]
    work = [sum(map(view.work, members)) for members in partitions]
    count = next((at for at in range(len(work)) if sum(work[: at + 1]) > _NEGLIGIBLE_WORK * sum(work)), 0)
    return [view.ops[member].name for members in partitions[:count] for member in members]
