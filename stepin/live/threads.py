"""Running functions in other threads, in ways that survive a fork and can be awaited."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Pool:
    """A pool of threads for each process. A forked child inherits a `ThreadPoolExecutor`, but none of its threads.

    A program does not exit until the work that it submitted is done.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process id

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run the function with the caller's context variables, and return its future."""
        pid = os.getpid()
        if (executor := self._executors.get(pid)) is None:
            executor = self._executors.setdefault(pid, ThreadPoolExecutor(self._size, f"stepin-{self._name}"))
        try:
            return executor.submit(contextvars.copy_context().run, call, function, *arguments)
        except (
            RuntimeError
        ):  # Another thread has just closed it, or the main thread has returned, which closes them all.
            return in_thread(function, *arguments, daemon=False)

    def close(self, wait: bool = True, drop: bool = False) -> None:
        """End this process's threads, once they have done the queued work or dropped it. `submit` starts new ones."""
        if executor := self._executors.pop(os.getpid(), None):
            executor.shutdown(wait, cancel_futures=drop)


class LoopSemaphore(threading.local):
    """An `asyncio.Semaphore` for whichever event loop is running. A thread has at most one of those."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self) -> asyncio.Semaphore:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._semaphore = loop, asyncio.Semaphore(self._size)
        return self._semaphore


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_in_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Do what `asyncio.run` does. Inspect and notebooks may patch that, so that it never closes its loop."""
    with asyncio.Runner() as runner:
        return runner.run(coroutine)


def in_thread(function: Callable[..., T], *arguments: Any, daemon: bool = True) -> Future[T]:
    """Start a function in a thread of its own, and return its future.

    This is for functions that may never return. In a pool, they would hold up other work, and the program's exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call(function, *arguments))
        except BaseException as cause:
            future.set_exception(cause)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=daemon).start()
    return future


def call(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function whose result may be awaited. An asyncio future cannot hold `StopIteration`, and would hang."""
    try:
        return function(*arguments)
    except StopIteration as cause:
        raise RuntimeError("The function raised StopIteration.") from cause
