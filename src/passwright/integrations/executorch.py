"""An ExecuTorch `Partitioner` made from a support rule, for the authors of backends."""

from collections.abc import Callable, Iterable
from typing import Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram
from torch.fx import Node

from passwright.api.models import partition
from passwright.backends.targets import devices_from
from passwright.base.errors import InputError
from passwright.fx.analysis.view import FxOp, FxView
from passwright.fx.graph.program import program_of
from passwright.planning.plan import Plan

__all__ = ["RulePartitioner"]


class RulePartitioner(Partitioner):  # type: ignore[misc]
    """Delegates the nodes that a support rule or a table takes, in the fewest partitions, with their constants.

    `keep_whole` lists ATen overloads that ExecuTorch must not decompose wherever the rule takes them.
    The other options are those of `partition`.
    """

    def __init__(
        self, support: object, delegation_spec: DelegationSpec, *, keep_whole: Iterable[Any] = (), **options: Any
    ) -> None:
        super().__init__()
        if len(backends := devices_from(support)) > 1:
            raise InputError("a partitioner delegates to one backend; give ExecuTorch a list of partitioners")
        self._support, self._delegation_spec = backends[0], delegation_spec
        self._keep_whole, self._options = list(keep_whole), options
        self.plan: Plan | None = None
        """That of the latest program, which explains why each other node was left."""

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        """The ops to keep whole, and the test of whether the rule takes one."""
        view = FxView(ep)
        support = self._support.for_model(view)
        return self._keep_whole, lambda node: bool(support.check(FxOp(node, view.scope)))

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Tag the nodes of an edge program."""
        self.plan = partition(exported_program, self._support, **self._options)
        tags = {f"{each.backend}_{number}": each for number, each in enumerate(self.plan.partitions)}
        for tag, each in tags.items():
            for node in each.nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        # It spares only those inputs whose reader makes the new value.
        for node in program_of(exported_program).written_back():
            node.meta.pop("delegation_tag", None)
        return PartitionResult(exported_program, dict.fromkeys(tags, self._delegation_spec))
