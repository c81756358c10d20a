"""Counter-based random numbers: each is a hash of (seed, episode, turn, purpose).

So an episode does not depend on its batch or thread, and runs alike under two policies until they act differently.
A *scripted* episode reads its choices from the bits of a number instead, and keeps their probability, so that every
path through the kernel can be listed.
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
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, error_model="numpy", _nrt=False))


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
    FORESEE,
    CONCEDE,
    BUNDLE,
    FLAKE,
    ACCIDENT,
    LOSE_OUTCOME,
) = range(23)
_PURPOSES = 64
LOGISTIC_SCALE = np.sqrt(3.0) / np.pi
LANE = 2**32  # add multiples to a purpose that comes up several times in one turn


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
def happens(episode: Record, purpose: int, chance: float) -> bool:
    if chance <= 0 or chance >= 1:
        return chance >= 1
    if not episode.scripted:
        return uniform(episode, purpose) < chance
    happened = (episode.script >> np.uint64(episode.cursor % 64)) & np.uint64(1) != 0
    episode.cursor += 1
    episode.weight *= chance if happened else 1 - chance
    return bool(happened)


@inner
def pick(episode: Record, purpose: int, count: int, low: float, high: float) -> int:
    """One of `count`, evenly. `low` and `high` are what is already known of the purpose's draw."""
    if not episode.scripted:
        return min(int((uniform(episode, purpose) - low) / (high - low) * count), count - 1)
    for k in range(count - 1):
        if happens(episode, purpose, 1 / (count - k)):
            return k
    return count - 1


@inner
def logistic(episode: Record, purpose: int) -> float:
    """A bell-shaped draw with mean 0 and standard deviation 1."""
    u = uniform(episode, purpose)
    return np.log(u / (1 - u)) * LOGISTIC_SCALE
