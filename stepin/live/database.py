"""Transactions on a trial's or an arena's SQLite file, from any thread, event loop or process."""

import asyncio
import contextvars
import hashlib
import logging
import os
import socket
import sqlite3
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ope.errors import LogError
from ope.log.live.connection import ForkSafeConnection
from ope.log.live.schema import TRIAL, Format, is_database
from stepin.live.threads import Pool, call

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

_MAX_BATCH = 32  # jobs in one commit
_BUSY_SECONDS = 0.05  # The wait for another process's lock is made in steps of this length, so that a fork can go on.


class LogWriteError(LogError):
    """A trial's file could not be written, for example because the disk is full. The failed write left no trace."""


def place_of(path: Path) -> str:
    """Return a hash of the host and path. It enters every draw, so files that share a seed get different draws."""
    return hashlib.sha256(f"{socket.gethostname()}:{path}".encode(errors="replace")).hexdigest()


@dataclass(slots=True)
class _Job:
    work: Work[Any]
    writes: bool
    deadline: float  # when it stops waiting for another process's lock
    future: Future[Any] | None = None  # if it was submitted
    is_posted: bool = False
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    is_withdrawn: bool = False
    has_ended: bool = False  # It has been committed, has failed, or was dropped.
    result: Any = None
    error: BaseException | None = None

    def report(self) -> None:
        if self.future and self.error:
            self.future.set_exception(self.error)
        elif self.future:
            self.future.set_result(self.result)
        elif self.is_posted and self.error:
            logging.getLogger("stepin").error("A write that the agent did not wait for has failed. %s", self.error)


class Database:
    """Runs functions on a process's one connection, in the order given. Each takes effect whole, or not at all.

    Functions that are waiting together share a commit, and none of their results is returned until that is on disk. A
    function may be run by another thread than its caller's, so it must be quick, and must not use this object itself.
    """

    def __init__(
        self, path: str | os.PathLike[str], schema: Format = TRIAL, lock_timeout: float = 30.0, create: bool = False
    ) -> None:
        self.path, self.lock_timeout = Path(path).resolve(), lock_timeout
        if not create and not is_database(self.path):
            raise LogError(f"{path}: is not the database of a stepin {schema.name}. Check the path.")
        self._connection = ForkSafeConnection(self.path, partial(_connect, self.path, schema, lock_timeout))
        self._queues: dict[int, deque[_Job]] = {}  # by process id, so that a child does not repeat its parent's jobs
        self._writer = Pool(1, "writer")
        self._sweeps: dict[int, Future[None]] = {}  # the latest that each process has given to its writer

    def write(self, work: Work[T]) -> T:
        """Run a function of the connection, and return its result once its changes are on disk."""
        return self._run(work, writes=True)

    def read(self, work: Work[T]) -> T:
        """Run a function that changes nothing, and so needs no lock on the file."""
        return self._run(work, writes=False)

    def submit(self, work: Work[T], waiting_since: float | None = None) -> Future[T]:
        """Do the same as `write`, in the background. Cancelling the future before the work has begun drops it.

        `lock_timeout` counts from `waiting_since`, which is a value of `time.monotonic`, or else from now.
        """
        future: Future[T] = Future()
        self._enqueue(work, True, waiting_since, future=future)
        self._wake_writer()
        return future

    async def awrite(self, work: Work[T]) -> T:
        """Do the same as `write`, without blocking the event loop. It goes ahead even if the task is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self.submit(work)))

    def post(self, work: Work[Any]) -> None:
        """Do the same as `submit`, for a result that nobody needs. A failure goes to the logger "stepin"."""
        self._enqueue(work, True, is_posted=True)
        self._wake_writer()

    def close(self) -> None:
        """Finish the submitted work, and close the file. Any later use opens it again."""
        self._writer.close()
        self._connection.close()

    @property
    def _queue(self) -> deque[_Job]:
        return self._queues.setdefault(os.getpid(), deque())

    def _enqueue(self, work: Work[Any], writes: bool, since: float | None = None, **fields: Any) -> _Job:
        self._queue.append(job := _Job(work, writes, (since or time.monotonic()) + self.lock_timeout, **fields))
        return job

    def _wake_writer(self) -> None:
        def sweep() -> None:
            with suppress(IndexError):  # Another thread may have emptied the queue.
                self._run_through(self._queue[-1])

        last = self._sweeps.get(os.getpid())
        if last is None or last.running() or last.done():  # Otherwise it has yet to begin, and will find the new job.
            self._sweeps[os.getpid()] = self._writer.submit(sweep)

    def _run(self, work: Work[T], writes: bool) -> T:
        job = self._enqueue(work, writes)
        try:
            self._run_through(job)
        finally:
            job.is_withdrawn = True  # After KeyboardInterrupt, no other thread should run it.
        if job.error:
            raise job.error
        return job.result

    def _run_through(self, job: _Job) -> None:
        """Run batches until this job has been in one, whichever thread ran that."""
        while not job.has_ended:
            taken: list[_Job] = []
            try:
                with self._connection.lock:
                    if not job.has_ended:
                        self._run_batch(taken)
            finally:
                for each in taken:  # Callbacks run here, and so must not hold the lock.
                    each.report()
            if not (taken or job.has_ended):  # Another process has the file's lock. Other threads need a turn at ours.
                time.sleep(0.001)

    def _run_batch(self, taken: list[_Job]) -> None:
        """Run the jobs at the head of the queue in one transaction. Those that have ended are added to `taken`."""
        queue, connection = self._queue, None
        size = min(len(queue), _MAX_BATCH)
        try:
            connection = self._connection.get()
            connection.execute("BEGIN IMMEDIATE" if any(queue[k].writes for k in range(size)) else "BEGIN")
            for _ in range(size):
                if job := _take(queue, taken):
                    _run_job(job, connection, is_alone=size == 1)
            connection.commit()
        except BaseException as cause:
            if connection is not None:
                connection.rollback()
            if (
                isinstance(cause, Exception) and not taken
            ):  # It could not begin. If it was only busy, there is time left.
                is_busy, now = _code(cause) == sqlite3.SQLITE_BUSY, time.monotonic()
                while queue and (not is_busy or queue[0].deadline <= now):
                    _take(queue, taken)
            for job in taken:
                job.error = self._explain(cause)
            if not isinstance(cause, Exception):
                raise
        finally:
            for job in taken:
                job.has_ended = True

    def _explain(self, cause: BaseException) -> LogError:
        if isinstance(cause, LogError):
            return cause
        if _code(cause) == sqlite3.SQLITE_NOTADB:
            return LogError(f"{self.path}: exists, and is not a database. Name another file.")
        return LogWriteError(
            f"{self.path}: cannot be written ({str(cause) or type(cause).__name__}). Check that its folder exists and "
            "has free space, and that no other program holds it locked."
        )


def _take(queue: deque[_Job], taken: list[_Job]) -> _Job | None:
    """Move the first job to `taken` and return it, or drop it and return None if it was cancelled."""
    job = queue[0]
    if job.is_withdrawn or job.has_ended or (job.future and not job.future.set_running_or_notify_cancel()):
        job.has_ended = True
    else:
        taken.append(job)
    queue.popleft()  # This comes last, so that KeyboardInterrupt cannot leave another thread's job in neither place.
    return None if job.has_ended else job


def _run_job(job: _Job, connection: sqlite3.Connection, is_alone: bool) -> None:
    """Run one job of a batch. Its own error undoes only its own changes, but a database error ends the whole batch."""
    if not is_alone:  # A savepoint makes SQLite copy each page that is changed.
        connection.execute("SAVEPOINT job")
    try:
        job.result = job.context.run(call, job.work, connection)
    except sqlite3.DatabaseError:
        raise
    except Exception as cause:
        job.error = cause
        connection.execute("ROLLBACK" if is_alone else "ROLLBACK TO job")
    if not is_alone:
        connection.execute("RELEASE job")


def _code(error: BaseException) -> int:
    """Return SQLite's primary result code, or 0 for an error that did not come from SQLite."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: Path, schema: Format, lock_timeout: float) -> sqlite3.Connection:
    """Open the file, and create its tables if it has none."""
    busy_seconds = min(lock_timeout, _BUSY_SECONDS)
    connection = sqlite3.connect(path, timeout=busy_seconds, isolation_level=None, check_same_thread=False)
    try:
        connection.row_factory = sqlite3.Row
        if _has_tables(connection):
            schema.check(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        if not _has_tables(connection):
            connection.execute("BEGIN IMMEDIATE")
            if not _has_tables(connection):  # Another process may have created them while this one waited.
                for statement in schema.statements:
                    connection.execute(statement, {"id": uuid.uuid4().hex, "place": place_of(path)})
                connection.execute(f"PRAGMA application_id = {schema.application_id}")
                connection.execute(f"PRAGMA user_version = {schema.version}")
            connection.execute("COMMIT")
    except BaseException:
        connection.close()
        raise
    return connection


def _has_tables(connection: sqlite3.Connection) -> bool:
    return connection.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
