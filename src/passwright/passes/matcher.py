"""Matching a pattern at a node, for any IR."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from passwright.passes.patterns import Pattern


class GraphAccess(Protocol):
    """What the matcher asks about an IR's nodes and values."""

    def producer(self, value: Any) -> tuple[Any, int] | None:
        """The node that makes the value, and which of its outputs that is."""

    def output(self, node: Any, index: int) -> Any: ...
    def users(self, value: Any) -> Sequence[Any]: ...
    def is_op(self, node: Any, types: Sequence[str]) -> bool: ...
    def commutes(self, node: Any) -> bool: ...
    def attribute(self, node: Any, name: str) -> object: ...
    def is_constant(self, value: Any) -> bool: ...
    def describe(self, value: Any) -> str: ...

    def inputs(self, node: Any, attributes: Collection[str]) -> Sequence[Any]:
        """Its arguments, less those that the pattern gives by name."""

    def number(self, value: Any, user: Any) -> Any:
        """The number in a one-element constant that adds no axes to its user's result, else None."""

    def has_only(self, node: Any, uses: int, root: Any) -> bool:
        """Whether the node has just this many uses, and so would go once `root` is replaced."""


class Match(NamedTuple):
    """What the parts of a pattern have matched so far."""

    names: Mapping[str, tuple[Any, Any]]
    """For each name, the value, and what the rule is given for it."""
    inner: Mapping[Any, frozenset[tuple[Any, int]]]
    """For each node that must have no other user, the inputs at which the pattern reads it."""
    outputs: tuple[Any, ...] = ()
    progress: int = 0


class Matcher:
    """Finds each match by backtracking, and remembers the failure that got furthest."""

    def __init__(self, graph: GraphAccess) -> None:
        self._graph = graph
        self._furthest: tuple[int, str, Pattern | None, Any] = (-1, "the pattern starts at another op", None, None)

    @property
    def failure(self) -> str:
        _, problem, pattern, value = self._furthest
        return problem.format(pattern=pattern and pattern.text, found=pattern and self._graph.describe(value))

    def matches(self, outputs: Sequence[Pattern], node: Any) -> Iterator[Match]:
        """The matches in which the node makes one of the outputs."""
        for at, first in enumerate(outputs):
            if self._graph.is_op(node, first.root_types()):
                value = self._graph.output(node, next(p.output or 0 for p in first.walk() if p.kind == "op"))
                for start in self._value(first, value, None, Match({}, {})):
                    for match in self._others([*outputs[:at], *outputs[at + 1 :]], start):
                        match = match._replace(outputs=(*match.outputs[:at], value, *match.outputs[at:]))
                        if len(set(match.outputs)) == len(outputs) and self._is_private(match, node, first):
                            yield match

    def _is_private(self, match: Match, root: Any, pattern: Pattern) -> bool:
        replaced = [self._graph.producer(value) for value in match.outputs]
        for node, uses in match.inner.items():
            is_replaced = any(each and each[0] is node for each in replaced)
            if not is_replaced and not self._graph.has_only(node, len(uses), root):
                self._fail(match, "{found} is also used outside the pattern", pattern, self._graph.output(node, 0))
                return False
        return True

    def _others(self, outputs: Sequence[Pattern], match: Match) -> Iterator[Match]:
        """Extend a match to the pattern's further outputs, each a named value or a few users on from one."""
        if not outputs:
            yield match
            return
        near = dict.fromkeys(value for value, _ in match.names.values())
        for op in reversed([part for part in outputs[0].walk() if part.kind == "op"]):
            users = [user for value in near for user in self._graph.users(value) if self._graph.is_op(user, op.value)]
            near |= dict.fromkeys(self._graph.output(user, op.output or 0) for user in users)
        further = match._replace(progress=match.progress + 1)
        self._fail(further, "nothing near {found} matches `{pattern}`", outputs[0], next(iter(near), None))
        for value in near:
            for found in self._value(outputs[0], value, None, match):
                yield from self._others(outputs[1:], found._replace(outputs=(*found.outputs, value)))

    def _value(self, pattern: Pattern, value: Any, use: tuple[Any, int] | None, match: Match) -> Iterator[Match]:
        """Match a value. `use` is the node and the input that read it, or None for an output of the pattern."""
        graph, kind = self._graph, pattern.kind
        if kind == "op":
            yield from self._op(pattern, value, use, match)
        elif kind == "either":
            for choice in pattern.parts:
                yield from self._value(choice, value, use, match)
        elif kind == "binding":
            for found in self._value(pattern.parts[0], value, use, match):
                given = value
                if pattern.parts[0].kind == "number" and use:
                    given = getattr(number := graph.number(value, use[0]), "item", lambda: number)()
                elif pattern.parts[0].root_types() and (made := graph.producer(value)):
                    given = made[0]
                yield from self._named(pattern, value, given, found)
        elif kind == "name":
            if pattern.value in match.names and (made := graph.producer(value)) and made[0] in match.inner:
                match = _reading(match, made[0], use)
            yield from self._named(pattern, value, value, match)
        elif kind == "_" or (graph.is_constant(value) if kind == "constant" else self._is_number(pattern, value, use)):
            yield match
        else:
            self._fail(match, "{found} does not match `{pattern}`", pattern, value)

    def _is_number(self, pattern: Pattern, value: Any, use: tuple[Any, int] | None) -> bool:
        number = use and self._graph.number(value, use[0])
        return number is not None and (pattern.kind == "number" or bool(number == pattern.value))

    def _named(self, pattern: Pattern, value: Any, given: Any, match: Match) -> Iterator[Match]:
        if pattern.value in match.names and match.names[pattern.value][0] != value:
            self._fail(match, f"{{found}} is not the value that `{pattern.value}` matched before", pattern, value)
        elif pattern.kind == "name" and pattern.value in match.names:
            yield match
        else:
            yield match._replace(names={**match.names, pattern.value: (value, given)})

    def _op(self, pattern: Pattern, value: Any, use: tuple[Any, int] | None, match: Match) -> Iterator[Match]:
        graph, made = self._graph, self._graph.producer(value)
        if made is None or made[1] != (pattern.output or 0) or not graph.is_op(made[0], pattern.value):
            self._fail(match, "{found} does not match `{pattern}`", pattern, value)
            return
        node, inputs = made[0], list(enumerate(graph.inputs(made[0], pattern.attributes)))
        match = match._replace(progress=match.progress + 1)
        wrong = (name for name, want in pattern.attributes.items() if not same_value(graph.attribute(node, name), want))
        if len(inputs) < len(pattern.parts) or (len(inputs) > len(pattern.parts) and not pattern.open_ended):
            self._fail(match, "{found} has another number of inputs than `{pattern}`", pattern, value)
        elif name := next(wrong, None):
            self._fail(match, f"{{found}} has another {name} than `{{pattern}}`", pattern, value)
        else:
            match = match if pattern.shared else _reading(match, node, use)
            yield from self._inputs(pattern.parts, node, inputs, match)
            if len(inputs) == 2 and graph.commutes(node):
                yield from self._inputs(pattern.parts, node, inputs[::-1], match)

    def _inputs(self, parts: Sequence[Pattern], node: Any, inputs: Sequence[Any], match: Match) -> Iterator[Match]:
        if not parts:
            yield match
            return
        for found in self._value(parts[0], inputs[0][1], (node, inputs[0][0]), match):
            yield from self._inputs(parts[1:], node, inputs[1:], found)

    def _fail(self, match: Match, problem: str, pattern: Pattern, value: Any) -> None:
        if (progress := match.progress + len(match.names)) > self._furthest[0]:
            self._furthest = progress, problem, pattern, value


def _reading(match: Match, node: Any, use: tuple[Any, int] | None) -> Match:
    return match._replace(inner={**match.inner, node: match.inner.get(node, frozenset()) | {use}}) if use else match


def same_value(value: object, choice: object) -> bool:
    """Whether an attribute has the value that a pattern or a table asks for."""
    if isinstance(value, list | tuple) and isinstance(choice, list | tuple):
        return len(value) == len(choice) and all(map(same_value, value, choice))
    if isinstance(value, float) and isinstance(choice, int | float):
        return math.isclose(value, choice, rel_tol=1e-6)  # ONNX stores attributes as float32
    if isinstance(value, str) and isinstance(choice, str):
        return value.lower() == choice.lower()
    return value == choice
