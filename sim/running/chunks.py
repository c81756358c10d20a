"""Splitting a run into chunks of episodes, and sharing them among threads. No result depends on either."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba
import numpy as np

from ope.arrays import Ints
from sim.definition.ranges import check_value
from sim.grounding.grounded import Grounded
from sim.running.batch import InKernel, Routing

T = TypeVar("T")
R = TypeVar("R")

_MOST_TURNS, _MOST_MATCHING = 2**18, 2**19  # in one chunk
_MAX_THREADS = 1024


def chunks(grounded: Grounded, episodes: int, limit: int) -> Iterator[Ints]:
    check_value("episodes", episodes, (1, limit))
    size = max(1, min(_MOST_TURNS // grounded.world.max_turns, _MOST_MATCHING // grounded.matching_width))
    return (np.arange(start, min(start + size, episodes)) for start in range(0, episodes, size))


def thread_count(threads: int | None, router: Routing) -> int:
    """All cores, or NUMBA_NUM_THREADS. A user's policy may not be thread-safe, so it gets one unless they say."""
    if threads is not None:
        check_value("threads", threads, (1, _MAX_THREADS))
        return threads
    return int(numba.config.NUMBA_NUM_THREADS) if isinstance(router, InKernel) else 1


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, and never more than a few items ahead of its reader, so that memory stays flat."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(work, itertools.chain(first, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        pending = deque(pool.submit(work, item) for item in (*first, *itertools.islice(items, 2 * threads - 2)))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(work, item) for item in itertools.islice(items, 1))
            yield result
