"""Lower confidence limits for the mean of non-negative scores, which hold at any sample size.

The scores need no upper bound, which matters because importance weights have none. Both methods take these arguments:

    sums: Each cluster's sum of non-negative scores, shape [clusters]. Clusters must be independent.
    sizes: The number of scores in each cluster, which must be above 0.
    top: The largest value that the true mean could have.
    alpha: The largest allowed probability that the limit is above the true mean.
"""

import numpy as np

from ope.arrays import Floats, Ints

_STAKES = 0.9 * 0.6 ** np.arange(12)  # shares of the current wealth to bet on each cluster
_CAPS = np.array([1.0, 4.0, 16.0, 64.0])  # multiples of the largest expected total of a cluster


def betting_limit(sums: Floats, sizes: Ints, top: float, alpha: float) -> float:
    """Return the lower limit from testing by betting (Waudby-Smith and Ramdas, 2024).

    For a candidate mean m, a gambler bets that each cluster's mean exceeds m. The candidate is rejected if the
    gambler's wealth grows by a factor of 1 / alpha, and the limit is the smallest m that is not rejected. The wealth
    is split evenly among fixed stakes, so the order of the clusters does not matter.
    """
    from scipy.optimize import brentq
    from scipy.special import logsumexp

    def evidence(mean: float) -> float:
        """Return log(wealth * alpha), which is positive if this mean is rejected."""
        returns = (sums / mean - sizes) / sizes.max()
        log_wealth = [np.log1p(stake * returns).sum() for stake in _STAKES]
        return float(logsumexp(log_wealth) - np.log(len(_STAKES) / alpha))

    near_zero = 1e-9 * top
    if evidence(near_zero) <= 0:
        return 0.0
    return top if evidence(top) >= 0 else float(brentq(evidence, near_zero, top))


def bernstein_limit(sums: Floats, sizes: Ints, top: float, alpha: float) -> float:
    """Return the empirical Bernstein lower limit (Maurer and Pontil, 2009, theorem 11).

    The theorem needs bounded values, so cluster totals are capped. That can only lower the mean, so the limit stays
    valid. A few fixed caps are tried, alpha is split among them, and the highest limit is returned.
    """
    count = len(sums)
    if count < 2:
        return 0.0
    log_term = np.log(2 * len(_CAPS) / alpha)
    caps = _CAPS * top * sizes.max()
    capped = np.minimum(sums, caps[:, None])
    margins = np.sqrt(2 * capped.var(axis=1, ddof=1) * log_term / count) + 7 * caps * log_term / (3 * (count - 1))
    return float(np.clip((capped.mean(axis=1) - margins).max() / sizes.mean(), 0, top))


LIMITS = {"betting": betting_limit, "bernstein": bernstein_limit}
