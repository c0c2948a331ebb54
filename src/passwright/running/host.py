"""What running needs from an IR. Whatever the IR, a backend gets its partition as ONNX."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from passwright.backends.base import Backend, Compiled
from passwright.planning.view import GraphView
from passwright.verification.harness import InputSpec, Values

if TYPE_CHECKING:
    import onnx_ir as ir

Members = Sequence[int]
"""Numbers in the view, in an order in which they can run."""


class Host(ABC):
    """A model whose nodes can run in groups. Between groups, values go by name and in the IR's own types."""

    view: GraphView
    specs: Sequence[InputSpec] = ()
    results: Sequence[str]
    """The values that must last until `outputs` is called."""
    trials = 1000
    """How many trials narrowing may spend on one partition. What still fails then goes to the fallback whole."""
    fallback: Backend | None = None
    """The runtime that `on_fallback` uses, where that needs checking too."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """Equal for equal models with equal weights, across processes."""

    @abstractmethod
    def feed(self, given: object) -> Values:
        """The user's inputs, checked, in a dict of their own."""

    @abstractmethod
    def outputs(self, values: Values) -> Values:
        """What the caller gets once every node has run."""

    def overridden(self, feed: Values) -> frozenset[str]:
        """The inputs in the feed that this host has taken for constants."""
        return frozenset()

    def taking(self, overridden: frozenset[str]) -> Host:
        """The same model, with these as inputs."""
        return self

    def bars(self) -> dict[int, str]:
        """The nodes that must run on the fallback, with the reasons."""
        return {}

    def ties(self) -> list[list[str]]:
        """Groups of node names between which there can be no cut."""
        return []

    def has_effects(self, members: Members) -> bool:
        """Whether the group must run even if nothing takes its outputs."""
        return False

    @abstractmethod
    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the inputs and of the outputs of a group. Weights are not inputs."""

    @abstractmethod
    def piece(self, members: Members, values: Values) -> ir.Model:
        """The group as ONNX, with the same names at its edges. Raise a `Failure` if ONNX can't say it."""

    def arrays(self, values: Values) -> Values:
        """The values as a piece takes and gives them."""
        return values

    def adapted(self, members: Members, compiled: Compiled) -> Compiled:
        """Make a compiled piece take and give the IR's own types."""
        return compiled

    @abstractmethod
    def on_fallback(self, members: Members, threads: int | None, *, optimize: bool) -> Compiled: ...

    @abstractmethod
    def reference(self, members: Members, feeds: Sequence[Values]) -> list[Values] | None:
        """The right outputs of the group for each feed; None if the reference lacks one of its ops."""

    def refusal(self, error: Exception) -> Exception:
        """What to raise when even the fallback fails."""
        return error
