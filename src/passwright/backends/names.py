"""Runtimes by name: `RUNTIME`, or `RUNTIME:option=value,...`."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from passwright.backends.accelerator import Accelerator
from passwright.backends.base import Backend
from passwright.backends.runtimes.onnxruntime import PROVIDER_SUFFIX, OnnxRuntime
from passwright.backends.runtimes.openvino import OpenVino
from passwright.backends.runtimes.qnn.toolchain import Qnn
from passwright.backends.runtimes.rknn.toolchain import Rknn
from passwright.backends.toolchains.interface import Toolchain
from passwright.backends.torch_backend import Inductor
from passwright.base.entry_points import installed, load_installed
from passwright.base.errors import InputError, first_line

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\{.*?\}(?=,|$)|\[[^\]]*\]|[^,])+""")
_BUILT_IN: dict[str, Callable[..., Backend]] = {
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "qnn": Qnn,
    "rknn": lambda chip=None: Accelerator(Rknn(), chip),
    "inductor": Inductor,
}


def runtime_names() -> list[str]:
    return [*_BUILT_IN, *_installed()]


def runtime_named(text: str) -> Backend | None:
    """None if the text names no runtime."""
    name, _, options = text.partition(":")
    name = name.strip()
    make = _factory(name)
    if make is None:
        return None
    positional, keywords = _arguments(options, make)
    try:
        backend = make(*positional, **keywords)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot make the backend '{text}': {first_line(error)}") from error
    if not isinstance(backend, Backend):
        raise InputError(f"the installed backend '{name}' gives a {type(backend).__name__}, not a Backend")
    return backend.named(name.lower()) if backend.name == Backend.name else backend


def _arguments(options: str, make: Callable[..., Backend]) -> tuple[list[str], dict[str, object]]:
    """A value may hold commas: in quotes or brackets, or before a word that can be no argument of its own."""
    places = [p for p in inspect.signature(make).parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    positional: list[str] = []
    keywords: dict[str, str] = {}
    for word in filter(str.strip, _WORD.findall(options)):
        key, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.-]+", key.strip()):
            keywords[key.strip()] = value.strip()
        elif keywords and (positional or not places or places[0].name in keywords):
            keywords[list(keywords)[-1]] += f",{word.strip()}"
        else:
            positional.append(word.strip())
    return positional, {key: _value(value) for key, value in keywords.items()}


def _factory(name: str) -> Callable[..., Backend] | None:
    if name.lower() in _BUILT_IN:
        return _BUILT_IN[name.lower()]
    if name.lower().endswith(PROVIDER_SUFFIX.lower()):
        return functools.partial(OnnxRuntime, name)
    point = _installed().get(name.lower())
    offered: Any = point and load_installed(point, "backend")
    if isinstance(offered, type) and issubclass(offered, Toolchain):
        return lambda chip=None, **options: Accelerator(offered(**options), chip)
    return offered  # type: ignore[no-any-return]


def _installed() -> dict[str, Any]:
    return {name.lower(): point for name, point in installed("backends").items()}


def _value(text: str) -> object:
    if len(text) > 1 and text[0] == text[-1] in "\"'":
        return text[1:-1]
    if text.isascii() and text.isdigit():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
