"""Passes, and how anything callable becomes one."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from passwright.base.errors import InputError
from passwright.base.wording import as_names, snake_case
from passwright.passes.context import Context

Condition = Callable[[Any], object]

_RESULT_FIELDS = [
    *((holder, "modified") for holder in ("exported_program", "graph_module", "model")),
    ("model", "changed"),
]


class Pass:
    """A change to a whole model. Subclass it as a frozen dataclass, whose fields are then its options."""

    in_place: bool | None = True
    """Whether `run` edits the model it is given. None leaves it open."""
    before: tuple[str, ...] = ()
    """Names of passes that, if present, must come later."""
    after: tuple[str, ...] = ()
    """Names of passes that, if present, must come earlier."""
    needs: tuple[str, ...] = ()
    """Names of passes that must be present, and come earlier."""

    is_atomic: ClassVar[bool] = True
    """False for a pass that makes all its changes as steps of their own."""
    changes_interface: ClassVar[bool] = False
    """True for a pass that changes inputs or outputs on purpose. Verification starts from its result."""

    @property
    def name(self) -> str:
        """What pipeline text and messages call it. By default, the class name in snake case."""
        return snake_case(type(self).__name__)

    def run(self, model: Any) -> Any:
        """Do the work. Return whether the model changed, a new model, a pair of both, or None."""
        raise NotImplementedError(f"{type(self).__name__} defines no run(self, model)")

    def requires(self, model: Any) -> object:
        """Look at the model going in; raise or return False to refuse it."""
        return None

    def ensures(self, model: Any) -> object:
        """Look at the model coming out; raise or return False to reject it."""
        return None

    def run_with(self, model: Any, context: Context) -> Any:
        """Override this in place of `run` to know the backends, to add notes, or to make each change a step."""
        return self.run(model)

    def leaf_passes(self) -> Iterator[Pass]:
        """The pass itself or, for a pipeline, all the passes inside it."""
        yield self

    def __str__(self) -> str:
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        options = [f"{f.name}={value!r}" for f in fields if (value := getattr(self, f.name)) != f.default]
        return f"{self.name}({', '.join(options)})" if options else self.name


class FunctionPass(Pass):
    """A plain function, or a pass of torch's or onnx_ir's, which check their own conditions when called."""

    in_place: bool | None = None

    def __init__(
        self,
        function: Callable[[Any], Any],
        name: str | None = None,
        requires: Condition | None = None,
        ensures: Condition | None = None,
    ) -> None:
        self.function, self._requires, self._ensures = function, requires, ensures
        named = getattr(function, "func", function)  # a functools.partial
        self._name = name or getattr(named, "__name__", None) or snake_case(type(function).__name__)
        self.__doc__ = function.__doc__

    @property
    def name(self) -> str:
        return self._name

    def requires(self, model: Any) -> object:
        return self._requires(model) if self._requires else None

    def ensures(self, model: Any) -> object:
        return self._ensures(model) if self._ensures else None

    def run_with(self, model: Any, context: Context) -> Any:
        return context.dialect.call(self.function, model)


def make_pass(
    *,
    name: str | None = None,
    in_place: bool | None = None,
    requires: Condition | None = None,
    ensures: Condition | None = None,
    before: str | Iterable[str] = (),
    after: str | Iterable[str] = (),
    needs: str | Iterable[str] = (),
) -> Callable[[Callable[[Any], Any]], Pass]:
    """Decorate a function with what a `Pass` subclass would declare."""

    def decorate(function: Callable[[Any], Any]) -> Pass:
        made = FunctionPass(function, name, requires, ensures)
        made.in_place = in_place
        made.before, made.after, made.needs = map(as_names, (before, after, needs))
        return made

    return decorate


FOREIGN_PASSES: dict[tuple[str, str], Callable[[Any], Pass]] = {}
"""By the package and the name of another library's class, what makes a pass of one. It is filled on import."""


def adopter_of(candidate: object) -> Callable[[Any], Pass] | None:
    """What makes a pass of it, if it is another library's."""
    keys = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(candidate).__mro__)
    return next((FOREIGN_PASSES[key] for key in keys if key in FOREIGN_PASSES), None)


def as_pass(candidate: object) -> Pass:
    if isinstance(candidate, Pass):
        return candidate
    if adopt := adopter_of(candidate):
        return adopt(candidate)
    if isinstance(candidate, type) and not takes_program(candidate):
        raise InputError(f"{candidate.__name__} is a class; put an instance in the pipeline: {candidate.__name__}()")
    if callable(candidate):
        return FunctionPass(candidate)
    hint = "; read pipeline text with Pipeline.parse" if isinstance(candidate, str) else ""
    raise InputError(f"{candidate!r} is not a pass, a rule or a function{hint}")


def takes_program(function: Callable[..., Any]) -> bool:
    """Whether a function or a pass's class wants a whole ExportedProgram, by its first parameter's type or name."""
    try:
        first = next(iter(inspect.signature(function).parameters.values()))
    except (StopIteration, TypeError, ValueError):
        return False
    if first.annotation is first.empty:
        return first.name in ("edge_program", "ep", "exported_program")
    return "ExportedProgram" in str(first.annotation) and "GraphModule" not in str(first.annotation)


def read_outcome(returned: Any, model: Any) -> tuple[Any, bool | None]:
    """The model and whether it changed, from what a pass of ours, torch's or onnx_ir's returned. None if not said."""
    if returned is None or isinstance(returned, bool):
        return model, returned
    for holder, flag in _RESULT_FIELDS:
        if hasattr(returned, holder) and hasattr(returned, flag):
            return getattr(returned, holder), getattr(returned, flag)
    is_pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], bool)
    return returned if is_pair else (returned, None)


def is_built_in(pass_: Pass) -> bool:
    return str(getattr(getattr(pass_, "function", pass_), "__module__", "")).startswith("passwright.")
