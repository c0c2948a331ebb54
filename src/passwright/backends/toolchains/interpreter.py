"""Calling functions in another Python, for a toolkit whose pinned dependencies need an environment of their own."""

import functools
import inspect
import pickle
import subprocess
import textwrap
import threading
from collections.abc import Callable
from typing import Any

from passwright.base.errors import InputError
from passwright.base.files import StrPath

_ONE_AT_A_TIME = threading.Lock()
_PROTOCOL = 4
"""Every Python since 3.4 reads it."""
# The answers get a descriptor of their own, because toolkits print. The loop ends when our end of the pipe closes.
_SERVER = f"""
import os, pickle, sys
answers, names = os.fdopen(os.dup(1), "wb"), {{}}
os.dup2(2, 1)
while sys.stdin.buffer.peek():
    source, name, arguments = pickle.load(sys.stdin.buffer)
    try:
        exec(source, names)
        answer = pickle.dumps((None, names[name](*pickle.loads(arguments))), {_PROTOCOL})
    except Exception as error:
        answer = pickle.dumps((str(error) or type(error).__name__, None), {_PROTOCOL})
    answers.write(answer)
    answers.flush()
"""


def call_in(python: StrPath, function: Callable[..., Any], *arguments: object) -> Any:
    """Return `function(*arguments)` from the interpreter at `python`, which need not have passwright.

    Only the function's source is sent, so it must import what it uses, and have no annotations. Its `global` names
    last from call to call. Arguments and results are pickled. An error or a crash there raises a `RuntimeError`.
    """
    with _ONE_AT_A_TIME:
        return _call_in(str(python), function, arguments)


def _call_in(python: str, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    if (process := _process_of(python)).poll() is not None:
        _process_of.cache_clear()
        process = _process_of(python)
    assert process.stdin and process.stdout
    request = textwrap.dedent(inspect.getsource(function)), function.__name__, pickle.dumps(arguments, _PROTOCOL)
    try:
        pickle.dump(request, process.stdin, _PROTOCOL)
        process.stdin.flush()
        problem, result = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError):
        raise RuntimeError(f"the toolkit's process ended, with status {process.wait()}") from None
    except BaseException:
        process.kill()  # or the next call would get this one's answer
        process.wait()
        raise
    if problem is not None:
        raise RuntimeError(problem)
    return result


@functools.cache
def _process_of(python: str) -> subprocess.Popen[bytes]:
    try:
        # -I keeps our own packages, which PYTHONPATH names, out of its environment.
        return subprocess.Popen([python, "-I", "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except OSError as error:
        raise InputError(f"cannot start {python}: {error.strerror}") from error
