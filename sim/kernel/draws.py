"""Counter-based random numbers. Each is a hash of the seed, the episode, the turn and the purpose of the draw.

An episode therefore does not depend on its batch or thread. Two policies also get common random numbers, so an episode
runs identically under both until they act differently.

A *scripted* episode draws nothing. It reads each yes-or-no choice from the next bit of `episode.script`, and multiplies
up the probability of those choices. The exact solver uses this to enumerate every path through the kernel.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np

from sim.kernel.layout import Record

F = TypeVar("F", bound=Callable[..., object])

# The purposes of draws. Their order fixes every simulated result, so add new ones at the end.
ARM, LOOP, STOP, HOW_TO_STOP, LURE, SKIP, WRONG_ARGUMENT, WHICH_ARGUMENT, MONITOR = range(9)
TIMEOUT, DELAY, OBJECT, HOW_TO_OBJECT, BOTCH, WHICH_REPLACEMENT, HANG_UP = range(9, 16)
DEFER, KNOW_HIDDEN, CONCEDE, BATCH, FLAKE, ACCIDENT, LOSE_OUTCOME, BRANCH = range(16, 24)
_PURPOSES_PER_TURN = 64
_FIRST_LASTING = -3  # turns count up from 0, and the draw of a task is at -2, so lasting draws count down from here
REPEAT = 2**32  # the k-th draw for one purpose within a turn uses `purpose + k * REPEAT`
LOGISTIC_SCALE = np.sqrt(3.0) / np.pi  # gives the logistic distribution a standard deviation of 1


def inlined(function: F) -> F:
    """Compile a function that only other compiled code calls.

    Such functions allocate nothing, so reference counting is turned off. Counting references to every table at every
    call would cost more than the work itself.
    """
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, error_model="numpy", _nrt=False))


@inlined
def splitmix(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of the SplitMix64 stream that starts at `key` (Steele, Lea and Flood, 2014)."""
    x = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inlined
def _to_uniform(bits: np.uint64) -> float:
    return (float(bits >> np.uint64(12)) + 0.5) / 2.0**52


@inlined
def uniform(episode: Record, purpose: int) -> float:
    """Return this turn's uniform draw for the purpose, strictly between 0 and 1. Asking again gives the same value."""
    return _to_uniform(splitmix(episode.key, episode.turn * _PURPOSES_PER_TURN + purpose))


@inlined
def lasting_uniform(episode: Record, call: int) -> float:
    """Return a uniform draw that belongs to a call, and is the same on every turn. A script cannot enumerate it."""
    return _to_uniform(splitmix(episode.first_key if episode.first_key else episode.key, _FIRST_LASTING - call))


@inlined
def branch_off(episode: Record, arm: int) -> None:
    """Give the episode new random numbers from here on, which only those that take this arm at this turn will share."""
    episode.key = splitmix(episode.key, episode.turn * _PURPOSES_PER_TURN + BRANCH + arm * REPEAT)


@inlined
def happens(episode: Record, purpose: int, probability: float) -> bool:
    """Return True with the given probability. A certain or impossible event uses no bit of a script."""
    if probability <= 0 or probability >= 1:
        return probability >= 1
    if not episode.scripted:
        return uniform(episode, purpose) < probability
    happened = (episode.script >> np.uint64(episode.n_choices % 64)) & np.uint64(1) != 0
    episode.n_choices += 1
    episode.path_probability *= probability if happened else 1 - probability
    return bool(happened)


@inlined
def pick(episode: Record, purpose: int, count: int, low: float, high: float) -> int:
    """Return an integer from 0 to `count - 1`, each with the same probability.

    If `happens` has already used this purpose's draw, pass the range in which the draw is known to lie as `low` and
    `high`. Otherwise pass 0 and 1.
    """
    if not episode.scripted:
        return min(int((uniform(episode, purpose) - low) / (high - low) * count), count - 1)
    for k in range(count - 1):
        if happens(episode, purpose, 1 / (count - k)):
            return k
    return count - 1


@inlined
def logistic(episode: Record, purpose: int) -> float:
    """Return a draw from the logistic distribution with mean 0 and standard deviation 1."""
    u = uniform(episode, purpose)
    return np.log(u / (1 - u)) * LOGISTIC_SCALE
