"""The solvers of weighted and centred equations for proximal effects, as MRTAnalysis 0.3.1 has them."""

import numpy as np

from ope.arrays import Floats, Ints
from ope.inference.estimate import Estimate, from_influence

# Above this many clusters WCLS goes without its correction, as in MRTAnalysis.
_CORRECT_UP_TO = 50
_NEWTON_STEPS, _LONGEST_STEP, _LARGEST_LOG_RATIO = 100, 3.0, 12.0


def wcls(design: Floats, weight: Floats, result: Floats, cluster: Ints, df: int) -> list[Estimate]:
    """Weighted least squares with a sandwich error (Boruvka et al., 2018)."""
    weighted, count = design * weight[:, None], len(np.unique(cluster))
    inverse = np.linalg.inv(weighted.T @ design).astype(float)
    coefficients = inverse @ (weighted.T @ result)
    leverage = design if count <= _CORRECT_UP_TO else None
    influence = _influence(weighted, result - design @ coefficients, inverse, cluster, leverage)
    return [from_influence(*each, df) for each in zip(coefficients, influence.T, strict=True)]


def emee(
    design: Floats, treated: Floats, weight: Floats, result: Floats, cluster: Ints, df: int
) -> list[Estimate] | None:
    """Log relative risks (Qian et al., 2021), or None if the equations have no root.

    `design` is (controls, centred arm * moderators), and `treated` is (0, arm * moderators).
    """
    mean_terms = np.where(treated.any(axis=0), treated, design)
    theta = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        mean = np.exp(mean_terms @ theta)
        weighted, residual = design * (weight * np.exp(-treated @ theta))[:, None], result - mean
        slope = mean_terms * mean[:, None]
        inverse = np.linalg.pinv(weighted.T @ (slope + treated * residual[:, None]), rcond=1e-14)
        step = inverse @ (weighted.T @ residual)
        change = np.abs(mean_terms @ step)
        # Judged on fitted risks, since a control whose rows have no event falls for ever, and harmlessly.
        if (change * mean).max() < 1e-11 and np.abs(treated @ step).max() < 1e-9:
            if (np.abs(weighted.T @ residual) > 1e-7 * np.abs(weighted).sum(axis=0)).any():
                break  # stuck where the equations are flat, but not 0
            influence = _influence(weighted, residual, inverse, cluster, slope)
            return [from_influence(*each, df) for each in zip(theta, influence.T, strict=True)]
        theta = theta + step / max(1.0, change.max() / _LONGEST_STEP)
        if np.abs(treated @ theta).max() > _LARGEST_LOG_RATIO:
            break
    return None


def _influence(weighted: Floats, residual: Floats, inverse: Floats, cluster: Ints, slope: Floats | None) -> Floats:
    """[cluster, coefficient]. Given `slope`, each cluster is corrected for its leverage (Mancl and DeRouen, 2001)."""
    sums = np.column_stack([np.bincount(cluster, column * residual) for column in weighted.T])
    if slope is not None:
        order = np.argsort(cluster, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(cluster[order])) + 1):
            absorbed = np.eye(len(inverse)) - weighted[rows].T @ slope[rows] @ inverse
            sums[cluster[rows[0]]] = np.linalg.lstsq(absorbed, sums[cluster[rows[0]]], rcond=1e-10)[0]
    return sums @ inverse.T
