"""Statements about several estimates at once."""

import functools

import numpy as np

from ope.arrays import Floats
from ope.inference.estimate import Estimate, influences

_DRAWS, _MOST_WIDENING = 10_000, 1.25


def multiplicity_columns(estimates: list[Estimate]) -> list[dict[str, float]]:
    """For each estimate, its simultaneous 95% band and its p-value, raw and adjusted."""
    level = simultaneous_level(estimates)
    # A policy set against itself is no hypothesis, and must not dilute the others.
    raw = np.array([e.p_value if e.interval()[0] < e.interval()[1] else np.nan for e in estimates])
    names = ("band_low", "band_high", "p_value", "p_holm", "p_bh")
    return [
        dict(zip(names, (*band(estimate, level), *map(float, p_values)), strict=True))
        for estimate, *p_values in zip(estimates, raw, holm(raw), benjamini_hochberg(raw), strict=True)
    ]


def band(estimate: Estimate, level: float) -> tuple[float, float]:
    """The interval at a high level, widened for skewed clusters, which matter most that far into the tails.

    This is the skewness term in the Edgeworth expansion of a two-sided t statistic (Hall, 1992).
    """
    from scipy.special import ndtri

    (influence,), z = influences([estimate]), ndtri((1 + level) / 2)
    skew = (np.einsum("i,i,i", influence, influence, influence) / estimate.se**3) ** 2 if influence.any() else 0.0
    factor = min(1 + skew * (z**4 + 2 * z**2 - 3) / 18, _MOST_WIDENING)
    low, high = estimate.value + factor * (np.array(estimate.interval(level)) - estimate.value)
    return float(low), float(high)


def simultaneous_level(estimates: list[Estimate], level: float = 0.95) -> float:
    """The level at which each interval must be taken for all to hold together.

    This is the multiplier bootstrap with one normal multiplier per cluster, drawn through the estimates' correlation
    matrix, which gives the same law at a cost that does not grow with the log. Returning a level, and not a critical
    value, lets each interval keep its own degrees of freedom.
    """
    from scipy.special import ndtr

    rows = influences(estimates)
    products = rows @ rows.T
    sizes = np.sqrt(np.diag(products))
    varied = np.flatnonzero(sizes > 0)
    # Intervals that rest on no variation, as at a zero count, are taken to be independent of the rest.
    apart = sum(size == 0 and e.interval()[0] < e.interval()[1] for size, e in zip(sizes, estimates, strict=True))
    if len(varied) + apart < 2:
        return level
    correlation = np.eye(len(varied) + apart)
    correlation[: len(varied), : len(varied)] = products[np.ix_(varied, varied)] / np.outer(
        sizes[varied], sizes[varied]
    )
    variances, axes = np.linalg.eigh(correlation)
    root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T  # the symmetric root has no arbitrary signs
    largest = np.abs(root @ _normals(len(root))).max(axis=0)
    return float(np.clip(2 * ndtr(round(np.quantile(largest, level), 4)) - 1, level, 1 - (1 - level) / len(root)))


@functools.lru_cache(maxsize=4)
def _normals(count: int) -> Floats:
    return np.random.default_rng(0).standard_normal((count, _DRAWS))


def holm(p_values: Floats) -> Floats:
    """Adjusted so that any false rejection has the stated chance. Gaps are not counted as tests."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def benjamini_hochberg(p_values: Floats) -> Floats:
    """Adjusted so that the expected share of false rejections is the stated one."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()][::-1]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return adjusted
