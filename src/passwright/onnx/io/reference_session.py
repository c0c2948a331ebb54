"""onnxruntime as the reference: on the CPU, with its own optimisations off.

The child process imports this module to run models in, so it imports little.
"""

import ctypes
import math
import mmap
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from passwright.base.child_process import release_memory
from passwright.verification.observers import Statistics, Watch, statistics_of, watched_names

_M_PERTURB = -6
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ARRAY_TYPES = frozenset(f"tensor({name})" for name in ("bool", "double", "float", "float16", "string", *_INTEGERS))


class InFile(NamedTuple):
    """A weight that is mapped from where it lies."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def session_from(model: bytes | str, *, threads: int = 0, libraries: Iterable[str] = ()) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy every weight, for a run or two
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for library in libraries:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


_sessions: dict[int, tuple[Any, dict[str, Any]]] = {}


def check_loads(model: bytes | str, libraries: Iterable[str]) -> None:
    session_from(model, threads=1, libraries=libraries)


def open_session(key: int, model: bytes, threads: int, libraries: Iterable[str], abandoned: Iterable[int]) -> None:
    close_sessions(abandoned)
    _sessions[key] = session_from(model, threads=threads, libraries=libraries), {}


def keep_weights(key: int, weights: Mapping[str, Any]) -> None:
    _sessions[key][1].update(_arrays(weights))


def close_sessions(keys: Iterable[int]) -> None:
    had_weights = [bool(_sessions.pop(key)[1]) for key in keys if key in _sessions]
    if any(had_weights):
        release_memory()


def run_session(
    key: int, feed: Mapping[str, Any], outputs: Collection[str], watch: Watch
) -> tuple[dict[str, Any], Statistics]:
    """The statistics of the watched values, and the outputs: those named, and all other arrays that aren't watched."""
    session, weights = _sessions[key]
    names = [each.name for each in session.get_outputs() if each.name in outputs or each.type in _ARRAY_TYPES]
    results = dict(zip(names, session.run(names, weights | _arrays(feed)))) if names else {}
    unwanted = watched_names(watch).difference(outputs)
    return {name: value for name, value in results.items() if name not in unwanted}, statistics_of(results, watch)


def fill_new_memory(byte: int) -> None:
    """Make memory that nothing has set show as such, where the C library can. 0 turns that off."""
    if os.name == "posix" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_PERTURB, byte)


def _arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    """Map each weight that lies in a file. A mapping, and its memory, goes with its last array."""
    maps = {}
    for path in {each.path for each in values.values() if isinstance(each, InFile)}:
        with path.open("rb") as file:
            maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        name: np.ndarray(each.shape, each.dtype, maps[each.path], each.offset) if isinstance(each, InFile) else each
        for name, each in values.items()
    }
