"""Options that are declared once, as the fields of a dataclass, for a function and for a command."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_O = TypeVar("_O")
_R = TypeVar("_R")


def option(default: object, flag: str | None, meaning: str) -> Any:
    """Declare an option. `flag` is its usage on the command line, which `cli/flags.py` knows how to parse."""
    return dataclasses.field(default=default, metadata={"flag": flag, "meaning": meaning})


def takes(options: Callable[_P, _O]) -> Callable[[Callable[[_O], _R]], Callable[_P, _R]]:
    """Turn a function of one options object into a function of its fields, for callers, `help` and editors alike."""

    def decorate(job: Callable[[_O], _R]) -> Callable[_P, _R]:
        @functools.wraps(job)
        def public(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
            return job(options(*arguments, **keywords))

        fields = {each.name: each for each in dataclasses.fields(options)}  # type: ignore[arg-type]
        signature = inspect.signature(options).replace(return_annotation=job.__annotations__["return"])
        listing = [f"- `{name}`: {fields[name].metadata['meaning']}" for name in signature.parameters]
        vars(public)["__signature__"] = signature
        public.__doc__ = "\n".join([inspect.getdoc(job) or "", "", *listing])
        return public

    return decorate
