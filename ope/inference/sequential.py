"""Always-valid intervals, which hold however often a growing trial is analysed."""

import numpy as np

from ope.tuning import TUNING

_ALPHA = 0.05


def anytime_level(episodes: int, planned: int) -> float:
    """Return the confidence level to use now, so that the probability of a miss at any look is at most 5%.

    This is Robbins's normal mixture boundary, z = sqrt((1 + 1 / r) log((1 + r) / alpha^2)), where r is proportional to
    `episodes / planned`. Like the intervals themselves, it rests on the normal approximation.

    Args:
        episodes: The trial's size so far. It may exceed `planned`.
        planned: The size at which the boundary is tightest. It must be fixed before the first look.
    """
    from scipy.special import ndtr

    r = TUNING.anytime_tightness * episodes / planned
    z = np.sqrt((1 + 1 / r) * np.log((1 + r) / _ALPHA**2))
    return float(min(2 * ndtr(z) - 1, 1 - 1e-15))
