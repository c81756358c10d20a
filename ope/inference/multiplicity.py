"""Simultaneous confidence bands and adjusted p-values, for several estimates from the same clusters."""

import numpy as np

from ope.arrays import Floats
from ope.inference.estimate import Estimate, influences
from ope.tuning import TUNING


def multiplicity_columns(estimates: list[Estimate]) -> list[dict[str, float]]:
    """Return each estimate's simultaneous 95% band, its p-value, and that p-value adjusted in two ways."""
    level = simultaneous_level(estimates)
    # An estimate with no interval, such as a policy's gain over itself, tests nothing and must not count as a test.
    raw = np.array([each.p_value if each._has_interval() else np.nan for each in estimates])
    names = ("band_low", "band_high", "p_value", "p_holm", "p_bh")
    rows = np.column_stack([[band(each, level) for each in estimates], raw, holm(raw), benjamini_hochberg(raw)])
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def band(estimate: Estimate, level: float) -> tuple[float, float]:
    """Return (low, high): the interval at a high confidence level, widened if the clusters are skewed.

    Skewness matters most far into the tails. The widening is the skewness term in the Edgeworth expansion of a
    two-sided t statistic (Hall, 1992).
    """
    from scipy.special import ndtri

    (influence,) = influences([estimate])
    z = ndtri((1 + level) / 2)
    skewness = np.einsum("i,i,i", influence, influence, influence) / estimate.se**3 if influence.any() else 0.0
    factor = min(1 + skewness**2 * (z**4 + 2 * z**2 - 3) / 18, TUNING.max_skew_widening)
    low, high = estimate.value + factor * (np.array(estimate.interval(level)) - estimate.value)
    return float(low), float(high)


def simultaneous_level(estimates: list[Estimate], level: float = 0.95) -> float:
    """Return the confidence level that each interval needs, for all of them to hold together with probability `level`.

    This is the multiplier bootstrap, with one normal multiplier for each cluster. The draws are made from the
    estimates' correlation matrix, which gives the same distribution at a cost that does not grow with the log. The
    result is a level, and not a critical value, so that each interval keeps its own degrees of freedom. It lies
    between `level` and the Bonferroni level.
    """
    from scipy.special import ndtr

    rows = influences(estimates)
    covariance = rows @ rows.T
    se = np.sqrt(np.diag(covariance))
    varies = se > 0
    n_varying = varies.sum()
    # An event that was never seen has an interval but no influence. It is taken to be independent of the others.
    count = n_varying + sum(estimates[k]._has_interval() for k in np.flatnonzero(~varies))
    if count < 2:
        return level
    correlation = np.eye(count)
    correlation[:n_varying, :n_varying] = covariance[np.ix_(varies, varies)] / np.outer(se[varies], se[varies])
    eigenvalues, vectors = np.linalg.eigh(correlation)
    # The symmetric square root does not depend on the arbitrary signs of the eigenvectors.
    root = (vectors * np.sqrt(np.maximum(eigenvalues, 0))) @ vectors.T
    normals = np.random.default_rng(0).standard_normal((count, TUNING.bootstrap_draws))
    critical_value = round(np.quantile(np.abs(root @ normals).max(axis=0), level), 4)
    return float(np.clip(2 * ndtr(critical_value) - 1, level, 1 - (1 - level) / count))


def holm(p_values: Floats) -> Floats:
    """Return p-values adjusted by Holm's method, which controls the probability of any false rejection.

    A NaN stays NaN, and is not counted as a test.
    """
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def benjamini_hochberg(p_values: Floats) -> Floats:
    """Return p-values adjusted to control the false discovery rate. A NaN stays NaN, and is not counted as a test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()][::-1]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return adjusted
