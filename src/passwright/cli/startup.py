"""Settings for a process that runs one command and ends."""

import gc
import importlib
import io
import os
import signal
import sys
from types import ModuleType
from typing import Any, NoReturn

from passwright.base.errors import Terminated


def prepare_process() -> None:
    # A model is a great many objects that live to the end, and NumPy is asked for no linear algebra.
    gc.set_threshold(50_000, 10, 10)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in ("SIGTERM", "SIGHUP"):  # they end a run as Ctrl-C does, so that its scratch files are deleted
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _terminate)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a terminal's code page may lack a node's name


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def import_onnx_ir_without_sympy() -> None:
    """Import onnx_ir, but put off sympy, which we never need and which is a third of a small job's time."""
    if "sympy" in sys.modules or "onnx_ir" in sys.modules:
        return

    def deferred(name: str) -> Any:
        if sys.modules.get("sympy") is not stand_in:
            return getattr(importlib.import_module("sympy"), name)
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: deferred(name)(*args, **kwargs)

    stand_in = sys.modules["sympy"] = ModuleType("sympy")
    vars(stand_in)["__getattr__"] = deferred
    try:
        importlib.import_module("onnx_ir")
    finally:
        del sys.modules["sympy"]
