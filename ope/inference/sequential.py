"""Intervals that hold at every look at a growing trial."""

import numpy as np

_ALPHA, _TUNING = 0.05, 8.2  # at this level, the tuning makes the boundary tightest at the planned size


def anytime_level(episodes: int, planned: int) -> float:
    """The level at which to take each interval, so that all of them together miss 5% of the time at most.

    This is Robbins's normal mixture boundary. It rests on the normal approximation, as the intervals themselves do.
    `planned` must be fixed before the first look. The trial may run past it.
    """
    from scipy.special import ndtr

    spread = _TUNING * episodes / planned
    z = np.sqrt((1 + 1 / spread) * np.log((1 + spread) / _ALPHA**2))
    return float(min(2 * ndtr(z) - 1, 1 - 1e-15))
