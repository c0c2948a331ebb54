"""Everything that the public functions ask of an IR, beyond what the pass manager does."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.passes.dialect import dialect_of
from passwright.passes.rules import RewritingDialect

if TYPE_CHECKING:
    from passwright.planning.plan import Plan
    from passwright.planning.view import GraphView
    from passwright.verification.harness import Harness


class Frontend(RewritingDialect):
    """One IR. Its `builtins` hold a pipeline called `default`, and a pass called `lower`."""

    @abstractmethod
    def view(self, model: Any) -> GraphView:
        """The model for the planner. It stays as it is."""

    @abstractmethod
    def fuse(self, model: Any, plan: Plan) -> Any:
        """Apply a plan to a private copy of its model. Raise, through `Placement.check_fits`, for any other."""

    @abstractmethod
    def harness(self, model: Any, file: StrPath | None = None) -> Harness:
        """`file` is where the model was read from, if it has not changed since."""

    @abstractmethod
    def state_ranges(self, model: Any, text: str) -> None:
        """Write the ranges of the inputs into the model's metadata, from where its harness reads them."""

    def advice(self, model: Any) -> list[str]:
        """What the user could do for a better result."""
        return []


def frontend_of(source: object) -> Frontend:
    dialect = dialect_of(source)
    if not isinstance(dialect, Frontend):
        raise InputError(
            f"a {type(source).__name__} is not a model; give a path, an ONNX ModelProto or ir.Model, "
            "or a torch GraphModule or ExportedProgram"
        )
    return dialect
