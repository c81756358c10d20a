"""Transactions on a trial's or an arena's SQLite file, from any thread or process."""

import hashlib
import os
import socket
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ope.errors import LogError
from ope.log.calls import Request
from ope.log.live.requests import load_request
from ope.log.live.schema import TRIAL, Format, is_database


class LogWriteError(LogError):
    """A trial's file could not be written, for example because the disk is full. The failed write left no trace."""


def place_of(path: Path) -> str:
    """Return a hash of the host and path. It enters every draw, so files that share a seed get different draws."""
    return hashlib.sha256(f"{socket.gethostname()}:{path}".encode(errors="replace")).hexdigest()


class Store:
    """One connection to a database, shared by the threads of a process and opened on first use."""

    def __init__(
        self, path: str | os.PathLike[str], schema: Format = TRIAL, lock_timeout: float = 30.0, create: bool = False
    ) -> None:
        self.path = Path(path).resolve()
        self._schema, self._lock_timeout = schema, lock_timeout
        if not create and not is_database(self.path):
            raise LogError(f"{path}: is not the database of a stepin {schema.name}. Check the path.")
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._connection: sqlite3.Connection | None = None
        self._inherited: list[sqlite3.Connection | None] = []

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield the connection inside a transaction, which is on disk when the block ends, or is rolled back."""
        if self._pid != os.getpid():  # After a fork, the parent's connection must be neither used nor closed.
            self._inherited.append(self._connection)
            self._lock, self._pid, self._connection = threading.Lock(), os.getpid(), None
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                with self._connection as connection:  # This commits, or rolls back if the block or the commit fails.
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield connection
            except sqlite3.DatabaseError as cause:
                if cause.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                    raise LogError(f"{self.path}: exists, and is not a database. Name another file.") from None
                raise LogWriteError(
                    f"{self.path}: cannot be written ({cause}). Check that its folder exists and has free space, and "
                    "that no other program holds it locked."
                ) from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, self._lock_timeout, isolation_level=None, check_same_thread=False)
        try:
            connection.row_factory = sqlite3.Row
            if _has_tables(connection):
                self._schema.check(connection, self.path)
            self._use_wal(connection)
            connection.execute("PRAGMA synchronous = FULL")
            if not _has_tables(connection):
                self._create(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        """Switch to write-ahead logging. This retries, because SQLite does not wait for the lock that it needs here."""
        give_up = time.monotonic() + self._lock_timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as cause:
                if cause.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

    def _create(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        if not _has_tables(connection):  # Another process may have created them while this one waited.
            for statement in self._schema.statements:
                connection.execute(statement, {"id": uuid.uuid4().hex, "place": place_of(self.path)})
            connection.execute(f"PRAGMA application_id = {self._schema.application_id}")
            connection.execute(f"PRAGMA user_version = {self._schema.version}")
        connection.execute("COMMIT")

    def request(self, episode: int, step: int) -> Request:
        """Return what a reviewer of this stored decision sees."""
        with self.transaction(write=False) as connection:
            return load_request(connection, episode, step)

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                if self._connection is not None:
                    self._connection.close()
                self._connection = None


def _has_tables(connection: sqlite3.Connection) -> bool:
    return connection.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
