"""Passes and rules, and how anything callable becomes one."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from passwright.errors import InputError

if TYPE_CHECKING:
    from passwright.passes.context import Context

Condition = Callable[[Any], object]


class Outcome(NamedTuple):
    """What a pass gave back. `changed` is None where it did not say."""

    model: Any
    changed: bool | None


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

    _atomic: ClassVar[bool] = True
    """False for a pass that makes all its changes as steps of their own."""
    _redefines: ClassVar[bool] = False
    """True for a pass that changes inputs or outputs on purpose. Verification starts from its result."""

    @property
    def name(self) -> str:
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

    @property
    def _reports_changes(self) -> bool:
        return not self._atomic or self.run.__annotations__.get("return") in (bool, "bool")

    def _execute(self, model: Any, context: Context) -> Outcome:
        return read_outcome(self.run(model), model)

    def _leaves(self) -> Iterator[Pass]:
        yield self

    def __str__(self) -> str:
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        options = [f"{f.name}={value!r}" for f in fields if (value := getattr(self, f.name)) != f.default]
        return f"{self.name}({', '.join(options)})" if options else self.name


class Rule(Pass):
    """A local rewrite. Rules that stand next to each other in a pipeline share one worklist."""

    ir: str
    """The name of the dialect that it is written for."""
    roots: tuple[Any, ...] = ()
    """The ops that it is called on; none means every op."""

    def apply(self, node: Any, op: Any) -> Any:
        """Return what replaces the node's outputs, or None to leave the node alone."""
        raise NotImplementedError


class FunctionRule(Rule):
    def __init__(self, function: Callable[[Any, Any], Any], ir: str, roots: tuple[Any, ...]) -> None:
        self.function, self.ir, self.roots = function, ir, roots
        self.__doc__ = function.__doc__
        self.__module__ = function.__module__

    @property
    def name(self) -> str:
        return self.function.__name__

    def apply(self, node: Any, op: Any) -> Any:
        return self.function(node, op)


class RuleSet(Pass):
    """Neighbouring rules, applied together until none fires."""

    _atomic = False

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)

    @property
    def name(self) -> str:
        return self.rules[0].name if len(self.rules) == 1 else "rules"

    def requires(self, model: Any) -> bool:
        return all(rule.requires(model) is not False for rule in self.rules)

    def ensures(self, model: Any) -> bool:
        return all(rule.ensures(model) is not False for rule in self.rules)

    def _execute(self, model: Any, context: Context) -> Outcome:
        for rule in self.rules:
            if rule.ir != context.dialect.name:
                raise InputError(f"'{rule.name}' is a rule for {rule.ir} models, not for {context.dialect.name}")
        return Outcome(model, context.dialect.rewrite(model, self.rules, context))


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

    def _execute(self, model: Any, context: Context) -> Outcome:
        return read_outcome(context.dialect.call(self.function, model), model)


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


def as_pass(candidate: object) -> Pass:
    if isinstance(candidate, Pass):
        return candidate
    if isinstance(candidate, type):
        raise InputError(f"{candidate.__name__} is a class; put an instance in the pipeline: {candidate.__name__}()")
    if callable(candidate):
        return FunctionPass(candidate)
    hint = "; read pipeline text with Pipeline.parse" if isinstance(candidate, str) else ""
    raise InputError(f"{candidate!r} is not a pass, a rule or a function{hint}")


def read_outcome(returned: Any, model: Any) -> Outcome:
    """Understand every way in which passes report: ours, torch's and onnx_ir's."""
    if returned is None or isinstance(returned, bool):
        return Outcome(model, returned)
    for holder, flag in (("graph_module", "modified"), ("model", "modified"), ("model", "changed")):
        if hasattr(returned, holder) and hasattr(returned, flag):
            return Outcome(getattr(returned, holder), getattr(returned, flag))
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], bool):
        return Outcome(*returned)
    return Outcome(returned, None)


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
