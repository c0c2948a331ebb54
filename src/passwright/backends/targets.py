"""Resolving the user's backend arguments to support rules and runtimes."""

import os
from collections.abc import Mapping

from passwright.backends.base import Backend
from passwright.backends.names import runtime_named, runtime_names
from passwright.backends.onnxruntime import OnnxRuntime
from passwright.base.errors import InputError, missing_extra
from passwright.base.wording import suggestion
from passwright.planning.support import Combination, Negation, Support, as_support
from passwright.planning.table_reader import table, table_names

_XNNPACK = "xnnpack"


def backends_from(given: object) -> list[Support]:
    """One backend or several by priority: runtimes, tables, `TABLE@RUNTIME`, rules or ExecuTorch partitioners."""
    if isinstance(given, Mapping):
        backends = [_backend(each).named(name) for name, each in given.items()]
    else:
        backends = [_backend(each) for each in (given if isinstance(given, list | tuple) else [given])]
    if not backends:
        raise InputError("no backend was given")
    names = [backend.name for backend in backends]
    return [each.named(f"{each.name}{at}") if names.count(each.name) > 1 else each for at, each in enumerate(backends)]


def runtime_of(backend: Support) -> Backend:
    """The runtime that runs its partitions. A bare table or rule is rehearsed on onnxruntime."""
    runtimes = _runtimes_in(backend)
    if len({each.cache_identity() for each in runtimes}) > 1:
        raise InputError(f"'{backend.name}' combines several runtimes; give them as a list, in order of priority")
    return runtimes[0] if runtimes else OnnxRuntime()


def has_runtime(backend: Support) -> bool:
    """False for a bare table or rule."""
    return bool(_runtimes_in(backend))


def _runtimes_in(rule: Support) -> list[Backend]:
    if isinstance(rule, Combination) and not isinstance(rule, Negation):
        return [runtime for part in rule.parts for runtime in _runtimes_in(part)]
    return [rule] if isinstance(rule, Backend) else []


def _xnnpack() -> Support:
    try:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    except ImportError:
        raise missing_extra("the backend 'xnnpack'", "executorch") from None
    return _backend(XnnpackPartitioner())


def _backend(given: object) -> Support:
    if hasattr(given, "ops_to_not_decompose"):
        from passwright.backends.executorch import ExecuTorchSupport

        return ExecuTorchSupport(given)
    if not isinstance(given, str):
        return table(given) if isinstance(given, os.PathLike) else as_support(given)
    if given.lower() in table_names():
        return table(given)
    if given.lower() == _XNNPACK:
        return _xnnpack()
    if (is_file := os.path.isfile(given)) and os.path.splitext(given)[1]:  # noqa: PTH113, PTH122
        return table(given)
    restriction, _, name = given.rpartition("@")
    if (runtime := runtime_named(name)) is not None:
        return table(restriction) & runtime if restriction else runtime
    if is_file or "." in name.partition(":")[0]:
        return table(given)
    known = [*(() if restriction else [*table_names(), _XNNPACK]), *runtime_names()]
    hint = suggestion(name, known) or f"; give {'' if restriction else 'a table file or '}one of {', '.join(known)}"
    raise InputError(f"unknown backend '{name}'{hint}")
