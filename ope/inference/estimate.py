"""One figure with its uncertainty."""

from dataclasses import dataclass, field

import numpy as np

from ope.arrays import Floats, Ints


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    se: float
    df: int
    # How far down and up the value would move if one more cluster had a rare event; see `sparse.allow_for_unseen_event`.
    _unseen: tuple[float, float] = field(default=(0.0, 0.0), repr=False)
    # Each cluster's share of the error, by cluster number. It tells how estimates vary together.
    _influence: Floats | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_scores(cls, scores: Floats, cluster: Ints | None = None) -> "Estimate":
        """The mean of the scores, with its cluster-robust error. For a paired difference, subtract scores.

        `cluster` numbers each score's cluster; without it, each is its own.

        The error is corrected for each cluster's leverage (CR2; Bell and McCaffrey, 2002), and unequal clusters cost
        degrees of freedom. For G equal ones, that is the usual factor G / (G - 1), on G - 1 degrees.
        """
        value, count = float(scores.mean()) if len(scores) else np.nan, len(scores)
        if cluster is not None:
            return from_cluster_sums(value, np.bincount(cluster, scores - value), np.bincount(cluster))
        influence = scores - value
        influence *= max(count * (count - 1), 1) ** -0.5
        return from_influence(value, influence, count - 1)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        return self.value - self._margin(1 - level, 0), self.value + self._margin(1 - level, 1)

    def _margin(self, alpha: float, side: int) -> float:
        from scipy.special import ndtri, stdtrit

        if self.df <= 0:
            return np.nan
        jump = self._unseen[side]
        # With no event seen this is the exact Poisson limit, -log(alpha / 2) jumps, and with many the t margin.
        skew = -np.log(alpha / 2) + ndtri(alpha / 2)
        return float(-stdtrit(self.df, alpha / 2) * np.hypot(self.se, jump) + skew * jump)

    @property
    def p_value(self) -> float:
        """Two-sided, against a true value of 0."""
        from scipy.special import stdtr

        if any(self._unseen) and not np.isnan(self.se):
            return self._level_that_reaches_zero()
        if not self.se > 0:
            return np.nan if np.isnan(self.se) else float(abs(self.value) < 1e-12)
        return float(2 * stdtr(self.df, -abs(self.value) / self.se))

    def _level_that_reaches_zero(self) -> float:
        from scipy.optimize import brentq

        def overshoot(log_alpha: float) -> float:
            return self._margin(np.exp(log_alpha), int(self.value < 0)) - abs(self.value)

        if overshoot(0.0) >= 0:
            return 1.0
        return float(np.exp(brentq(overshoot, -40.0, 0.0) if overshoot(-40.0) > 0 else -40.0))

    def columns(self, name: str, prefix: str = "", level: float = 0.95) -> dict[str, float]:
        low, high = self.interval(level)
        return {name: self.value, f"{prefix}se": self.se, f"{prefix}low": low, f"{prefix}high": high}


UNKNOWN = Estimate(np.nan, np.nan, 0)


def from_influence(value: float, influence: Floats, df: int) -> Estimate:
    se = float(np.sqrt(np.einsum("i,i", influence, influence))) if df > 0 else np.nan
    return Estimate(float(value), se, max(df, 0), _influence=influence)


def from_cluster_sums(value: float, deviations: np.ndarray, sizes: np.ndarray) -> Estimate:
    """`deviations` are each cluster's sum of scores less `value`."""
    if np.count_nonzero(sizes) < 2:
        return Estimate(value, np.nan, 0)
    influence = deviations / sizes.sum() / np.sqrt(1 - sizes / sizes.sum())
    return from_influence(value, influence, degrees(effective_sample_size(sizes)))


def with_model_error(estimate: Estimate, value: float, influence: Floats) -> Estimate:
    """At another value, and with each cluster's influence through a fitted model added."""
    own, added = influences([estimate, from_influence(0.0, influence, 1)])
    return from_influence(value, own + added, estimate.df)


def ratio(numerator: Estimate, denominator: Estimate) -> Estimate:
    """By the delta method, for a denominator that is clearly positive."""
    value, (top, bottom) = numerator.value / denominator.value, influences([numerator, denominator])
    # The numerator's error may hold an allowance besides its influence.
    se = np.sqrt(max(numerator.se**2 - top @ top, 0) + ((top - value * bottom) ** 2).sum())
    down, up = numerator._unseen
    unseen = (down / denominator.value, up / denominator.value)
    return Estimate(value, se / denominator.value, numerator.df, unseen, (top - value * bottom) / denominator.value)


def weighted_sum(estimates: list[Estimate], weights: list[float]) -> Estimate:
    """Of estimates from the same clusters. Allowances that their errors hold, besides their influence, add up."""
    terms, rows = list(zip(estimates, weights, strict=True)), influences(estimates)
    influence = np.array(weights) @ rows
    allowance = sum(
        abs(w) * np.sqrt(np.maximum(e.se**2 - row @ row, 0)) for (e, w), row in zip(terms, rows, strict=True)
    )
    down, up = np.max([abs(w) * np.array(e._unseen)[:: 1 if w > 0 else -1] for e, w in terms], axis=0)
    se, value = float(np.hypot(np.linalg.norm(influence), allowance)), sum(w * e.value for e, w in terms)
    return Estimate(value, se, min(e.df for e in estimates), (float(down), float(up)), influence)


def influences(estimates: list[Estimate]) -> Floats:
    """[estimate, cluster]; a row of zeros for an estimate that has no error."""
    known = [np.zeros(1) if e._influence is None or not e.se > 0 else e._influence for e in estimates]
    rows = np.zeros((len(known), max(map(len, known))))
    for row, influence in zip(rows, known, strict=True):
        row[: len(influence)] = influence
    return rows


def effective_sample_size(weights: Floats | Ints) -> float:
    """(sum w)^2 / sum w^2: how many equal weights would be as informative."""
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def degrees(clusters: float) -> int:
    return max(round(clusters) - 1, 1)
