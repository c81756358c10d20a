"""Counter-based random numbers: each is a hash of (seed, episode, turn, purpose).

So an episode does not depend on its batch or thread, and runs alike under two policies until they act differently.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np

from sim.kernel.layout import Record

F = TypeVar("F", bound=Callable[..., object])


def inner(function: F) -> F:
    """Marks a function that only compiled code calls.

    These allocate nothing, so reference counting is off: counting every table at every call costs more than the work.
    """
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, _nrt=False))


(
    COIN,
    LOOP,
    STOP,
    HOW_TO_STOP,
    LURE,
    SKIP,
    SLIP,
    WHICH_SLIP,
    MONITOR,
    TIMEOUT,
    DELAY,
    OBJECT,
    HOW_TO_OBJECT,
    BOTCH,
    WHICH_BOTCH,
    HANG_UP,
    DEFER,
) = range(17)
_PURPOSES = 64


@inner
def mixed(key: np.uint64, counter: int) -> np.uint64:
    """Output `counter` of the SplitMix64 stream that starts at `key` (Steele, Lea and Flood, 2014)."""
    x = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inner
def uniform(episode: Record, purpose: int) -> float:
    """Strictly between 0 and 1."""
    return (float(mixed(episode.key, episode.turn * _PURPOSES + purpose) >> np.uint64(12)) + 0.5) / 2.0**52


@inner
def logistic(episode: Record, purpose: int) -> float:
    """A bell-shaped draw with mean 0 and standard deviation 1."""
    u = uniform(episode, purpose)
    return np.log(u / (1 - u)) * (np.sqrt(3.0) / np.pi)
