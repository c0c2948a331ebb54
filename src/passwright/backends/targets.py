"""Resolving the user's backend arguments to devices."""

import os
from collections.abc import Mapping

from passwright.backends.base import Backend
from passwright.backends.device import Device
from passwright.backends.names import runtime_named, runtime_names
from passwright.base.errors import InputError, missing_extra
from passwright.base.wording import suggestion
from passwright.planning.support import Support, as_support
from passwright.planning.tables.reader import table, table_names

_XNNPACK = "xnnpack"


def devices_from(given: object) -> list[Device]:
    """One backend or several by priority: runtimes, tables, `TABLE@RUNTIME`, rules or ExecuTorch partitioners."""
    if isinstance(given, Mapping):
        backends = [_backend(each).named(name) for name, each in given.items()]
    else:
        backends = [_backend(each) for each in (given if isinstance(given, list | tuple) else [given])]
    if not backends:
        raise InputError("no backend was given")
    names = [backend.name for backend in backends]
    for at, name in enumerate(names):
        if names.count(name) > 1:
            backends[at] = backends[at].named(f"{name}{at}")
    return [each if isinstance(each, Device) else Device(each) for each in backends]


def runtime_of(device: Device) -> Backend | None:
    """What really runs the nodes that a device takes. For an ExecuTorch partitioner, that is ExecuTorch's runtime."""
    if device.has_runtime:
        return device.runtime
    if (partitioner := getattr(device.parts[0], "partitioner", None)) is None:
        return None
    from passwright.backends.runtimes.executorch_runtime import ExecuTorchRuntime

    return ExecuTorchRuntime(partitioner, device.name)


def _xnnpack() -> Support:
    try:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    except ImportError:
        raise missing_extra("the backend 'xnnpack'", "executorch") from None
    return _backend(XnnpackPartitioner())


def _backend(given: object) -> Support:
    if hasattr(given, "ops_to_not_decompose"):
        from passwright.backends.runtimes.executorch import ExecuTorchSupport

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
