"""Splitting a run into chunks of episodes, and who runs them. No result depends on either."""

from collections.abc import Iterator

import numpy as np

from ope.arrays import Ints
from ope.workers import Workers
from sim.definition.ranges import check_value
from sim.grounding.grounded import Grounded
from sim.running.batch import InKernel, Routing

_MOST_TURNS, _MOST_MATCHING = 2**18, 2**19  # in one chunk


def chunks(grounded: Grounded, episodes: int, limit: int) -> Iterator[Ints]:
    check_value("episodes", episodes, (1, limit))
    size = max(1, min(_MOST_TURNS // grounded.world.max_turns, _MOST_MATCHING // grounded.matching_width))
    return (np.arange(start, min(start + size, episodes)) for start in range(0, episodes, size))


def workers_for(router: Routing, jobs: int | None, scheduler: str | None = None) -> Workers:
    """A user's policy may not be thread-safe, so it gets one thread unless they say."""
    if jobs is None and scheduler is None and not isinstance(router, InKernel):
        return Workers(1)
    return Workers(jobs, scheduler)
