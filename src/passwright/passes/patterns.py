"""The pattern language of rules, as in `Div(x, Sqrt(Add(variance, epsilon := number)))`.

A pattern is a Python expression, so Python's parser reads it. Nothing in it is ever evaluated.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from passwright.base.errors import InputError


@dataclass(frozen=True)
class Pattern:
    """One part of a pattern, which matches one value."""

    kind: Literal["op", "either", "binding", "name", "literal", "number", "constant", "_"]
    text: str
    parts: tuple[Pattern, ...] = ()
    """An op's inputs, the alternatives, or what a binding names."""
    value: Any = None
    """An op's possible types, a name, or a literal."""
    attributes: Mapping[str, object] = field(default_factory=dict)
    output: int | None = None
    """Which of an op's outputs, if the pattern says."""
    open_ended: bool = False
    """Whether the op may have further inputs."""
    shared: bool = False
    """Whether nodes outside the pattern may use the op."""

    def walk(self) -> Iterator[Pattern]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def root_types(self) -> tuple[str, ...]:
        """The op types that the value may come from."""
        return self.value if self.kind == "op" else tuple(each for part in self.parts for each in part.root_types())


def is_pattern(text: object) -> bool:
    return isinstance(text, str) and "(" in text


def parse_pattern(text: str) -> tuple[Pattern, ...]:
    """The pattern of each output."""
    try:
        tree = ast.parse(f"({text}\n,)", mode="eval").body
        outputs = tuple(map(_read, getattr(tree, "elts", ())))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot read the pattern {text!r}: {getattr(error, 'msg', error)}") from None
    if not outputs or not outputs[0].root_types():
        raise InputError(f"the pattern {text!r} must start with an op")
    return outputs


def _read(tree: ast.expr) -> Pattern:
    text = ast.unparse(tree)
    match tree:
        case ast.Name("_" | "number" | "constant" as word):
            return Pattern(word, text)
        case ast.Name(name):
            return Pattern("name", text, value=name)
        case ast.NamedExpr(ast.Name(name), named):
            return _bound(name, _read(named))
        case ast.BinOp(first, ast.BitOr(), second):
            return Pattern("either", text, (_read(first), _read(second)))
        case ast.Subscript(ast.Call() as call, ast.Constant(int(output))):
            return dataclasses.replace(_read(call), text=text, output=output)
        case ast.Call(ast.Name("shared" | "optional" as word), [argument]):
            if isinstance(argument, ast.NamedExpr):
                return _bound(argument.target.id, _read(ast.Call(ast.Name(word), [argument.value], [])))
            op = _read(argument)
            if op.kind != "op" or (word == "optional" and not op.parts):
                raise ValueError(f"{word}() takes an op with its inputs, not {op.text}")
            if word == "shared":
                return dataclasses.replace(op, shared=True)
            return Pattern("either", text, (op, op.parts[0]), word)
        case ast.Call(function, arguments, keywords):
            open_ended = bool(arguments) and ast.unparse(arguments[-1]) == "..."
            inputs = tuple(map(_read, arguments[:-1] if open_ended else arguments))
            types = tuple(each.strip("'") for each in ast.unparse(function).split(" | "))
            if any(isinstance(part, ast.Name) for each in keywords for part in ast.walk(each)):
                raise ValueError(f"an attribute in {text} is no literal; to read one, name the op with :=")
            attributes = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            return Pattern("op", text, inputs, types, attributes, open_ended=open_ended)
        case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return Pattern("literal", text, value=ast.literal_eval(tree))
    raise ValueError(f"{text} is no op, name or number")


def _bound(name: str, pattern: Pattern) -> Pattern:
    """Give a part of a pattern a name. That of an optional op stays unbound where the op is absent."""
    if pattern.kind == "either":
        first, second = pattern.parts
        parts = _bound(name, first), second if pattern.value == "optional" else _bound(name, second)
        return dataclasses.replace(pattern, parts=parts)
    return Pattern("binding", pattern.text, (pattern,), name)
