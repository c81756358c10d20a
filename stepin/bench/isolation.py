"""A user's estimator runs in a process of its own, so that not even a segmentation fault or a hang ends the run."""

import atexit
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from ope.workers import follow_parent

_STARTUP = 120  # seconds
_IDLE: list["_Helper"] = []


class Crash(Exception):
    """The message says how the call ended."""


def isolated(call: Callable[[], Any], path: tuple[str, ...], timeout: float) -> Any:
    try:
        helper = _IDLE.pop()
    except IndexError:
        helper = _Helper()
    try:
        answer, error = helper.ask(call, path, timeout)
    except BaseException:
        helper.stop()
        raise
    _IDLE.append(helper)
    if error:
        raise Crash(error)
    return answer


class _Helper:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-c", f"import {__name__} as helper; helper.serve({theirs.fileno()})"]
        # What the estimator prints must not mix with results on standard output.
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        theirs.close()
        self._pipe.poll(_STARTUP)
        self._pipe.recv()

    def ask(self, call: Callable[[], Any], path: tuple[str, ...], timeout: float) -> tuple[Any, str | None]:
        try:
            self._pipe.send((path, cloudpickle.dumps(call)))
            if not self._pipe.poll(timeout):
                raise Crash(f"it took more than {timeout:g} s")
            return self._pipe.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise Crash(f"its process ended with {how}") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


@atexit.register
def _stop_all() -> None:
    while _IDLE:
        _IDLE.pop().stop()


def serve(descriptor: int) -> None:
    follow_parent()
    pipe = Connection(descriptor)
    pipe.send("ready")
    with suppress(EOFError):
        while True:
            path, packed = pipe.recv()
            sys.path += [folder for folder in path if folder not in sys.path]
            try:
                pipe.send((cloudpickle.loads(packed)(), None))
            except Exception as cause:
                pipe.send((None, f"{type(cause).__name__}: {cause}{_place(cause)}"))


def _place(cause: Exception) -> str:
    """The last line of the user's own code."""
    ours = (str(Path(__file__).parent), sys.prefix, sys.base_prefix)
    frames = traceback.extract_tb(cause.__traceback__)
    own = [
        frame for frame in frames if not (frame.filename.startswith(ours) or frame.filename.endswith((".pyx", ".pxi")))
    ]
    return f" (in {own[-1].name}, line {own[-1].lineno})" if own else ""  # packed code does not keep its file's name
