"""Array types, and compiled recursions over the rows of episodes.

Rows are stored flat, episode after episode. Episode i owns the rows from offsets[i] up to offsets[i + 1].
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ope.workers import cores

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
Range = tuple[float, float]  # the least and the greatest value

_ROWS_PER_THREAD = 250_000

P = ParamSpec("P")
R = TypeVar("R")


def jitted(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function with numba. It releases the GIL, and its machine code is kept on disk where possible."""
    import numba

    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # the install is read-only
        return numba.njit(function, nogil=True, error_model="numpy")


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Like `jitted`, but wait until the first call, so that importing stepin does not import numba."""
    load = functools.cache(lambda: jitted(function))  # noqa: TID251 - it keeps machine code, and no data

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return load()(*args, **kwargs)

    return call


def per_episode(kernel: Callable[..., None], starts: Ints, stops: Ints, *arguments: object) -> Floats:
    """Return the scores that `kernel(scores, starts, stops, *arguments)` fills in, shape [episodes].

    Episode i runs from row starts[i] up to row stops[i]. The episodes of a large log are shared among threads.
    """
    scores = np.empty(len(starts))
    n_threads = min(cores(), 1 + stops[-1] // _ROWS_PER_THREAD) if len(stops) else 1
    bounds = np.linspace(0, len(scores), n_threads + 1).astype(int)
    own, *others = [(scores[a:b], starts[a:b], stops[a:b], *arguments) for a, b in pairwise(bounds)]
    running = [_thread_pool(os.getpid()).submit(kernel, *share) for share in others]
    kernel(*own)
    for share in running:
        share.result()
    return scores


@functools.cache  # noqa: TID251 - it keeps threads, and no data
def _thread_pool(_process_id: int) -> ThreadPoolExecutor:
    """Starting a thread takes as long as a kernel, so the pool is kept. A forked process needs its own."""
    return ThreadPoolExecutor()


def at_arm(by_arm: Floats, arm: Ints) -> Floats:
    """Return by_arm[row, arm[row]] for each row."""
    return by_arm.ravel().take(np.arange(0, by_arm.size, by_arm.shape[1]) + arm)


def episode_of_rows(offsets: Ints) -> Ints:
    """Return the index of each row's episode, shape [rows]."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def position_of_rows(offsets: Ints) -> Ints:
    """Return 0 for the first row of each episode, 1 for its second, and so on, shape [rows]."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def offsets_of(lengths: Ints) -> Ints:
    """Return the offsets of episodes with these numbers of rows, shape [episodes + 1]."""
    return np.concatenate([[0], np.cumsum(lengths)])


def episode_sums(values: Floats, offsets: Ints) -> Floats:
    """Sum `values`, shape [rows, ...], within each episode. Every episode must have a row."""
    return np.add.reduceat(values, offsets[:-1], axis=0)


def sum_before(values: Floats | Bools, offsets: Ints) -> Floats:
    """Return, for each row, the sum of `values` over the earlier rows of its episode."""
    return _exclusive_sums(_as_matrix(values), offsets, False).reshape(values.shape)


def sum_after(values: Floats, offsets: Ints) -> Floats:
    """Return, for each row, the sum of `values` over the later rows of its episode."""
    return _exclusive_sums(_as_matrix(values), offsets, True).reshape(values.shape)


def _as_matrix(values: Floats | Bools) -> Floats:
    return np.array(values[:, None] if values.ndim == 1 else values, dtype=np.float64, order="C")


@compiled
def _exclusive_sums(values: Floats, offsets: Ints, backwards: bool) -> Floats:
    sums = np.zeros_like(values)
    for episode in range(len(offsets) - 1):
        start, stop = offsets[episode], offsets[episode + 1]
        for k in range(1, stop - start):
            row = stop - 1 - k if backwards else start + k
            neighbour = row + 1 if backwards else row - 1
            for column in range(values.shape[1]):
                sums[row, column] = sums[neighbour, column] + values[neighbour, column]
    return sums


@compiled
def product_before(factors: Floats, offsets: Ints) -> Floats:
    """Return, for each row, the product of `factors` over the earlier rows of its episode."""
    products = np.ones_like(factors)
    for episode in range(len(offsets) - 1):
        for row in range(offsets[episode] + 1, offsets[episode + 1]):
            products[row] = products[row - 1] * factors[row - 1] if factors[row - 1] != 0 else 0.0
    return products


@compiled
def backward_recursion(constant: Floats, factor: Floats, offsets: Ints) -> Floats:
    """Return S[t] = constant[t] + factor[t] * S[t + 1], with S = 0 after each episode's last row, shape [rows]."""
    result = np.empty_like(constant)
    for episode in range(len(offsets) - 1):
        later = 0.0
        for row in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            later = constant[row] + (factor[row] * later if factor[row] != 0 else 0.0)
            result[row] = later
    return result
