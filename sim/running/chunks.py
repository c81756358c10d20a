"""Splitting a run into chunks of episodes, and sharing them among workers. No result depends on either."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from ope.arrays import Ints
from ope.workers import Workers
from sim.grounding.grounded import Grounded
from sim.running.batch import PythonRouting, Routing

T = TypeVar("T")

_MAX_TURNS, _MAX_MATCHING_CELLS = 2**18, 2**19  # in one chunk


def map_chunks(
    play: Callable[[Ints], T], episodes: int, grounded: Grounded, router: Routing, workers: Workers
) -> Iterator[T]:
    """Lazily call `play` with the episode numbers of each chunk, and return the results in order."""
    if workers == Workers() and isinstance(router, PythonRouting):
        workers = Workers(1)  # a user's policy may not be thread-safe, so it gets more threads only on request
    size = max(1, min(_MAX_TURNS // grounded.world.max_turns, _MAX_MATCHING_CELLS // grounded.matching_width))
    return workers.map(play, (np.arange(start, min(start + size, episodes)) for start in range(0, episodes, size)))
