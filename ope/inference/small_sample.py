"""Corrections for estimates that rest on few episodes, few events or skewed scores, and a test for heavy tails.

A standard error is computed from the outcomes that were seen. When they are few, it is too small, because it knows
nothing of the large residual or the rare event that has not happened yet.
"""

from dataclasses import dataclass, replace

import numpy as np

from ope.arrays import Floats, Ints, Range
from ope.diagnostics import Code, Diagnostic
from ope.inference.estimate import Estimate, degrees, effective_sample_size, influences, skew_allowance
from ope.inference.sums import Mergeable
from ope.tuning import TUNING

_HEAVY_TAIL = Diagnostic(
    Code.HEAVY_TAIL,
    "a few very large scores make up most of the variance, so larger ones may be unseen and the interval too narrow",
    remedy="cap the result at a value that matters to you, or log about ten times the episodes",
)


@dataclass(frozen=True)
class OutcomeWeights(Mergeable):
    """Sums of the signed weights that an estimator gives each unit's outcome. A unit is an episode or a row.

    They give the effective sample size and the degrees of freedom. Negative and positive weights are summed apart, as
    absolute values, so each array has a last axis of (negative, positive).

    Attributes:
        units: The number of units.
        totals: The sums of the weights, shape [2].
        squares: The sums of their squares, shape [2].
        by_cluster: Each cluster's sums, shape [clusters, 2], or None if each unit is its own cluster.
        away_from_ends: Shape [2, 2]. The first row is the part of `squares` from units whose outcome is not the least
            of its range, and the second is the part from those whose outcome is not the greatest.
    """

    units: int
    totals: Floats
    squares: Floats
    by_cluster: Floats | None
    away_from_ends: Floats

    @classmethod
    def of(
        cls, weights: Floats, cluster: Ints | None, results: Floats | None = None, ends: Range = (0, 1)
    ) -> "OutcomeWeights":
        """Summarize `weights`, shape [units]. `cluster` numbers each unit's cluster.

        `adjust_for_rare_events` also needs each unit's outcome in `results`, and the `ends` of the outcome's range.
        """
        sides = np.maximum([-weights, weights], 0)
        squares = sides**2
        by_cluster = None if cluster is None else np.array([np.bincount(cluster, side) for side in sides], float).T
        away = np.zeros((2, 2)) if results is None else np.array([squares @ (results != end) for end in ends])
        return cls(len(weights), sides.sum(axis=1), squares.sum(axis=1), by_cluster, away)

    @property
    def size(self) -> float:
        """The sum of the absolute weights."""
        return float(self.totals.sum())

    @property
    def effective_units(self) -> float:
        """The effective sample size: (sum |w|)^2 / sum w^2."""
        return float(self.size**2 / self.squares.sum()) if self.size else 0.0

    @property
    def effective_clusters(self) -> float:
        """The same, with each cluster's absolute weights added together."""
        if self.by_cluster is None:
            return self.effective_units
        return float(self.size**2 / (self.by_cluster.sum(axis=1) ** 2).sum())

    @property
    def typical_cluster(self) -> Floats:
        """The weight of the cluster that a typical unit of weight lies in, shape [2]."""
        squares = self.squares if self.by_cluster is None else (self.by_cluster**2).sum(axis=0)
        return np.divide(squares, self.totals, out=np.zeros(2), where=self.totals > 0)


def residual_scale(results: Floats) -> float:
    """Return the size of the deviations that make up most of the variance: sqrt(sum d^4 / sum d^2).

    If nearly all episodes succeed, this is the size of a failure, which is far above the standard deviation.
    """
    squares = (results - results.mean()) ** 2
    return float(np.sqrt((squares**2).sum() / squares.sum())) if squares.any() else 0.0


def adjust_for_sparsity(estimate: Estimate, weights: OutcomeWeights, scale: float) -> Estimate:
    """Widen the interval of a contrast to which few units contribute.

    Only the clusters that contribute count towards the degrees of freedom. A few outcomes can agree by chance, so the
    variance is also inflated as if one more residual of size `scale` had been seen. That fades as the units grow.
    """
    if not weights.size or np.isnan(estimate.se):
        return estimate
    fading = np.sqrt(min(1, TUNING.sparse_units / weights.effective_units))
    one_more_residual = scale * weights.squares.sum() / weights.size / weights.units * fading
    df = min(estimate.df, degrees(weights.effective_clusters) + TUNING.sparse_extra_df)
    return replace(estimate, se=float(np.hypot(estimate.se, one_more_residual)), df=df)


def allow_for_unseen_event(estimate: Estimate, weights: OutcomeWeights, event_size: float) -> Estimate:
    """Widen the interval to allow for one more event, which moves an outcome by `event_size` (Fay and Feuer, 1997).

    The event is taken to strike a whole cluster, since a rare event may belong to a rare task.
    """
    negative, positive = abs(event_size) * weights.typical_cluster / weights.units
    down, up = (negative, positive) if event_size > 0 else (positive, negative)
    return replace(estimate, _unseen=(float(down), float(up)))


def event_sizes(ends: Range, extremes: dict[float, int], count: int, total: float) -> tuple[float, float]:
    """Return how far a rare event moves a result, if results are usually at the low end of their range, or the high.

    Each is the mean signed distance from that end of the results that are not on it.

    Args:
        ends: The range.
        extremes: The results' `extreme_counts`.
        count: Their number.
        total: Their sum.
    """

    def size(end: float, other_end: float) -> float:
        others = count - extremes.get(end, 0)
        return (total - count * end) / others if others else other_end - end

    return size(*ends), size(*reversed(ends))


def extreme_counts(results: Floats) -> dict[float, int]:
    """Return how often the results take their least and their greatest value."""
    extremes = (results.min(), results.max()) if len(results) else ()
    return {float(value): int((results == value).sum()) for value in extremes}


def adjust_for_rare_events(estimate: Estimate, weights: OutcomeWeights, sizes: tuple[float, float]) -> Estimate:
    """Allow for one more event in each arm of a contrast in which nearly all outcomes are at one end of their range.

    Each arm is judged alone, since a rarely drawn arm can lack events that are common in the other.

    Args:
        estimate: The estimate.
        weights: Its weights, summarized with the outcomes.
        sizes: The outcome's `event_sizes`.
    """
    moves = [0.0]
    for side, sign in enumerate((-1, 1)):
        if not weights.totals[side]:
            continue
        units = weights.totals[side] ** 2 / weights.squares[side]
        for size, rate in zip(sizes, weights.away_from_ends[:, side] / weights.squares[side], strict=True):
            if rate < TUNING.rare_event_rate and rate * units < TUNING.rare_event_count:
                moves.append(sign * size * weights.typical_cluster[side] / weights.units)
    return replace(estimate, _unseen=(float(abs(min(moves))), float(max(moves))))


def adjust_for_skew(estimate: Estimate) -> Estimate:
    """Widen the interval on the side to which the clusters' scores are skewed."""
    return replace(estimate, _skew=skew_allowance(influences([estimate])[0]))


def is_long_tailed(results: Floats) -> bool:
    """Return whether results that are not binary have a kurtosis far above the normal one. NaNs are ignored."""
    known = results[np.isfinite(results)]
    squares = (known - known.mean()) ** 2 if len(known) else known
    return not np.isin(known, (0, 1)).all() and len(known) > TUNING.max_kurtosis * effective_sample_size(squares) > 0


def tail_diagnostics(estimates: list[Estimate]) -> list[Diagnostic]:
    """Return a diagnostic if a few clusters make up the variance of any estimate, although many contribute to it.

    Apply this to a result that `is_long_tailed`. The part of its tail that has not been seen can then move the estimate
    by more than any correction allows for. The tail of the importance weights is left to `Overlap`.
    """
    for estimate in estimates:
        squares = (influences([estimate])[0] / (estimate.se or 1.0)) ** 2
        enough = min(TUNING.min_variance_clusters, estimate.df * TUNING.min_variance_share)
        if estimate.se > 1e-9 * abs(estimate.value) and 0 < effective_sample_size(squares) < enough:
            return [_HEAVY_TAIL]
    return []
