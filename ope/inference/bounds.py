"""Lower limits on the mean of non-negative scores that hold at any sample size.

Neither needs the scores to be bounded above, which importance weights are not. Both take the mean to be at most `top`.
"""

import numpy as np

from ope.arrays import Floats, Ints

_STAKES = 0.9 * 0.6 ** np.arange(12)
_CAPS = np.array([1.0, 4.0, 16.0, 64.0])


def betting_limit(scores: Floats, cluster: Ints, top: float, alpha: float) -> float:
    """The least mean at which betting on a higher one would not have multiplied a stake by 1 / alpha.

    After Waudby-Smith and Ramdas (2024). Wealth is split over fixed stakes, so the order of clusters is immaterial.
    """
    from scipy.optimize import brentq
    from scipy.special import logsumexp

    sums, sizes = _by_cluster(scores, cluster)

    def evidence(mean: float) -> float:
        returns = (sums / mean - sizes) / sizes.max()
        wealth = [np.log1p(stake * returns).sum() for stake in _STAKES]
        return float(logsumexp(wealth) - np.log(len(_STAKES) / alpha))

    least = 1e-9 * top
    if evidence(least) <= 0:
        return 0.0
    return top if evidence(top) >= 0 else float(brentq(evidence, least, top))


def bernstein_limit(scores: Floats, cluster: Ints, top: float, alpha: float) -> float:
    """The empirical Bernstein bound (Maurer and Pontil, 2009, theorem 11) on capped cluster totals.

    Capping can only lower the mean. The best of a few fixed caps is taken, and alpha is split among them.
    """
    sums, sizes = _by_cluster(scores, cluster)
    count, doubt = len(sums), np.log(2 * len(_CAPS) / alpha)
    if count < 2:
        return 0.0
    limits = []
    for cap in _CAPS * top * sizes.max():
        capped = np.minimum(sums, cap)
        margin = np.sqrt(2 * capped.var(ddof=1) * doubt / count) + 7 * cap * doubt / (3 * (count - 1))
        limits.append((capped.mean() - margin) / sizes.mean())
    return float(np.clip(max(limits), 0, top))


def _by_cluster(scores: Floats, cluster: Ints) -> tuple[Floats, Ints]:
    sizes = np.bincount(cluster)
    return np.bincount(cluster, scores)[sizes > 0].astype(float), sizes[sizes > 0]


LIMITS = {"betting": betting_limit, "bernstein": bernstein_limit}
