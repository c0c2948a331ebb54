"""A child process in which runtimes are tried, so that an abort or a hang does not reach the user's process."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, Literal

import cloudpickle

from passwright.backends.base import Backend
from passwright.errors import InputError
from passwright.text import first_line

Kind = Literal["refused", "crashed", "miscomputed"]


class Failure(Exception):
    """A runtime did not do what it was asked."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(detail)
        self.kind, self.detail = kind, detail


class _Child:
    """Started when it is needed, and again after it dies. It is sent pickles, and answers in JSON."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def call(self, job: Callable[..., Any], backend: Backend, *arguments: object) -> Any:
        """Return what `job(backend, *arguments)` does in the child, or raise a `Failure`."""
        try:
            request = cloudpickle.dumps((sys.path, cloudpickle.dumps((job, backend, arguments))))
        except Exception as error:
            raise _unusable(backend, first_line(error)) from error
        with self._lock:
            try:
                reply = self._exchange(request, backend)
            except BaseException:
                self.stop()
                raise
        if "error" in reply:
            raise Failure("refused", reply["error"])
        return reply["result"]

    def stop(self) -> None:
        with self._lock:
            if self._process is not None:
                with contextlib.suppress(OSError), self._log, self._process as process:
                    process.kill()
                self._process = None

    def _exchange(self, request: bytes, backend: Backend) -> dict[str, Any]:
        if self._process is None or self._process.poll() is not None:
            self._start()
        process, hung = self._process, threading.Event()
        assert process and process.stdin and process.stdout

        def give_up() -> None:
            hung.set()
            process.kill()

        logged = self._log.seek(0, os.SEEK_END)
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        # The child first says that it has the request: what goes wrong before that is no node's fault.
        receipt = json.loads(process.stdout.readline() or "{}")
        if receipt != {"result": None}:
            raise _unusable(backend, receipt.get("error") or self._ending(process, logged))
        timer = threading.Timer(backend.timeout, give_up)
        timer.start()
        try:
            line = process.stdout.readline()
        finally:
            timer.cancel()
        if hung.is_set():
            raise Failure("crashed", f"it gave no answer in {backend.timeout:g} seconds")
        if not line.endswith(b"\n"):
            raise Failure("crashed", self._ending(process, logged))
        reply: dict[str, Any] = json.loads(line)
        return reply

    def _start(self) -> None:
        self.stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-c", "from passwright.backends.worker import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
            )
        except OSError as error:
            raise InputError(f"cannot start a process to try backends in: {error.strerror}") from error

    def _ending(self, process: subprocess.Popen[bytes], logged: int) -> str:
        status = process.wait()
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
        self._log.seek(logged)
        words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()[:200]
        return f"its process ended ({how}){words and ': '}{words}"


def _unusable(backend: Backend, cause: str) -> InputError:
    return InputError(f"the backend '{backend.name}' can't be copied to a child process to be tried: {cause}")


CHILD = _Child()
atexit.register(CHILD.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(CHILD).update(vars(_Child())))
