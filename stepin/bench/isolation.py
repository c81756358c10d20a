"""Runs a user's estimator in a separate process, so that even a segmentation fault or a hang cannot end the run."""

import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from ope.workers import follow_parent

_STARTUP_SECONDS = 120


class Crash(Exception):
    """A user's estimator raised an exception, ran out of time, or ended its process. The message says which."""


@dataclass(frozen=True)
class Sandbox:
    """A pool of child processes. They are slow to start, so they are reused, and they end when the pool does."""

    timeout: float
    import_path: tuple[str, ...] = ()  # added to each child's sys.path
    _idle: list["_Child"] = field(default_factory=list, compare=False)

    def run(self, task: Callable[[Any], Any], packed_function: bytes) -> Any:
        """Return `task(function)`, computed in a child process, or raise `Crash`. `task` must be picklable."""
        try:
            child = self._idle.pop()
        except IndexError:
            child = _Child()
        try:
            result, error = child.ask((self.import_path, packed_function, task), self.timeout)
        except BaseException:
            child.stop()
            raise
        self._idle.append(child)
        if error:
            raise Crash(error)
        return result


class _Child:
    """A process that runs `serve`. It is stopped when this object is collected, or at exit."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve({theirs.fileno()})"]
        # What the estimator prints must not mix with results on standard output.
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        self.stop = weakref.finalize(self, _stop, self._process, self._pipe)
        theirs.close()
        self._pipe.poll(_STARTUP_SECONDS)
        self._pipe.recv()

    def ask(self, request: object, timeout: float) -> tuple[Any, str | None]:
        """Send a request, and return either (result, None) or (None, a description of the exception)."""
        try:
            self._pipe.send(request)
            if not self._pipe.poll(timeout):
                raise Crash(f"it took more than {timeout:g} s")
            return self._pipe.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise Crash(f"its process ended with {how}") from None


def _stop(process: subprocess.Popen[bytes], pipe: Connection) -> None:
    process.kill()
    process.wait()
    pipe.close()


def serve(descriptor: int) -> None:
    """Answer the parent's requests until it closes the pipe. This is the child's main function."""
    follow_parent()
    pipe = Connection(descriptor)
    pipe.send("ready")
    functions: dict[bytes, Any] = {}  # each is unpickled once, so that it keeps any state from log to log
    with suppress(EOFError):
        while True:
            import_path, packed_function, task = pipe.recv()
            sys.path += [folder for folder in import_path if folder not in sys.path]
            try:
                if packed_function not in functions:
                    functions[packed_function] = cloudpickle.loads(packed_function)
                pipe.send((task(functions[packed_function]), None))
            except Exception as cause:
                pipe.send((None, f"{type(cause).__name__}: {cause}{_location(cause)}"))


def _location(cause: Exception) -> str:
    """Describe the traceback's last frame in the user's own code. Pickled code does not keep its file's name."""
    libraries = (str(Path(__file__).parent), sys.prefix, sys.base_prefix)
    for frame in reversed(traceback.extract_tb(cause.__traceback__)):
        if not frame.filename.startswith(libraries) and not frame.filename.endswith((".pyx", ".pxi")):
            return f" (in {frame.name}, line {frame.lineno})"
    return ""
