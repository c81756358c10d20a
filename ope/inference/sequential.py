"""Intervals that hold at every look at a growing trial."""

import numpy as np

_TUNING = 8.2  # makes the boundary tightest at the planned size, for a level of 95%


def anytime_level(episodes: int, planned: int, alpha: float = 0.05) -> float:
    """The level at which to take each interval, so that all of them together miss with chance `alpha` at most.

    This is Robbins's normal mixture boundary. It rests on the normal approximation, as the intervals themselves do.
    `planned` must be fixed before the first look. The trial may run past it.
    """
    from scipy.special import ndtr

    spread = _TUNING * episodes / planned
    z = np.sqrt((1 + 1 / spread) * np.log((1 + spread) / alpha**2))
    return float(min(2 * ndtr(z) - 1, 1 - 1e-15))
