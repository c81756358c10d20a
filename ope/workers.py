"""Parallel maps over threads, processes or a Dask cluster. The results never depend on which is used."""

import functools
import itertools
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

import cloudpickle

from ope.errors import InputError, needing, shown

T = TypeVar("T")
R = TypeVar("R")

MAX_JOBS = 1024
_TIMEOUT_SECONDS = 10  # how long to wait for a scheduler to answer, and then for its first worker
_CORES: ContextVar[int | None] = ContextVar("cores", default=None)


def cores() -> int:
    """Return how many threads the current task may use."""
    return _CORES.get() or _machine_cores()


# Counting reads the container's CPU quota from files. That takes 0.15 ms, and every scoring kernel asks.
@functools.cache  # noqa: TID251
def _machine_cores() -> int:
    from joblib import cpu_count

    return cpu_count()


@contextmanager
def limited_to(threads: int | None) -> Iterator[None]:
    """Make `cores` return `threads` inside the block. None keeps the current limit."""
    token = _CORES.set(threads or _CORES.get())
    try:
        yield
    finally:
        _CORES.reset(token)


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """Yield `work(item)` in order, using threads. Only a few items are started ahead, so memory use is bounded."""
    items, threads = iter(items), threads or cores()
    first = list(itertools.islice(items, 2))
    items = itertools.chain(first, items)
    if threads == 1 or len(first) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from _in_order(lambda item: pool.submit(copy_context().run, work, item), items, 2 * threads)


def _in_order(submit: Callable[[T], Any], items: Iterator[T], ahead: int) -> Iterator[Any]:
    """Yield the results of the futures that `submit` returns, in order, with at most `ahead` of them pending."""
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
    """Where to run tasks. Set at most one of the two attributes.

    Attributes:
        jobs: How many cores of this machine to use. The default is all of them.
        scheduler: The address of a Dask scheduler.
    """

    jobs: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.scheduler is not None:
            raise InputError("Give --jobs for this machine or --scheduler for a cluster, but not both.")
        if self.jobs is not None and self.jobs not in range(1, MAX_JOBS + 1):
            raise InputError(f"jobs is {shown(self.jobs)}, but must be a whole number from 1 to {MAX_JOBS:,}.")

    def map(self, work: Callable[[T], R], items: Iterable[T], processes: bool = False) -> Iterator[R]:
        """Yield `work(item)` in order. Each task uses one thread. Set `processes` if the work holds the GIL."""
        if self.scheduler is not None:
            return _on_cluster(work, iter(items), self.scheduler)
        jobs = self.jobs or cores()
        if processes and jobs > 1:
            return _in_processes(work, iter(items), jobs)
        return in_threads(functools.partial(_on_one_thread, work), items, jobs)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `work` to each item in threads. BLAS is held to one thread, so the number of cores cannot change a sum."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        return list(Workers().map(work, items))


def _on_one_thread(work: Callable[[T], R], item: T) -> R:
    with limited_to(1):
        return work(item)


def _in_processes(work: Callable[[T], R], items: Iterator[T], jobs: int) -> Iterator[R]:
    from joblib.externals.loky import get_reusable_executor

    # loky warns when it replaces a worker whose memory has grown, although no task is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    pool = get_reusable_executor(jobs, timeout=20, env=one_thread, initializer=follow_parent)
    packed = cloudpickle.dumps(work)
    try:
        yield from _in_order(lambda item: pool.submit(_run, packed, item), items, 2 * jobs)
    except BrokenExecutor:
        raise InputError("A worker process was killed, probably because memory ran out. Use fewer --jobs.") from None
    except (KeyboardInterrupt, GeneratorExit):
        pool.shutdown(wait=False, kill_workers=True)
        raise


def follow_parent() -> None:
    """Make this worker process ignore Ctrl-C, which its parent handles, and exit when its parent dies."""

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
        # The function is sent as a task's result. The scheduler can recompute that if a worker dies, but it could not
        # recover scattered data.
        packed = client.submit(bytes, cloudpickle.dumps(work), pure=False)
        ahead = 2 * sum(client.nthreads().values())
        try:
            yield from _in_order(lambda item: client.submit(_run, packed, item, pure=False), items, ahead)
        except KilledWorker:
            raise InputError(
                f"{address}: one task killed several workers in turn. Give each worker thread more memory."
            ) from None


@contextmanager
def _client(address: str) -> Iterator[Any]:
    """Yield a Dask client, once the cluster has a worker and every worker has this version of stepin."""
    from distributed import Client

    try:
        client = Client(address, timeout=_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as cause:
        raise InputError(
            f"No Dask scheduler answers at {shown(address)} ({cause}). Give the address that `dask scheduler` prints."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(f"{address}: the cluster has no workers. Start one: dask worker {address}") from None
        ours, found = metadata.version("stepin"), client.run(metadata.version, "stepin", on_error="return")
        if others := [worker for worker, version in found.items() if version != ours]:
            raise InputError(f"The worker at {others[0]} does not have stepin {ours}. Install it on every worker.")
        yield client


def _run(packed: bytes, item: Any) -> Any:
    """Run one task in a worker. `packed` is the function that the parent process pickled."""
    return _on_one_thread(cloudpickle.loads(packed), item)
