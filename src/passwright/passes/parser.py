"""Pipeline text: `inline, until_stable(fold_constants(max_growth=0), dead_code)`.

The text is a list of Python calls, so Python's parser reads it. Nothing in it is ever evaluated.
"""

import ast
import dataclasses
import inspect
import types
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from passwright.base.errors import InputError, first_line
from passwright.base.wording import suggestion
from passwright.passes.base import FunctionPass, Pass, as_pass
from passwright.passes.catalog import Catalog

MAX_LENGTH = 100_000
"""How many characters pipeline text may have."""
MAX_DEPTH = 64
"""How deeply pipelines may nest."""


def parse_passes(text: str, catalog: Catalog, groups: Mapping[str, type[Pass]]) -> list[Pass]:
    """Read pipeline text into passes. `groups` are the kinds of pipeline, by keyword."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"the pipeline text has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"[{text}\n]", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "it nests too deeply"
        raise InputError(f"cannot read the pipeline text: {cause}; write names with commas between") from None
    if not isinstance(tree, ast.List):
        raise InputError("cannot read the pipeline text: write names with commas between")
    reader = _Reader(f"[{text}\n]", catalog, groups)
    return [reader.item(each, 1) for each in tree.elts]


@dataclasses.dataclass
class _Reader:
    text: str
    catalog: Catalog
    groups: Mapping[str, Callable[..., Pass]]

    def item(self, tree: ast.expr, depth: int) -> Pass:
        if depth > MAX_DEPTH:
            raise InputError(f"pipelines may nest at most {MAX_DEPTH} deep")
        call = tree if isinstance(tree, ast.Call) else ast.Call(tree, [], [])
        # A name such as dead-code is no Python name, but deserves a suggestion as much as any other.
        name = call.func.id if isinstance(call.func, ast.Name) else self._source(call.func)
        options = {keyword.arg or "**": keyword.value for keyword in call.keywords}
        if name in self.groups:
            return self._group(name, [self.item(each, depth + 1) for each in call.args], options)
        entry = self.catalog.find(name)
        if call.args:
            raise InputError(f"'{name}' takes options by name only, as in {name}(option=1)")
        return _configured(name, entry, {key: self._literal(value) for key, value in options.items()})

    def _group(self, keyword: str, passes: list[Pass], trees: dict[str, ast.expr]) -> Pass:
        kind = self.groups[keyword]
        known = list(inspect.signature(kind).parameters)[1:]
        _check_keys(keyword, trees, known)
        if known[0] in ("times", "condition") and known[0] not in trees:
            raise InputError(f"'{keyword}' needs the option '{known[0]}'")
        options: dict[str, Any] = {
            key: self.catalog.find(self._source(tree)) if key == "condition" else self._literal(tree)
            for key, tree in trees.items()
        }
        if not isinstance(options.get("name", ""), str):
            raise InputError(f"the name of a {keyword} must be quoted text")
        return kind(passes, **options)

    def _literal(self, tree: ast.expr) -> Any:
        try:
            return ast.literal_eval(tree)
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{self._source(tree)} is not a number, True, False, quoted text or a list") from None

    def _source(self, tree: ast.expr) -> str:
        return (ast.get_source_segment(self.text, tree) or "")[:80]


def _configured(name: str, entry: Any, options: dict[str, Any]) -> Pass:
    fields = [field.name for field in dataclasses.fields(entry)] if dataclasses.is_dataclass(entry) else []
    _check_keys(name, options, fields)
    if options:
        hints = typing.get_type_hints(entry if isinstance(entry, type) else type(entry))
        options = {key: _typed(name, key, value, hints[key]) for key, value in options.items()}
    try:
        if isinstance(entry, type):
            return as_pass(entry(**options))
        if options:
            return as_pass(dataclasses.replace(entry, **options))
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot make the pass '{name}': {first_line(error)}") from error
    return entry if isinstance(entry, Pass) else FunctionPass(entry, name)


def _check_keys(name: str, given: typing.Iterable[str], known: typing.Sequence[str]) -> None:
    for key in given:
        if key not in known:
            hint = suggestion(key, known) or f"; it takes {', '.join(known) or 'none'}"
            raise InputError(f"'{name}' has no option '{key}'{hint}")


def _typed(name: str, key: str, value: Any, hint: Any) -> Any:
    """The value as the option's declared type. Only the outermost type is checked."""
    origin = typing.get_origin(hint)
    if origin is typing.Literal and value in typing.get_args(hint):
        return value
    for choice in typing.get_args(hint) if origin in (types.UnionType, typing.Union) else (hint,):
        kind = typing.get_origin(choice) or choice
        if kind is Any:
            return value
        if (kind, type(value)) in ((float, int), (tuple, list), (list, tuple)):
            return kind(value)
        if isinstance(kind, type) and isinstance(value, kind) and not (kind is int and isinstance(value, bool)):
            return value
    wanted = hint.__name__ if isinstance(hint, type) else hint
    raise InputError(f"the option '{key}' of '{name}' must be {wanted}, not {value!r}")
