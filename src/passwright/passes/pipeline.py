"""Pipelines: passes in order, nested, repeated and edited by name."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from passwright.base.display import Displayable
from passwright.base.errors import InputError
from passwright.base.wording import counted, suggestion
from passwright.passes import ordering
from passwright.passes.base import Pass, adopter_of, as_pass, is_built_in
from passwright.passes.catalog import Catalog
from passwright.passes.context import Context
from passwright.passes.dialect import dialect_of
from passwright.passes.errors import UnstableError
from passwright.passes.execution import run_pass
from passwright.passes.instrument import Instrument, Step
from passwright.passes.parser import MAX_DEPTH, parse_passes
from passwright.passes.rules import Rule, RuleSet

_P = TypeVar("_P", bound="Pipeline")


@dataclass(frozen=True)
class Result(Displayable):
    """What a run gives back."""

    model: Any
    """Of the same kind as the one that went in. A path gives the IR's own model."""
    changed: bool
    trace: list[Step]
    """Every pass that ran and every rewrite that was made, in order."""
    notes: list[str]
    """What the user should know about the result."""

    def followed_by(self, later: Result) -> Result:
        """This run and a later one on its model, as one."""
        return Result(later.model, self.changed or later.changed, self.trace + later.trace, self.notes + later.notes)


class Pipeline(Pass):
    """Runs passes, rules, functions and other pipelines once, in order."""

    def __init__(self, passes: Iterable[object] = (), *, name: str | None = None) -> None:
        self.passes = [as_pass(each) for each in passes]
        self._name = name
        if _depth(self) > MAX_DEPTH:
            raise InputError(f"pipelines may nest at most {MAX_DEPTH} deep")

    @staticmethod
    def parse(text: str, *, ir: str = "onnx", plugins: Iterable[object] = ()) -> Pipeline:
        """Read what `str(pipeline)` prints. `plugins` are files, modules or passes that add names."""
        return parse_pipeline(text, Catalog(ir, plugins))

    @property
    def name(self) -> str:
        return self._name or _keyword(self)

    def __call__(self, model: Any, *, instruments: Iterable[Instrument] = (), in_place: bool = False) -> Result:
        """Run on a copy of the model or, with `in_place`, on the model itself."""
        dialect = dialect_of(model)
        result = run_pipeline(self, dialect.open(model, private=not in_place), Context(dialect, instruments))
        return dataclasses.replace(result, model=dialect.close(result.model, model, in_place=in_place))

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
        return with_passes(self, ordering.solve([p.ordered() if isinstance(p, Pipeline) else p for p in self.passes]))

    def validate(self) -> None:
        """Raise an `OrderError` if an ordering constraint is broken. Every run starts with this."""
        ordering.validate(list(self.leaf_passes()))

    def __str__(self) -> str:
        return ", ".join(map(_text, self.passes)) if is_plain(self) else _text(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def leaf_passes(self) -> Iterator[Pass]:
        for each in self.passes:
            yield from each.leaf_passes()

    def _with_rules_grouped(self) -> Iterator[Pass]:
        for are_rules, group in itertools.groupby(self.passes, lambda each: isinstance(each, Rule)):
            if are_rules:
                yield RuleSet(rule for rule in group if isinstance(rule, Rule))
            else:
                yield from group

    def run_with(self, model: Any, context: Context) -> Any:
        for member in self._with_rules_grouped():
            model = _run_member(member, model, context)
        return model

    def _edit(self, name: str, change: Callable[[Pass], list[Pass]]) -> Self:
        if name not in (names := [each.name for each in passes_inside(self)]):
            raise InputError(f"the pipeline has no pass '{name}'{suggestion(name, names)}")
        self.passes = _edited(self.passes, name, change)
        return self


def _count(option: str, value: object) -> int:
    if not isinstance(value, int) or not 0 <= value <= 1_000_000:
        raise InputError(f"'{option}' must be a whole number from 0 to 1,000,000, not {value!r}")
    return value


class Repeat(Pipeline):
    """Runs its passes a fixed number of times."""

    def __init__(self, passes: Iterable[object], *, times: int, name: str | None = None) -> None:
        super().__init__(passes, name=name)
        self.times = _count("times", times)

    def run_with(self, model: Any, context: Context) -> Any:
        for _ in range(self.times):
            model = super().run_with(model, context)
        return model


class RepeatWhile(Pipeline):
    """Runs its passes for as long as `condition(model)` holds, at most `limit` times."""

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

    def run_with(self, model: Any, context: Context) -> Any:
        rounds = 0
        while not context.stopped and self.condition(model):
            if rounds == self.limit:
                context.notes.append(f"the condition of '{self.name}' still held after {counted(rounds, 'round')}")
                break
            model, rounds = super().run_with(model, context), rounds + 1
        return model


class UntilStable(Pipeline):
    """Runs its passes until a round leaves the model as it was, whatever the passes report."""

    def __init__(self, passes: Iterable[object], *, limit: int = 100, name: str | None = None) -> None:
        super().__init__(passes, name=name)
        self.limit = _count("limit", limit)

    def run_with(self, model: Any, context: Context) -> Any:
        state = context.dialect.fingerprint(model)
        movers: list[str] = []
        seen = {state.structure: 0}
        for _ in range(self.limit):
            start, moves = state, len(movers)
            for member in self._with_rules_grouped():
                first_step, previous = len(context.trace), state
                model = _run_member(member, model, context)
                if not all(_is_known_idle(step) for step in context.trace[first_step:]):
                    state = context.dialect.fingerprint(model)
                if state.structure != previous.structure:
                    made = [step.name for step in context.trace[first_step:] if step.atomic and step.changed]
                    movers += made or [member.name]
            if context.stopped or (len(movers) == moves and state == start):
                return model
            if len(movers) > moves and state.structure in seen:
                raise UnstableError(movers[seen[state.structure] :], f"in '{self.name}'")
            seen[state.structure] = len(movers)
        context.notes.append(f"'{self.name}' still changed the model after {counted(self.limit, 'round')}")
        return model


_KINDS = {"repeat": Repeat, "repeat_while": RepeatWhile, "until_stable": UntilStable, "pipeline": Pipeline}


def parse_pipeline(text: str, catalog: Catalog) -> Pipeline:
    passes = parse_passes(text, catalog, _KINDS)
    if len(passes) == 1 and isinstance(only := passes[0], Pipeline) and not is_plain(only):
        return with_passes(only, list(only.passes))
    return Pipeline(passes)


def pipeline_from(passes: object, catalog: Catalog) -> Pipeline:
    """A new pipeline, from text, from one pass or from several."""
    if isinstance(passes, str):
        passes = parse_pipeline(passes, catalog)
    elif adopt := adopter_of(passes):
        passes = adopt(passes)
    if isinstance(passes, Pipeline) and is_plain(passes):
        passes = passes.passes
    return Pipeline(passes if isinstance(passes, Iterable) else [passes])


def run_pipeline(pipeline: Pipeline, model: Any, context: Context) -> Result:
    """Run on the model itself."""
    pipeline.validate()
    context.passes = context.passes or list(pipeline.leaf_passes())
    model = context.dialect.around_passes(model, lambda given: _run_member(pipeline, given, context))
    return Result(model, any(step.changed for step in context.trace), context.trace, context.notes)


def is_plain(pass_: object) -> bool:
    """Whether it is a pipeline with no name, which runs its passes once."""
    return type(pass_) is Pipeline and pass_.name == "pipeline"


def passes_inside(pipeline: Pipeline) -> Iterator[Pass]:
    """Its passes and pipelines, at any depth."""
    for each in pipeline.passes:
        yield each
        if isinstance(each, Pipeline):
            yield from passes_inside(each)


def with_passes(pipeline: _P, passes: list[Pass]) -> _P:
    other = copy.copy(pipeline)
    other.passes = passes
    return other


def _run_member(member: Pass, model: Any, context: Context) -> Any:
    if context.stopped:
        return model
    if not isinstance(member, Pipeline):
        return run_pass(member, model, context)
    context.path += (member.name,)
    model = member.run_with(model, context)
    context.path = context.path[:-1]
    return model


def _edited(passes: list[Pass], name: str, change: Callable[[Pass], list[Pass]]) -> list[Pass]:
    edited = []
    for each in passes:
        if each.name == name:
            edited += change(each)
        else:
            # A nested pipeline may be part of others too, so it is copied and not changed.
            edited.append(with_passes(each, _edited(each.passes, name, change)) if isinstance(each, Pipeline) else each)
    return edited


def _depth(pass_: Pass) -> int:
    return 1 + max(map(_depth, pass_.passes), default=0) if isinstance(pass_, Pipeline) else 0


def _keyword(pipeline: Pipeline) -> str:
    return next(keyword for keyword, kind in _KINDS.items() if isinstance(pipeline, kind))


def _text(pass_: Pass) -> str:
    if not isinstance(pass_, Pipeline):
        return str(pass_)
    keyword, words = _keyword(pass_), list(map(_text, pass_.passes))
    for option in list(inspect.signature(_KINDS[keyword]).parameters.values())[1:]:
        if (value := getattr(pass_, option.name)) not in (option.default, keyword):
            words.append(f"{option.name}={as_pass(value).name if callable(value) else repr(value)}")
    return f"{keyword}({', '.join(words)})"


def _is_known_idle(step: Step) -> bool:
    """Whether a step changed nothing for certain, which spares a fingerprint. Built-in passes report truly."""
    return not step.changed and all(map(is_built_in, getattr(step.owner, "rules", [step.owner])))
