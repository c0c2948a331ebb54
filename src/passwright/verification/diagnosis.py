"""What `diagnose` finds out: where a backend's error comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from passwright.verification.verdict import finite


class ErrorSource(NamedTuple):
    """A node, or all nodes of an op type, with the error that the outputs would have if nothing else erred."""

    op: str
    nodes: tuple[str, ...]
    error: float
    """NaN where it was not measured."""

    def __str__(self) -> str:
        others = f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else ""
        return f"'{self.nodes[0]}'{others} ({self.op}{'' if math.isnan(self.error) else f', {self.error:.2g}'})"


class Overflow(NamedTuple):
    """A node at which a value leaves float16's range."""

    node: str
    op: str
    peak: float
    """The greatest magnitude that it should reach."""
    cause: str


class LayerFormat(NamedTuple):
    """How one layer with weights was quantised."""

    node: str
    op: str
    format: str
    bytes: int
    error: float
    """The L2 error that the outputs would have if only this layer's weights were rounded."""
    weights: int = 0
    """How many numbers its weight has."""


class Attempt(NamedTuple):
    """One choice of formats that the search measured, or whose figures it can tell from the layers' own."""

    bytes: int
    """Of the layers' weights."""
    error: float
    seconds: float | None = None
    """The time of a call, if the search went by that."""
    is_measured: bool = True


@dataclass(frozen=True)
class ErrorRanking:
    """Where a backend's error comes from. Errors are L2 distances relative to the outputs' norms."""

    backend: str
    error: float
    nodes: list[ErrorSource]
    """The worst nodes, worst first."""
    ops: list[ErrorSource]
    """Each op type that errs, worst first."""
    overflows: list[Overflow]
    in_context: list[str]
    """Where the backend is right node by node but wrong as a whole: the first wrong node, and those before it."""
    notes: list[str]
    layers: Sequence[LayerFormat] = ()
    """For a quantised model, the `node`, `op`, `format`, `bytes` and `error` of each layer, worst first."""
    attempts: Sequence[Attempt] = ()
    """For a quantised model, the `bytes` and the `error` of all that the search tried."""

    all_nodes: Sequence[tuple[str, str, str]] = ()
    """The name, the op type and the module of each node of the model, of which `nodes` holds the worst."""

    @property
    def node_count(self) -> int:
        return len(self.all_nodes)

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {key: each for key, each in vars(self).items() if key != "all_nodes"} | {
            "node_count": self.node_count,
            "error": finite(self.error),
            "nodes": [{"node": each.nodes[0], "op": each.op, "error": finite(each.error)} for each in self.nodes],
            "ops": [{"op": each.op, "count": len(each.nodes), "error": finite(each.error)} for each in self.ops],
            "overflows": [each._asdict() for each in self.overflows],
            "layers": [each._asdict() for each in self.layers],
            "attempts": [each._asdict() | {"error": finite(each.error)} for each in self.attempts],
        }
