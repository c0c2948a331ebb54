"""Pipelines: passes in order, nested, repeated and edited by name."""

from __future__ import annotations

import copy
import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from passwright.errors import InputError
from passwright.passes import ordering
from passwright.passes.base import Pass, Rule, RuleSet, as_pass
from passwright.passes.context import Context, Instrument, Step
from passwright.passes.dialect import dialect_of
from passwright.passes.errors import UnstableError
from passwright.text import counted, suggestion

MAX_DEPTH = 64
"""How deeply pipelines may nest."""


@dataclass(frozen=True)
class Result:
    """What a run gives back."""

    model: Any
    changed: bool
    trace: list[Step]
    """Every pass that ran and every rewrite that was made, in order."""
    notes: list[str]
    """What the user should know about the result."""

    def _repr_html_(self) -> str:
        notebook = importlib.import_module("passwright.report.notebook")
        return str(notebook.result_html(self))


class Pipeline(Pass):
    """Runs passes, rules, functions and other pipelines once, in order."""

    _keyword = "pipeline"

    def __init__(self, passes: Iterable[object] = (), *, name: str | None = None) -> None:
        self.passes = [as_pass(each) for each in passes]
        self._name = name
        if self._depth() > MAX_DEPTH:
            raise InputError(f"pipelines may nest at most {MAX_DEPTH} deep")

    @staticmethod
    def parse(text: str, *, ir: str = "onnx", plugins: Iterable[object] = ()) -> Pipeline:
        """Read what `str(pipeline)` prints. `plugins` are files, modules or passes that add names."""
        from passwright.passes.catalog import Catalog
        from passwright.passes.parser import parse

        return parse(text, Catalog(ir, plugins))

    @property
    def name(self) -> str:
        return self._name or self._keyword

    def __call__(self, model: Any, *, instruments: Iterable[Instrument] = (), in_place: bool = False) -> Result:
        """Run on a copy of the model or, with `in_place`, on the model itself."""
        dialect = dialect_of(model)
        context = Context(dialect, instruments)
        worked, changed = self._run_all(dialect.open(model, private=not in_place), context)
        return Result(dialect.close(worked, model, in_place=in_place), changed, context.trace, context.notes)

    def add(self, pass_: object, *, before: str | None = None, after: str | None = None) -> Self:
        """Add a pass at the end, or beside each pass of the given name."""
        new = as_pass(pass_)
        if before and after:
            raise InputError("give 'before' or 'after', not both")
        if before:
            return self._edit(before, lambda old: [new, old])
        if after:
            return self._edit(after, lambda old: [old, new])
        self.passes.append(new)
        return self

    def remove(self, name: str) -> Self:
        """Remove each pass, rule or nested pipeline of this name."""
        return self._edit(name, lambda old: [])

    def replace(self, name: str, pass_: object) -> Self:
        """Put another pass in the place of each one of this name."""
        return self._edit(name, lambda old: [as_pass(pass_)])

    def ordered(self) -> Self:
        """A copy that meets every ordering constraint, with the passes moved no more than they must be."""
        return self._with(ordering.solve([p.ordered() if isinstance(p, Pipeline) else p for p in self.passes]))

    def validate(self) -> None:
        """Raise an `OrderError` if an ordering constraint is broken. Every run starts with this."""
        ordering.validate(list(self._leaves()))

    def __str__(self) -> str:
        plain = type(self) is Pipeline and not self._name
        return ", ".join(self._arguments()) if plain else self._nested_text()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def _options(self) -> list[str]:
        return [f"name={self._name!r}"] if self._name else []

    def _arguments(self) -> list[str]:
        return [p._nested_text() if isinstance(p, Pipeline) else str(p) for p in self.passes]

    def _nested_text(self) -> str:
        return f"{self._keyword}({', '.join([*self._arguments(), *self._options()])})"

    def _depth(self) -> int:
        return 1 + max((p._depth() for p in self.passes if isinstance(p, Pipeline)), default=0)

    def _leaves(self) -> Iterator[Pass]:
        for each in self.passes:
            yield from each._leaves()

    def _names(self) -> Iterator[str]:
        for each in self.passes:
            yield each.name
            if isinstance(each, Pipeline):
                yield from each._names()

    def _with(self, passes: list[Pass]) -> Self:
        other = copy.copy(self)
        other.passes = passes
        return other

    def _edit(self, name: str, change: Callable[[Pass], list[Pass]]) -> Self:
        if name not in self._names():
            raise InputError(f"the pipeline has no pass '{name}'{suggestion(name, self._names())}")
        self.passes = self._edited(name, change)
        return self

    def _edited(self, name: str, change: Callable[[Pass], list[Pass]]) -> list[Pass]:
        passes = []
        for each in self.passes:
            if each.name == name:
                passes += change(each)
            else:
                # A nested pipeline may be part of others too, so it is copied and not changed.
                passes.append(each._with(each._edited(name, change)) if isinstance(each, Pipeline) else each)
        return passes

    def _stages(self) -> Iterator[Pass]:
        for are_rules, group in itertools.groupby(self.passes, lambda each: isinstance(each, Rule)):
            if are_rules:
                yield RuleSet(rule for rule in group if isinstance(rule, Rule))
            else:
                yield from group

    def _run_all(self, model: Any, context: Context) -> tuple[Any, bool]:
        self.validate()
        model = _run_stage(self, model, context)
        return model, any(step.changed for step in context.trace)

    def _run(self, model: Any, context: Context) -> Any:
        for stage in self._stages():
            model = _run_stage(stage, model, context)
        return model


def _run_stage(stage: Pass, model: Any, context: Context) -> Any:
    if context.stopped:
        return model
    if isinstance(stage, Pipeline):
        with context.inside(stage.name):
            return stage._run(model, context)
    return context.run_pass(stage, model)[0]


def _count(option: str, value: object) -> int:
    if not isinstance(value, int) or not 0 <= value <= 1_000_000:
        raise InputError(f"'{option}' must be a whole number from 0 to 1,000,000, not {value!r}")
    return value


class Repeat(Pipeline):
    """Runs its passes a fixed number of times."""

    _keyword = "repeat"

    def __init__(self, passes: Iterable[object], *, times: int, name: str | None = None) -> None:
        super().__init__(passes, name=name)
        self.times = _count("times", times)

    def _options(self) -> list[str]:
        return [f"times={self.times}", *super()._options()]

    def _run(self, model: Any, context: Context) -> Any:
        for _ in range(self.times):
            model = super()._run(model, context)
        return model


class RepeatWhile(Pipeline):
    """Runs its passes for as long as `condition(model)` holds, at most `limit` times."""

    _keyword = "repeat_while"

    def __init__(
        self,
        passes: Iterable[object],
        *,
        condition: Callable[[Any], object],
        limit: int = 1000,
        name: str | None = None,
    ) -> None:
        super().__init__(passes, name=name)
        self.condition, self.limit = condition, _count("limit", limit)

    def _options(self) -> list[str]:
        limit = [] if self.limit == 1000 else [f"limit={self.limit}"]
        return [f"condition={as_pass(self.condition).name}", *limit, *super()._options()]

    def _run(self, model: Any, context: Context) -> Any:
        rounds = 0
        while not context.stopped and self.condition(model):
            if rounds == self.limit:
                context.notes.append(f"the condition of '{self.name}' still held after {counted(rounds, 'round')}")
                break
            model, rounds = super()._run(model, context), rounds + 1
        return model


class UntilStable(Pipeline):
    """Runs its passes until a round leaves the model as it was, whatever the passes report."""

    _keyword = "until_stable"

    def __init__(self, passes: Iterable[object], *, limit: int = 100, name: str | None = None) -> None:
        super().__init__(passes, name=name)
        self.limit = _count("limit", limit)

    def _options(self) -> list[str]:
        return [*([] if self.limit == 100 else [f"limit={self.limit}"]), *super()._options()]

    def _run(self, model: Any, context: Context) -> Any:
        state = context.dialect.fingerprint(model)
        movers: list[str] = []
        seen = {state.structure: 0}
        for _ in range(self.limit):
            start, moves = state, len(movers)
            for stage in self._stages():
                first_step, previous = len(context.trace), state
                model = _run_stage(stage, model, context)
                state = context.dialect.fingerprint(model)
                if state.structure != previous.structure:
                    made = [step.name for step in context.trace[first_step:] if step.atomic and step.changed]
                    movers += made or [stage.name]
            if context.stopped or (len(movers) == moves and state == start):
                return model
            if len(movers) > moves and state.structure in seen:
                raise UnstableError(movers[seen[state.structure] :], f"in '{self.name}'")
            seen[state.structure] = len(movers)
        context.notes.append(f"'{self.name}' still changed the model after {counted(self.limit, 'round')}")
        return model
