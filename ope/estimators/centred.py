"""WCLS and EMEE, the weighted and centred estimators of proximal effects. They match MRTAnalysis 0.3.1 for R."""

import numpy as np

from ope.arrays import Floats, Ints
from ope.inference.estimate import Estimate, from_influence
from ope.tuning import TUNING

_MAX_NEWTON_STEPS = 100
_MAX_STEP_SIZE = 3.0  # the most that one step may change a row's log risk
_MAX_LOG_RATIO = 12.0  # beyond this, the ratio is taken to be 0 or infinite


def wcls(design: Floats, weight: Floats, result: Floats, cluster: Ints, df: int) -> list[Estimate]:
    """Fit weighted and centred least squares, with cluster-robust errors (Boruvka et al., 2018).

    The coefficients b solve sum w x (y - x'b) = 0.

    Args:
        design: x, shape [rows, columns]: the controls, then the centred treatment times the moderators.
        weight: w, shape [rows].
        result: y, shape [rows].
        cluster: Each row's cluster number, shape [rows].
        df: The degrees of freedom of the intervals.

    Returns:
        An estimate for each column of `design`.
    """
    weighted = design * weight[:, None]
    inverse = np.linalg.inv(weighted.T @ design).astype(float)
    coefficients = inverse @ (weighted.T @ result)
    gradient = design if len(np.unique(cluster)) <= TUNING.wcls_corrected_clusters else None
    influence = _influence(weighted, result - design @ coefficients, inverse, cluster, gradient)
    return [from_influence(*each, df) for each in zip(coefficients, influence.T, strict=True)]


def emee(
    design: Floats, treated: Floats, weight: Floats, result: Floats, cluster: Ints, df: int
) -> list[Estimate] | None:
    """Fit the estimator of marginal excursion effects, which are log relative risks (Qian et al., 2021).

    Newton's method solves sum w exp(-t'b) x (y - exp(m'b)) = 0. Here x is a row of `design` and t a row of `treated`.
    m has the controls of x and the effect terms of t.

    Args:
        design: x, shape [rows, columns]: the controls, then the centred treatment times the moderators.
        treated: t, of the same shape: zeros for the controls, then the uncentred treatment times the moderators.
        weight: w, shape [rows].
        result: y, which is 0 or 1, shape [rows].
        cluster: Each row's cluster number, shape [rows].
        df: The degrees of freedom of the intervals.

    Returns:
        An estimate for each column of `design`, or None if the equations have no root.
    """
    mean_terms = np.where(treated.any(axis=0), treated, design)
    coefficients = np.zeros(design.shape[1])
    for _ in range(_MAX_NEWTON_STEPS):
        mean = np.exp(mean_terms @ coefficients)
        weighted = design * (weight * np.exp(-treated @ coefficients))[:, None]
        residual = result - mean
        gradient = mean_terms * mean[:, None]
        inverse = np.linalg.pinv(weighted.T @ (gradient + treated * residual[:, None]), rcond=1e-14)
        step = inverse @ (weighted.T @ residual)
        change = np.abs(mean_terms @ step)
        # Convergence is judged on the fitted risks. If a control's rows have no event, its coefficient falls without
        # limit, which does no harm.
        if (change * mean).max() < 1e-11 and np.abs(treated @ step).max() < 1e-9:
            if (np.abs(weighted.T @ residual) > 1e-7 * np.abs(weighted).sum(axis=0)).any():
                break  # the equations are flat here, but they are not solved
            influence = _influence(weighted, residual, inverse, cluster, gradient)
            return [from_influence(*each, df) for each in zip(coefficients, influence.T, strict=True)]
        coefficients += step / max(1.0, change.max() / _MAX_STEP_SIZE)
        if np.abs(treated @ coefficients).max() > _MAX_LOG_RATIO:
            break
    return None


def _influence(weighted: Floats, residual: Floats, inverse: Floats, cluster: Ints, gradient: Floats | None) -> Floats:
    """Return each cluster's influence on each coefficient, shape [clusters, columns].

    `gradient` is the derivative of the fitted means by the coefficients, shape [rows, columns]. If it is given, each
    cluster is corrected for its leverage (Mancl and DeRouen, 2001).
    """
    sums = np.column_stack([np.bincount(cluster, column * residual) for column in weighted.T])
    if gradient is not None:
        order = np.argsort(cluster, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(cluster[order])) + 1):
            leverage = weighted[rows].T @ gradient[rows] @ inverse
            k = cluster[rows[0]]
            sums[k] = np.linalg.lstsq(np.eye(len(inverse)) - leverage, sums[k], rcond=1e-10)[0]
    return sums @ inverse.T
