"""The commands' flags, made from the options that `api/options.py` declares."""

import dataclasses
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import click

from passwright.base.files import read_text

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_NUMBER = re.compile(r"[0-9]{1,18}")


def _shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for each in given:
        name, _equals, dims = each.rpartition("=")
        sizes = [size for size in re.split(r"[\s,xX]+", dims.strip(" []()")) if size]
        if not name or not all(map(_NUMBER.fullmatch, sizes)):
            raise click.BadParameter(f"write NAME=1,3,224,224, not {each!r}")
        shapes[name.strip()] = tuple(map(int, sizes))
    return shapes


def _open_shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, tuple[int | str, ...]]:
    shapes = {}
    for each in given:
        name, _equals, dims = each.rpartition("=")
        sizes = [size for size in re.split(r"[\s,]+", dims.strip(" []()")) if size]
        if not name or not all(_NUMBER.fullmatch(size) or size.isidentifier() for size in sizes):
            raise click.BadParameter(f"write NAME=N,3,224,224, with a name for each dynamic size, not {each!r}")
        shapes[name.strip()] = tuple(size if size.isidentifier() else int(size) for size in sizes)
    return shapes


def _pairs(_: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [(key.strip(), value.strip()) for key, _equals, value in (each.rpartition("=") for each in given)]
    if not all(map(all, pairs)):
        raise click.BadParameter(f"write {parameter.metavar}")
    if len(dict(pairs)) < len(set(pairs)):
        raise click.BadParameter("one name is given two values")
    return dict(pairs)


def _sizes(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, list[int]]:
    entries = (entry for each in given for entry in re.split(r",(?=[^,]*=)", each))
    pairs = {name: re.findall(r"[^\s,]+", text) for name, text in _pairs(context, parameter, tuple(entries)).items()}
    if not all(sizes and all(map(_NUMBER.fullmatch, sizes)) for sizes in pairs.values()):
        raise click.BadParameter("write NAME=SIZE, with a whole number, or NAME=16,64")
    return {name: list(map(int, sizes)) for name, sizes in pairs.items()}


def _fraction(_: click.Context, __: click.Parameter, given: str | None) -> float | None:
    try:
        return None if given is None else float(Fraction(given))
    except (ValueError, ZeroDivisionError):
        raise click.BadParameter("write a number, or a fraction such as 1/255") from None


def _numbers(_: click.Context, __: click.Parameter, given: str | None) -> list[float] | None:
    try:
        return None if given is None else list(map(float, re.split(r"\s*[,\s]\s*", given.strip(" []()"))))
    except ValueError:
        raise click.BadParameter("write numbers, as in 0.485,0.456,0.406") from None


def _ranges(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, list[float]]:
    try:
        pairs = _pairs(context, parameter, given).items()
        return {name: [float(end) for end in re.split(r"\s*[,:\s]\s*", ends.strip(" []()"))] for name, ends in pairs}
    except ValueError:
        raise click.BadParameter("write NAME=LOW,HIGH, with two numbers") from None


def _values(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, list[float]]:
    def number(word: str) -> float:
        if word.lower() in ("false", "true"):
            return word.lower() == "true"
        if _NUMBER.fullmatch(word.lstrip("+-")):
            return int(word)
        digits, value = word.lower().partition("e")[0], float(word)
        if re.search("[1-9]", digits) and abs(value) in (0, math.inf):
            raise click.BadParameter(f"no float can hold {word}")
        return value

    try:
        pairs = _pairs(context, parameter, given).items()
        return {name: list(map(number, re.split(r"\s*[,\s]\s*", text.strip(" []()")))) for name, text in pairs}
    except ValueError:
        raise click.BadParameter("write NAME=VALUE, with a number, true or false, or several of those") from None


def names_in(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name.strip() for each in given for name in each.split(",") if name.strip()]


def _groups(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[list[str]]:
    return [names_in(context, parameter, (each,)) for each in given]


def _text_or_file(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    return read_text(given[1:]) if given and given.startswith("@") else given


def _as_list(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return list(given)


_REPEATED = {
    **dict.fromkeys(("B", "FILE.py", "LIBRARY", "NAME", "PATH", "PATTERN", "VALUE"), _as_list),
    "A,B": _groups,
    "NAME=1,3,224,224": _shapes,
    "NAME=LOW,HIGH": _ranges,
    "NAME=N,3,224,224": _open_shapes,
    "NAME=SIZE": _sizes,
    "NAME=VALUE": _values,
    "NAMES": names_in,
    "OLD=NEW": _pairs,
    "OUT=IN": _pairs,
    "PATTERN=B": _pairs,
}
"""By the placeholder in its usage, the parser of a flag that may be given several times."""

_SINGLE: dict[str, dict[str, Any]] = {
    "E": {"type": float},
    "FORMAT": {"type": str.lower},
    "N": {"type": int},
    "SECONDS": {"type": float},
    "TEXT": {"callback": _text_or_file},
    "X": {"callback": _fraction},
    "X,Y,Z": {"callback": _numbers},
}
"""The same for a flag that is given once. Any other placeholder stands for plain text."""


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def flags_of(options: Any, *names: str, required: tuple[str, ...] = ()) -> Decorator:
    """The flags of a class of options: those of these names, or all."""
    declared = (each for each in dataclasses.fields(options) if each.metadata["flag"])
    fields = [each for each in declared if not names or each.name in names]
    return together(*(_flag(each, each.name in required) for each in fields))


def keywords(options: Any, given: dict[str, Any], *names: str) -> dict[str, Any]:
    """The arguments that the flags of a class of options stand for. One that was not given keeps its default."""
    wanted = names or [each.name for each in dataclasses.fields(options) if each.metadata["flag"]]
    return {name: given[name] for name in wanted if given[name] not in (None, [], {})}


def _flag(field: dataclasses.Field[Any], is_required: bool) -> Decorator:
    words, meaning = field.metadata["flag"].split(), field.metadata["meaning"]
    spellings = [word for word in words if word.startswith("-")]
    settings: dict[str, Any] = {"required": True} if is_required else {}
    if spellings == words:
        settings |= {"default": field.default, "is_flag": True}
        if field.default is True:
            settings["flag_value"], meaning = False, meaning.replace("Whether to", "Don't")
    elif "|" in (placeholder := words[-1]):
        settings["type"] = click.Choice(placeholder.split("|"), case_sensitive=False)
    elif placeholder in _REPEATED:
        settings |= {"metavar": placeholder, "multiple": True, "callback": _REPEATED[placeholder]}
        meaning += " Repeatable."
    else:
        settings |= {"metavar": placeholder, **_SINGLE.get(placeholder, {})}
        meaning += " @FILE reads it from a file." if placeholder == "TEXT" else ""
    return click.option(*spellings, field.name, help=meaning, **settings)
