"""Backends as users name them."""

import os
from collections.abc import Mapping

from passwright.errors import InputError
from passwright.planning.support import Support, as_support
from passwright.planning.table_files import table


def backends_from(given: object) -> list[Support]:
    """One backend or several by priority. Each is a name, a table file or a support rule."""
    if isinstance(given, Mapping):
        backends = [_backend(each).named(name) for name, each in given.items()]
    else:
        backends = [_backend(each) for each in (given if isinstance(given, list | tuple) else [given])]
    if not backends:
        raise InputError("no backend was given")
    names = [backend.name for backend in backends]
    return [each.named(f"{each.name}{at}") if names.count(each.name) > 1 else each for at, each in enumerate(backends)]


def _backend(given: object) -> Support:
    return table(given) if isinstance(given, str | os.PathLike) else as_support(given)
