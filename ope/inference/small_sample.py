"""Allowances for figures that rest on few units or few events, where a standard error misses what has not happened."""

from dataclasses import dataclass, replace

import numpy as np

from ope.arrays import Floats, Ints
from ope.inference.estimate import Estimate, degrees

_FEW_UNITS, _DEGREES_OF_THE_SURPRISE = 15, 3
_HIGHEST_RATE, _ENOUGH_EVENTS = 0.1, 15


@dataclass(frozen=True)
class OutcomeWeights:
    """How much each unit's result counts in a mean of scores, summed up so that the units need not be kept."""

    units: int
    squares: float  # over units
    totals: Floats  # of the negative leans' sizes, and of the positive
    cluster_squares: Floats  # of each cluster's total of those two, and of both together

    @classmethod
    def of(cls, lean: Floats, cluster: Ints | None) -> "OutcomeWeights":
        parts = [np.maximum(side, 0) for side in (-lean, lean)]
        down, up = parts if cluster is None else (np.bincount(cluster, part) for part in parts)
        return cls.from_sums(len(lean), float((lean**2).sum()), down, up)

    @classmethod
    def from_sums(cls, units: int, squares: float, down: np.ndarray, up: np.ndarray) -> "OutcomeWeights":
        by_cluster = [(part**2).sum() for part in (down, up, down + up)]
        return cls(units, squares, np.array([down.sum(), up.sum()]), np.array(by_cluster))

    @property
    def size(self) -> float:
        return float(self.totals.sum())

    @property
    def effective_units(self) -> float:
        return self.size**2 / self.squares if self.size else 0.0


def adjust_for_sparsity(estimate: Estimate, lean: OutcomeWeights, surprise: float) -> Estimate:
    """Allow for a contrast that few units carry.

    Only the clusters that carry it give degrees of freedom. And as a few results can agree by chance, the variance
    gains one that is a `surprise` away from its prediction; this fades once the units are many.
    """
    if not lean.size or np.isnan(estimate.se):
        return estimate
    one_more = surprise * lean.squares / lean.size / lean.units * np.sqrt(min(1, _FEW_UNITS / lean.effective_units))
    df = min(estimate.df, degrees(lean.size**2 / lean.cluster_squares[2]) + _DEGREES_OF_THE_SURPRISE)
    return replace(estimate, se=float(np.hypot(estimate.se, one_more)), df=df)


def residual_scale(results: Floats) -> float:
    """The size of the deviations that make up most of the variance: a failure's, if nearly all episodes succeed."""
    squares = (results - results.mean()) ** 2
    return float(np.sqrt((squares**2).sum() / squares.sum())) if squares.any() else 0.0


def allow_for_unseen_event(estimate: Estimate, lean: OutcomeWeights, event: float) -> Estimate:
    """Widen the interval for events too rare for the standard error to have seen, after Fay and Feuer (1997).

    `event` is how far one moves a result. The allowance is for a whole cluster, since a rare event may belong to a
    rare task.
    """
    typical = np.divide(lean.cluster_squares[:2], lean.totals, out=np.zeros(2), where=lean.totals > 0)
    down, up = (abs(event) * typical / lean.units)[:: 1 if event > 0 else -1]
    return replace(estimate, _unseen=(float(down), float(up)))


@dataclass(frozen=True)
class Event:
    usual: float
    size: float  # the mean departure from `usual`, with its sign

    @classmethod
    def of(cls, results: Floats) -> "Event | None":
        results = results[np.isfinite(results)]
        ends = {float(end): int((results == end).sum()) for end in (results.min(), results.max())}
        return cls.from_counts(ends, len(results), float(results.sum()))

    @classmethod
    def from_counts(cls, ends: dict[float, int], count: int, total: float) -> "Event | None":
        """If most results sit at their least or greatest value. A result that is always 0, or always 1, is binary."""
        for usual, times in ends.items():
            if times == count:
                return cls(usual, 1 - 2 * usual) if usual in (0, 1) else None
            if 2 * times > count:
                return cls(usual, (total - count * usual) / (count - times))
        return None


def adjust_for_rare_events(
    estimate: Estimate, event: Event | None, means: list[float], lean: OutcomeWeights
) -> Estimate:
    """The estimate, widened if the units that it leans on have too few events. `means` are the results compared."""
    if event is None:
        return estimate
    rate = max((mean - event.usual) / event.size for mean in means)
    if rate >= _HIGHEST_RATE or rate * lean.effective_units >= _ENOUGH_EVENTS:
        return estimate
    return allow_for_unseen_event(estimate, lean, event.size)
