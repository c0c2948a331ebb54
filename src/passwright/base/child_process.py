"""The child process in which runtimes are tried, so that a crash or a hang does not reach the user's process."""

import atexit
import contextlib
import ctypes
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from passwright.base.errors import InputError, first_line
from passwright.base.progress import current_deadline

Kind = Literal["refused", "crashed", "miscomputed"]
_WATCH_SECONDS = 0.2


class Failure(Exception):
    """A runtime did not do what it was asked."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(detail)
        self.kind, self.detail = kind, detail


class Timeout(Failure):
    def __init__(self, seconds: float) -> None:
        super().__init__("crashed", f"it gave no answer in {seconds:g} seconds")


class ChildProcess:
    """Calls functions in another process, which starts when it is needed, and again after it dies."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = math.inf
        self.lock = threading.RLock()
        """Held during each call. Hold it to make several calls to the same process."""
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):  # a forked worker must not talk to its parent's child
            os.register_at_fork(after_in_child=lambda: vars(self).update(_process=None, lock=threading.RLock()))

    def start(self) -> int:
        """Start the process unless it is running, without waiting for it. Return its id."""
        with self.lock:
            if self._process is None or self._process.poll() is not None:
                self._spawn()
            assert self._process is not None
            return self._process.pid

    def is_running(self, process: int) -> bool:
        return self._process is not None and self._process.pid == process and self._process.poll() is None

    def call(self, job: Callable[..., Any], *arguments: object, timeout: float, subject: str) -> Any:
        """Return `job(*arguments)`, or raise a `Failure`. `subject` names the arguments if they can't be sent."""
        import cloudpickle

        unsendable = f"{subject} can't be copied to a child process to be tried"
        try:
            request = pickle.dumps((sys.path, cloudpickle.dumps((job, arguments))))
        except Exception as error:
            raise InputError(f"{unsendable}: {first_line(error)}") from error
        (deadline := current_deadline()).check()
        with self.lock:
            try:
                if problem := self._send(request):
                    raise InputError(f"{unsendable}: {problem}")
                problem, result = self._receive(min(timeout, deadline.seconds_left))
            except BaseException as error:
                self.stop()
                if isinstance(error, Timeout):
                    deadline.check()
                raise
        if problem:
            raise Failure("refused", problem)
        return result

    def stop(self) -> None:
        with self.lock:
            if self._process is not None:
                with contextlib.suppress(OSError), self._log, self._process as process:
                    process.kill()
                self._process = None

    def _send(self, request: bytes) -> str | None:
        """Send a request, and return what went wrong before the job began, which is no model's fault."""
        self.start()
        assert self._process and self._process.stdin
        self._logged = self._log.seek(0, os.SEEK_END)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        try:
            return self._receive(math.inf)[0]
        except Failure as failure:
            return failure.detail

    def _receive(self, timeout: float) -> tuple[str | None, Any]:
        process = self._process
        assert process and process.stdout
        self._deadline = deadline = time.monotonic() + timeout
        try:
            return pickle.load(process.stdout)  # type: ignore[no-any-return]
        except (EOFError, pickle.UnpicklingError):
            if time.monotonic() >= deadline:
                raise Timeout(timeout) from None
            raise Failure("crashed", self._ending(process.wait())) from None
        finally:
            self._deadline = math.inf

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """Kill the process once a call is overdue. A timer for each call would cost more than a small model's run."""
        while process is self._process:
            if time.monotonic() >= self._deadline:
                process.kill()
            time.sleep(_WATCH_SECONDS)

    def _spawn(self) -> None:
        self.stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # The answers get a descriptor of their own before any import, because libraries print.
        script = f"import os; out = os.dup(1); os.dup2(2, 1); from {__name__} import serve; serve(out, {os.getpid()})"
        command, pipe = [sys.executable, "-P", "-c", script], subprocess.PIPE
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        except OSError as error:
            raise InputError(f"cannot start a process to run models in: {error.strerror}") from error
        threading.Thread(target=self._watch, args=[self._process], daemon=True).start()

    def _ending(self, status: int) -> str:
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
        self._log.seek(self._logged)
        words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()[:200]
        return f"its process ended ({how}){words and ': '}{words}"


def serve(descriptor: int, parent: int) -> None:
    """The child's loop. It answers each request twice: once it has read it, and once the job is done."""
    requests, answers = os.fdopen(0, "rb"), os.fdopen(descriptor, "wb")
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here

    def end_with_parent() -> None:
        """Exit once the parent is gone. A job may never end, and a parent that is killed can't stop it."""
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=end_with_parent, daemon=True).start()

    def answer(problem: str | None, result: object = None) -> None:
        answers.write(pickle.dumps((problem, result), protocol=5))
        answers.flush()

    while requests.peek():
        try:
            sys.path[:], request = pickle.load(requests)
            job, arguments = pickle.loads(request)
            answer(None)
            answer(None, job(*arguments))
        except Exception as error:
            answer(first_line(error))


def release_memory() -> None:
    """Hand freed memory back to the system, where the C library can. An idle child would otherwise keep a model's."""
    if os.name == "posix" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


CHILD = ChildProcess()
"""For trying backends."""
