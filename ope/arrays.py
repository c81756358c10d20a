"""Array types, and recursions over flat rows. Episode i owns rows offsets[i] to offsets[i + 1]."""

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

_ROWS_PER_THREAD = 250_000

P = ParamSpec("P")
R = TypeVar("R")


def jitted(function: Callable[P, R]) -> Callable[P, R]:
    """numba's version, which releases the GIL and is cached on disk where that is possible."""
    import numba

    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # nowhere to write the cache
        return numba.njit(function, nogil=True, error_model="numpy")


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """`jitted` at the first call, so that importing stays quick."""
    load = functools.cache(lambda: jitted(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return load()(*args, **kwargs)

    return call


def per_episode(kernel: Callable[..., None], offsets: Ints, *arguments: object) -> Floats:
    """What `kernel(scores, offsets, *arguments)` fills in. The episodes of a large log are shared among threads."""
    scores = np.empty(len(offsets) - 1)
    shares = min(cores(), 1 + offsets[-1] // _ROWS_PER_THREAD)
    ends = np.linspace(0, len(scores), shares + 1).astype(int)
    own, *others = [(scores[start:stop], offsets[start : stop + 1], *arguments) for start, stop in pairwise(ends)]
    running = [_helpers(os.getpid()).submit(kernel, *share) for share in others]
    kernel(*own)
    for share in running:
        share.result()
    return scores


@functools.cache
def _helpers(_process: int) -> ThreadPoolExecutor:
    """Kept, since starting a thread takes as long as the work; and by process, since a fork has none of them."""
    return ThreadPoolExecutor()


def at_arm(by_arm: Floats, arm: Ints) -> Floats:
    """Each row's entry for its own arm."""
    return by_arm.ravel().take(np.arange(0, by_arm.size, by_arm.shape[1]) + arm)


def episode_of_rows(offsets: Ints) -> Ints:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def position_of_rows(offsets: Ints) -> Ints:
    """0 for the first row of an episode, 1 for its second, and so on."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def offsets_of(lengths: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths)])


def episode_sums(values: Floats, offsets: Ints) -> Floats:
    """Sums along the first axis. Every episode must have a row."""
    return np.add.reduceat(values, offsets[:-1], axis=0)


def sum_before(values: Floats, offsets: Ints) -> Floats:
    """For each row, the sum over the earlier rows of its episode."""
    return _sum_of_others(_as_matrix(values), offsets, False).reshape(values.shape)


def sum_after(values: Floats, offsets: Ints) -> Floats:
    """For each row, the sum over the later rows of its episode."""
    return _sum_of_others(_as_matrix(values), offsets, True).reshape(values.shape)


def _as_matrix(values: Floats) -> Floats:
    return np.array(values[:, None] if values.ndim == 1 else values, dtype=np.float64, order="C")


@compiled
def _sum_of_others(values: Floats, offsets: Ints, later: bool) -> Floats:
    sums = np.zeros_like(values)
    for episode in range(len(offsets) - 1):
        start, stop = offsets[episode], offsets[episode + 1]
        for k in range(1, stop - start):
            row = stop - 1 - k if later else start + k
            neighbour = row + 1 if later else row - 1
            for column in range(values.shape[1]):
                sums[row, column] = sums[neighbour, column] + values[neighbour, column]
    return sums


@compiled
def product_before(factors: Floats, offsets: Ints) -> Floats:
    """For each row, the product over the earlier rows of its episode."""
    products = np.ones_like(factors)
    for episode in range(len(offsets) - 1):
        for row in range(offsets[episode] + 1, offsets[episode + 1]):
            products[row] = products[row - 1] * factors[row - 1] if factors[row - 1] != 0 else 0.0
    return products


@compiled
def backward_recursion(constant: Floats, factor: Floats, offsets: Ints) -> Floats:
    """S[t] = constant[t] + factor[t] * S[t + 1], with S = 0 past the end of each episode."""
    result = np.empty_like(constant)
    for episode in range(len(offsets) - 1):
        later = 0.0
        for row in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            later = constant[row] + (factor[row] * later if factor[row] != 0 else 0.0)
            result[row] = later
    return result
