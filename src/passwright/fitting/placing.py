"""Where the nodes of a fitted model run: as its runtime placed them, or else as the backend's rules say."""

import dataclasses

from passwright.backends.device import Device
from passwright.backends.placed import AsPlaced
from passwright.fitting.fitter import Candidate
from passwright.onnx.graph.quantisation import CONVERSIONS
from passwright.planning.assign import Target
from passwright.planning.explain import HELPS_TO_KEEP_OFF
from passwright.planning.plan import Plan
from passwright.planning.planner import make_plan
from passwright.planning.view import GraphView, Op

_NEGLIGIBLE_WORK = 0.001
"""A partition with less than this share of the work saves less than its call costs."""


def plan_as_measured(view: GraphView, target: Target[Device], fitted: Candidate, require_all: bool) -> Plan:
    """Plan a fitted model. If a toolchain placed its nodes, the plan says just that."""
    if fitted.measured.refusals is None:
        return _plan_without_preparation(view, target, require_all)
    (device,) = target.backends
    own = {node.name for node in fitted.prepared.model.graph}

    def cause(op: Op) -> str | None:
        if op.name in fitted.recipe.kept:
            return "it stays in float32, as a narrower format would overflow or miss the budget"
        is_added = op.name not in own and op.type not in CONVERSIONS
        return HELPS_TO_KEEP_OFF if fitted.recipe.off_device and is_added else None

    placed = AsPlaced(device, fitted.measured.refusals, cause)
    return make_plan(view, target.with_backends([placed]), require_all=require_all)


def _plan_without_preparation(view: GraphView, target: Target[Device], require_all: bool) -> Plan:
    """A plan whose first partitions go to the fallback, if they only prepare masks and indices for the next."""
    plan = make_plan(view, target, require_all=require_all)
    if target.pin or not (ahead := _preparatory_nodes(plan)):
        return plan
    return make_plan(view, dataclasses.replace(target, exclude=[*target.exclude, *ahead]), require_all=require_all)


def _preparatory_nodes(plan: Plan) -> list[str]:
    view = plan.placement.view
    partitions = [segment.members for segment in plan.placement.segments if segment.backend]
    work = [sum(map(view.work, members)) for members in partitions]
    count = next((at for at in range(len(work)) if sum(work[: at + 1]) > _NEGLIGIBLE_WORK * sum(work)), 0)
    return [view.ops[member].name for members in partitions[:count] for member in members]
