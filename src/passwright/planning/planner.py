"""From a view and a target to a plan."""

from passwright.base.errors import InputError
from passwright.base.wording import counted, printable
from passwright.planning import explain
from passwright.planning.assign import Objection, Target, assign
from passwright.planning.fastest import fastest
from passwright.planning.placement import Placement
from passwright.planning.plan import Plan
from passwright.planning.scheduling import transfer_cost
from passwright.planning.scheduling.schedule import FALLBACK
from passwright.planning.support import Support
from passwright.planning.view import OUTSIDE, Flow, GraphView


class CoverageError(InputError):
    """No node went to a backend, or every node had to and some could not. `plan` says which."""

    def __init__(self, plan: Plan) -> None:
        first, count = plan.fallback[0], counted(len(plan.fallback), "node")
        example = f"'{first.name}': {first.reason}"
        said = f"{count} would stay on the fallback, such as {example}"
        if not plan.partitions:
            said = f"no node would run on the backend: {said}"
        super().__init__(printable("; ".join([said, *explain.remedies(plan.placement)])))
        self.plan = plan


def make_plan(view: GraphView, target: Target[Support], *, require_all: bool = False) -> Plan:
    assignment = assign(view, target.bind(view))
    units = assignment.units
    assignment.require_all = require_all
    costs = target.costs
    lanes, first = fastest(view, assignment, costs) if costs else assignment.chosen(target.minimize)

    def unit_flows() -> list[Flow]:
        if isinstance(units.of, range):
            return view.flows()
        unit_of = {OUTSIDE: OUTSIDE, **dict(enumerate(units.of))}
        return [Flow(f.value, unit_of[f.producer], [unit_of[user] for user in f.consumers]) for f in view.flows()]

    slots = transfer_cost.cheapest(units.predecessors, lanes, first, unit_flows, view.nbytes)
    if assignment.undersized(slots):
        slots = first.slots
    causes = []
    if target.min_size > 1:
        causes.append(f"its partition would have fewer than {target.min_size} nodes")
    if target.minimize:
        causes.append(f"the plan is {'quicker' if costs else 'in fewer partitions'} without it")
    left_out = Objection(", or ".join(causes))
    objections = {
        node: assignment.objections.get(node, left_out) for node, unit in enumerate(units.of) if lanes[unit] == FALLBACK
    }
    backends = [target.backends[lane].name for lane in first.partitions]
    placed = [slots[unit] for unit in units.of]
    predicted = costs.predicted(placed, first.partitions, view.flows(), view.nbytes) if costs else None
    plan = Plan(Placement(view, placed, backends, objections, assignment, predicted))
    if require_all and objections:
        raise CoverageError(plan)
    return plan


def with_inner_plans(plan: Plan, target: Target[Support]) -> Plan:
    """The plan, with partitions inside the bodies of the nodes that no backend takes whole."""
    inner_target = Target(target.backends, exclude=target.exclude, min_size=target.min_size)
    refused = (node for node, objection in plan.placement.objections.items() if objection.missing)
    views = {name: view for node in refused for name, view in plan.placement.view.bodies(node).items()}
    plans = {name: with_inner_plans(make_plan(view, inner_target), target) for name, view in views.items()}
    return Plan(plan.placement, {name: inner for name, inner in plans.items() if inner.partitions})
