"""Running ExecuTorch's own lowering, to see which nodes of a program a partitioner takes, and why it leaves others."""

import contextlib
import logging
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from torch.export import ExportedProgram
from torch.fx import Node

from passwright.fx.graph.edge import is_edge
from passwright.fx.graph.nodes import names_of
from passwright.fx.graph.program import Exported

_ORIGIN = "passwright_origin"
"""The key, in a node's `custom` metadata, of its name. Decompositions hand that metadata on to what they make."""


def refusals(program: ExportedProgram, partitioner: Any) -> dict[str, str]:
    """By the name of each node of which some part is left out of every delegate, the reason. It changes the program."""
    watcher = _Watcher(partitioner)
    for node in program.graph.nodes:
        node.meta["custom"] = {**node.meta.get("custom", {}), _ORIGIN: node.name}
    with contextlib.suppress(_Seen):
        _lower(program, watcher)
    return watcher.refusals


def count_delegates(program: ExportedProgram, partitioner: Any) -> float:
    """Lower the program and count its delegates. Infinite if the vendor's compiler fails."""
    try:
        lowered = _lower(Exported(program).clone(), partitioner)
    except Exception:
        return math.inf
    return sum(getattr(node.target, "__name__", "") == "executorch_call_delegate" for node in lowered.graph.nodes)


def serialised(program: ExportedProgram, partitioner: Any) -> bytes:
    """What a `.pte` file of the program would hold. It may change the program."""
    with _quietly():
        return bytes(to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer)


class _Seen(Exception):
    """Ends a lowering before the vendor's compiler runs."""


class _Watcher(Partitioner):  # type: ignore[misc]
    def __init__(self, partitioner: Any) -> None:
        super().__init__()
        self._partitioner, self.refusals = partitioner, dict[str, str]()

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self._partitioner.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> Any:
        said: dict[Node, str] = {}

        def hear(_: object, node: Node, reason: str) -> None:
            said.setdefault(node, " ".join(str(reason).split()))

        with (
            mock.patch.object(WhyNoPartition, "__call__", hear),
            mock.patch.object(WhyNoPartitionReporter, "report_reject", hear),
        ):
            tagged = self._partitioner(exported_program).tagged_exported_program
        calls = [n for n in tagged.graph.nodes if n.op == "call_function" and n.target is not operator.getitem]
        origins = {node: origin for node in calls if (origin := node.meta.get("custom", {}).get(_ORIGIN))}
        delegated = {origin for node, origin in origins.items() if "delegation_tag" in node.meta}
        varying = Exported(tagged).following_inputs()
        for node, origin in origins.items():
            is_ahead = origin in delegated and node not in varying  # such as the cast of a scalar, which cuts nothing
            if "delegation_tag" not in node.meta and not is_ahead and (origin not in self.refusals or node in said):
                self.refusals[origin] = f"{names_of(node)[0]} is refused" + (f": {said[node]}" if node in said else "")
        raise _Seen


def _lower(program: ExportedProgram, partitioner: Any) -> Any:
    """Lower a program to the edge dialect with a partitioner. It may change the program."""
    with _quietly():
        if is_edge(program.graph):
            return to_backend(program, partitioner)
        config = EdgeCompileConfig(_check_ir_validity=False)
        return to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config).exported_program()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the vendors, whose logs are no concern of a user who asked for no lowering."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
