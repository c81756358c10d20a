"""An SQLite connection that is never open when the process forks.

A child inherits SQLite's record of the file's locks, but not the locks. Even through a new connection it would then
write unprotected, and whoever closed the file next would delete its write-ahead log. See section 2.6 of
sqlite.org/howtocorrupt.html. So every connection is closed just before a fork, and opened again at its next use.
"""

import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakSet


class ForkSafeConnection:
    """A connection that is opened on demand. Hold `lock` while using it: a fork waits for that."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self.lock = threading.RLock()
        self._path, self._connect = path, connect
        self._connection: sqlite3.Connection | None = None
        self._opened_by = 0
        with _REGISTERING:
            _CONNECTIONS.add(self)

    def get(self) -> sqlite3.Connection:
        """Return the connection. Raises `sqlite3.OperationalError` if this process inherited one to the same file."""
        if self._connection is None or self._is_inherited():
            # A program that forks from C, such as uWSGI, may not run Python's hooks.
            if any(each._path == self._path and each._is_inherited() for each in _registered()):
                raise sqlite3.OperationalError("this process was forked while the file was open")
            self._connection, self._opened_by = self._connect(), os.getpid()
        return self._connection

    def close(self) -> None:
        """Close the connection, unless it is inherited: closing that could delete the parent's write-ahead log."""
        with self.lock:
            if self._connection is not None and not self._is_inherited():
                self._connection.close()
                self._connection = None

    __del__ = close

    def _is_inherited(self) -> bool:
        return self._connection is not None and self._opened_by != os.getpid()


_CONNECTIONS: WeakSet[ForkSafeConnection] = WeakSet()
_REGISTERING = threading.RLock()
_HELD_FOR_FORK: list[ForkSafeConnection] = []


def _registered() -> list[ForkSafeConnection]:
    # This must not wait for `_REGISTERING`, which a forking thread holds while it waits for the caller's lock.
    while True:
        try:
            return list(_CONNECTIONS)
        except RuntimeError:  # another thread added one
            continue


def _before_fork() -> None:
    _REGISTERING.acquire()
    for each in _registered():
        each.lock.acquire()
        _HELD_FOR_FORK.append(each)
        # It is in a transaction only if this very thread forks from within one. The child is then refused, by `get`.
        if each._connection is not None and not each._connection.in_transaction:
            each.close()


def _after_fork() -> None:
    while _HELD_FOR_FORK:
        _HELD_FOR_FORK.pop().lock.release()
    _REGISTERING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
