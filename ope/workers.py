"""Where pieces of work run: in threads, in processes, or on a Dask cluster. No result depends on which."""

import functools
import itertools
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from ope.errors import InputError, needing, shown

T = TypeVar("T")
R = TypeVar("R")

MAX_JOBS = 1024
_PATIENCE = 10  # seconds, for a scheduler to answer and for its first worker
_CORES: ContextVar[int | None] = ContextVar("cores", default=None)


def cores() -> int:
    """How many threads the present piece of work may use."""
    return _CORES.get() or _machine_cores()


@functools.cache
def _machine_cores() -> int:
    from joblib import cpu_count

    return cpu_count()


@contextmanager
def limited_to(threads: int | None) -> Iterator[None]:
    token = _CORES.set(threads or _CORES.get())
    try:
        yield
    finally:
        _CORES.reset(token)


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """Like `map`, and never more than a few items ahead of its reader, so that memory stays flat."""
    items, threads = iter(items), threads or cores()
    first = list(itertools.islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(work, itertools.chain(first, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from _in_order(
            lambda item: pool.submit(copy_context().run, work, item), itertools.chain(first, items), 2 * threads
        )


def _in_order(submit: Callable[[T], Any], items: Iterator[T], ahead: int) -> Iterator[Any]:
    pending = deque(map(submit, itertools.islice(items, ahead)))
    try:
        while pending:
            result = pending.popleft().result()
            pending.extend(map(submit, itertools.islice(items, 1)))
            yield result
    finally:
        for future in pending:
            future.cancel()


@dataclass(frozen=True)
class Workers:
    """`jobs` cores of this machine (by default, all), or the Dask cluster at `scheduler`."""

    jobs: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.scheduler is not None:
            raise InputError("Give --jobs for this machine or --scheduler for a cluster, but not both.")
        if self.jobs is not None and self.jobs not in range(1, MAX_JOBS + 1):
            raise InputError(f"jobs is {shown(self.jobs)}, but must be a whole number from 1 to {MAX_JOBS:,}.")

    def map(self, work: Callable[[T], R], items: Iterable[T], processes: bool = False) -> Iterator[R]:
        """Results come in order. `processes` is for work that holds the GIL."""
        if self.scheduler is not None:
            return _on_cluster(work, iter(items), self.scheduler)
        jobs = self.jobs or cores()
        if processes and jobs > 1:
            return _in_processes(work, iter(items), jobs)
        return in_threads(functools.partial(_alone, work), items, jobs)


def _alone(work: Callable[[T], R], item: T) -> R:
    with limited_to(1):
        return work(item)


def _in_processes(work: Callable[[T], R], items: Iterator[T], jobs: int) -> Iterator[R]:
    from joblib.externals.loky import get_reusable_executor

    # loky replaces a worker whose memory has grown, and loses nothing by it.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    pool, packed = get_reusable_executor(jobs, timeout=20, env=one_thread, initializer=follow_parent), _packed(work)
    try:
        yield from _in_order(lambda item: pool.submit(_run, packed, item), items, 2 * jobs)
    except BrokenExecutor:
        raise InputError("A worker process was killed, most likely for want of memory. Use fewer --jobs.") from None
    except (KeyboardInterrupt, GeneratorExit):
        pool.shutdown(wait=False, kill_workers=True)
        raise


def follow_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and ends when that is killed."""
    import signal
    import threading
    import time

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def _on_cluster(work: Callable[[T], R], items: Iterator[T], address: str) -> Iterator[R]:
    with needing("cluster"):
        from distributed import KilledWorker

    with _client(address) as client:
        # As a task, and not scattered data, so that the scheduler can make it again when a worker dies.
        packed = client.submit(bytes, _packed(work), pure=False)
        ahead = 2 * sum(client.nthreads().values())
        try:
            yield from _in_order(lambda item: client.submit(_run, packed, item, pure=False), items, ahead)
        except KilledWorker:
            raise InputError(
                f"{address}: one task killed several workers in turn. Give each worker thread more memory."
            ) from None


@contextmanager
def _client(address: str) -> Iterator[Any]:
    from distributed import Client

    try:
        client = Client(address, timeout=_PATIENCE, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as cause:
        raise InputError(
            f"No Dask scheduler answers at {shown(address)} ({cause}). Give the address that `dask scheduler` prints."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_PATIENCE)
        except TimeoutError:
            raise InputError(f"{address}: the cluster has no workers. Start one: dask worker {address}") from None
        ours, found = metadata.version("stepin"), client.run(metadata.version, "stepin", on_error="return")
        if others := [worker for worker, version in found.items() if version != ours]:
            raise InputError(f"The worker at {others[0]} does not have stepin {ours}. Install it on every worker.")
        yield client


def _packed(work: Callable[[T], R]) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(work)


def _run(packed: bytes, item: Any) -> Any:
    return _alone(_unpacked(packed), item)


@functools.lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> Any:
    import cloudpickle

    return cloudpickle.loads(packed)
