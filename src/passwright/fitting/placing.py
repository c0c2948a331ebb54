"""What the plan for a fitted model takes into account, beyond the backend's rules."""

from collections.abc import Mapping

from passwright.planning.plan import Plan
from passwright.planning.support import Support, Verdict
from passwright.planning.view import Op

_NEGLIGIBLE_WORK = 0.001


class AsPlaced(Support):
    """A runtime's own placement of one model, as it was seen when the model ran there."""

    def __init__(self, backend: Support, refusals: Mapping[str, str]) -> None:
        self.name, self._backend, self._refusals = backend.name, backend, refusals

    def check(self, op: Op) -> Verdict:
        if (reason := self._refusals.get(op.node.outputs[0].name)) is None:
            return Verdict(True, f"{self.name} takes {op.type}")
        said = self._backend.check(op)  # it may know more than that the node was left
        return Verdict(False, reason) if said else said


def preparatory_nodes(plan: Plan) -> list[str]:
    """The names of the nodes in the first partitions, if those only prepare masks and indices for the next."""
    view = plan.placement.view
    partitions = [stage.members for stage in plan.placement.stages if stage.backend]
    work = [sum(map(view.work, members)) for members in partitions]
    count = next((at for at in range(len(work)) if sum(work[: at + 1]) > _NEGLIGIBLE_WORK * sum(work)), 0)
    return [view.ops[member].name for members in partitions[:count] for member in members]
