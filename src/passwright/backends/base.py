"""What passwright needs from a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

if TYPE_CHECKING:
    from passwright.verification.compare import Tolerance

Compiled = Callable[[dict[str, Any]], Sequence[Any]]
"""From a piece's inputs by name to its outputs in order. It must not write to the inputs."""


@dataclass(frozen=True)
class Piece:
    """Part of a model, as a standalone ONNX file with dtypes and ranks at its edges."""

    path: Path
    """The file is deleted once the method that got it returns."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    threads: int | None = None
    """How many threads one call may use. None leaves that to the runtime."""


class Backend(Support):
    """A support rule that can also run what it takes. Only `compile` must be written.

    A backend is copied to a child process to be tried, so its attributes should be its options and no more.
    """

    version: str | None = None
    """Outcomes are cached under this and the attributes. With None, nothing is cached."""
    tolerance: Tolerance | None = None
    """How far from the reference it may be, if it computes in less precision than the model's."""
    reentrant = False
    """Whether compiled pieces take calls from several threads, and return arrays that they never touch again.
    If not, the runner takes turns and copies the results."""
    timeout = 600.0
    """The seconds after which a trial counts as hung."""

    def compile(self, piece: Piece) -> Compiled:
        """Make the piece callable, or raise."""
        raise NotImplementedError

    def check(self, op: Op) -> Verdict:
        """What can be told from one node, without the runtime."""
        return Verdict(True, f"{op.type} is accepted")

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """Ask the runtime which nodes it refuses: a reason by the name of each one's first output.

        Raising refuses the piece as a whole, and its nodes are then asked about one by one.
        """
        return {}

    def _bind(self, view: GraphView) -> Support:
        if view.ir == "fx":
            from passwright.backends.exporting import Exportable

            return self & Exportable(view)
        if type(self).refusals is Backend.refusals:
            return self
        from passwright.backends.asking import Asked

        return self & Asked(self, view, vars(self).setdefault("_answers", {}))

    def _identity(self) -> str:
        """Equal for backends that behave alike, whatever a plan calls them."""
        options = {key: value for key, value in sorted(vars(self).items()) if key != "name" and key[0] != "_"}
        return f"{type(self).__module__}.{type(self).__qualname__} {self.version} {options}"
