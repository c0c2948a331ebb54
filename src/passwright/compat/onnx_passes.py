"""In place of `onnx_ir.passes`. It needs no torch."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, final

import onnx_ir as ir

from passwright.base.errors import first_line
from passwright.compat.constraints import name_of
from passwright.passes import errors
from passwright.passes.dialect import dialect_named

__all__ = [
    "FunctionalPass",
    "InPlacePass",
    "InvariantError",
    "PassBase",
    "PassError",
    "PassManager",
    "PassResult",
    "PostconditionError",
    "PreconditionError",
    "Sequential",
    "functionalize",
]


class InvariantError(ir.passes.InvariantError):
    """A condition of a pass does not hold."""


class PreconditionError(InvariantError, ir.passes.PreconditionError):
    """The model going in is not what the pass requires."""


class PostconditionError(InvariantError, ir.passes.PostconditionError):
    """The model coming out is not what the pass ensures."""


class PassError(ir.passes.PassError):
    """A pass failed, or did not do as it declared."""


@dataclasses.dataclass
class PassResult:
    model: ir.Model
    modified: bool


def _is_result(candidate: object) -> bool:
    """Whether it is a `PassResult`, ours or onnx_ir's."""
    return hasattr(candidate, "model") and hasattr(candidate, "modified")


class PassBase(abc.ABC):
    """A pass that declares what becomes of the model it is given, and is held to that."""

    @property
    @abc.abstractmethod
    def in_place(self) -> bool:
        """Whether it returns the model that it was given."""

    @property
    @abc.abstractmethod
    def changes_input(self) -> bool:
        """Whether it may change the model that it was given."""

    @property
    def destructive(self) -> bool:
        """Whether it spoils the model that it was given, and returns another."""
        return self.changes_input and not self.in_place

    @abc.abstractmethod
    def call(self, model: ir.Model) -> PassResult:
        """Do the work."""

    def requires(self, model: ir.Model) -> None:  # noqa: B027
        """Raise if the model going in won't do."""

    def ensures(self, model: ir.Model) -> None:  # noqa: B027
        """Raise if the model coming out won't do."""

    def __call__(self, model_or_result: Any, /) -> PassResult:
        model = model_or_result.model if _is_result(model_or_result) else model_or_result
        with self._failing_as(PreconditionError, "Pre-condition"):
            self.requires(model)
        result = self.call(model)
        if not _is_result(result):
            raise TypeError(f"'{name_of(self)}' returned a {type(result).__name__}, which should be type PassResult")
        with self._failing_as(PostconditionError, "Post-condition"):
            self.ensures(result.model)
        if self.in_place != (result.model is model):
            returned = "another model" if self.in_place else "the model that it was given"
            raise PassError(
                f"'{name_of(self)}' is declared {'' if self.in_place else 'not '}in-place, but returned {returned}"
            )
        return result if isinstance(result, PassResult) else PassResult(result.model, result.modified)

    @contextlib.contextmanager
    def _failing_as(self, kind: type[InvariantError], condition: str) -> Iterator[None]:
        try:
            yield
        except kind:
            raise
        except Exception as error:
            raise kind(f"{condition} for pass '{name_of(self)}' failed: {first_line(error)}") from error


class InPlacePass(PassBase):
    """A pass that edits the model it is given."""

    @property
    @final
    def in_place(self) -> bool:
        return True

    @property
    @final
    def changes_input(self) -> bool:
        return True


class FunctionalPass(PassBase):
    """A pass that returns a new model, and leaves the one it is given alone."""

    @property
    @final
    def in_place(self) -> bool:
        return False

    @property
    @final
    def changes_input(self) -> bool:
        return False


class Sequential(PassBase):
    """Runs passes once, in order."""

    def __init__(self, *passes: Any) -> None:
        if not passes:
            raise ValueError(f"a {name_of(self)} must take at least one pass")
        self.passes = passes

    @property
    def in_place(self) -> bool:
        return all(each.in_place for each in self.passes)

    @property
    def changes_input(self) -> bool:
        return bool(self.passes[0].in_place or self.passes[0].changes_input)

    def call(self, model: ir.Model) -> PassResult:
        modified = False
        for at, each in enumerate(self.passes):
            try:
                result = each(model)
            except Exception as error:
                earlier = [name_of(done) for done in self.passes[:at]]
                described = errors.PassError(f"failed: {first_line(error)}", name_of(each), [name_of(self)], earlier)
                raise PassError(str(described)) from error
            model, modified = result.model, modified or result.modified
        return PassResult(model, modified)


class PassManager(Sequential):
    """Runs passes for `steps` rounds or, with `early_stop`, until a round reports no change."""

    def __init__(self, passes: Sequence[Any], steps: int = 1, early_stop: bool = True) -> None:
        super().__init__(*passes)
        self.steps, self.early_stop = steps, early_stop

    def call(self, model: ir.Model) -> PassResult:
        total = PassResult(model, False)
        for step in range(self.steps):
            try:
                result = super().call(total.model)
            except Exception as error:
                raise PassError(f"in step {step}, {error}") from error
            total = PassResult(result.model, total.modified or result.modified)
            if self.early_stop and not result.modified:
                break
        return total


class _OnCopy(FunctionalPass):
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def call(self, model: ir.Model) -> PassResult:
        result: PassResult = self._inner(dialect_named("onnx").clone(model))
        return result


def functionalize(pass_instance: Any) -> FunctionalPass:
    """The same pass, run on a copy of the model."""
    return _OnCopy(pass_instance)
