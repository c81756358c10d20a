"""Tests of the randomization that need only the logged propensities.

If each arm was drawn with its logged propensity, nothing that was known before a draw can predict the centred
treatment: the treatment indicator minus the propensity. Every test here looks for such a prediction.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, episode_sums, sum_before
from ope.log.model import Log
from ope.tuning import TUNING


@dataclass(frozen=True)
class Draws:
    """The random draws between one treatment and control.

    Attributes:
        rows: The rows on which both arms were possible and one of the two was drawn, shape [rows].
        propensity: The probability p of the treatment, given that one of the two was drawn. It is 0 outside `rows`.
        centred: The centred treatment A - p, where A is 1 if the treatment was drawn. It is 0 outside `rows`.
    """

    rows: Bools
    propensity: Floats
    centred: Floats

    @classmethod
    def of(cls, log: Log, arm: int, among: Bools | None = None) -> "Draws":
        """Return the draws between `arm` and control, on all the log's rows or only on those in the mask `among`."""
        control, treated = log.propensity[:, 0], log.propensity[:, arm]
        rows = (control > 0) & (treated > 0) & ((log.arm == 0) | (log.arm == arm))
        if among is not None:
            rows &= among
        propensity = np.divide(treated, control + treated, out=np.zeros(len(rows)), where=rows)
        rows &= propensity < 1  # a mixture of regimes can come so close to certainty that it rounds to 1
        return cls(rows, propensity, np.where(rows, (log.arm == arm) - propensity, 0.0))

    @cached_property
    def variance(self) -> Floats:
        """The variance p (1 - p) of each centred treatment, shape [rows]."""
        return self.propensity * (1 - self.propensity)

    def z(self, signal: Floats | Bools, centred: bool = False) -> float:
        """Return the z-score of the association between a signal x and the draws.

        z = sum x (A - p) / sqrt(sum x^2 p (1 - p)). In a large log it is standard normal, provided that each value of
        the signal was fixed before its row's draw.

        Args:
            signal: One value for each row of the log, shape [rows].
            centred: Subtract the signal's mean first, so that an excess of treatments on all rows alike has no effect.
        """
        total, variance, _ = self._sums(signal, centred)
        return total / variance**0.5 if variance > 1e-12 else 0.0

    def evidence(self, signal: Floats | Bools, centred: bool = True) -> float:
        """Return |z|, shrunk as in Bernstein's inequality so that rare values and rare arms raise no false alarm."""
        total, variance, largest_term = self._sums(signal, centred)
        variance += largest_term * abs(total) / 3
        return abs(total) / variance**0.5 if variance > 1e-12 else 0.0

    def evidence_by_episode(self, signal: Floats, offsets: Ints) -> float:
        """Return |z| for a centred signal, where the draws within an episode may be correlated."""
        mean = signal @ self.variance / max(self.variance.sum(), 1e-12)
        sums = episode_sums((signal - mean) * self.centred, offsets)
        return float(abs(sums.sum()) / max(float(sums @ sums), 1e-12) ** 0.5)

    def _sums(self, signal: Floats | Bools, centred: bool) -> tuple[float, float, float]:
        return _score_sums(np.require(signal, np.float64, ("C", "W")), self.propensity, self.centred, centred)


def treatment_draws(log: Log) -> list[Draws]:
    """Return the draws between each treatment and control."""
    return [Draws.of(log, arm) for arm in range(1, log.n_arms)]


@compiled
def _score_sums(signal: Floats, propensity: Floats, centred: Floats, centre_signal: bool) -> tuple[float, float, float]:
    """Return the sum of signal * centred, the variance of that sum, and the largest size that one term could have."""
    weighted = weight = total = variance = largest_term = 0.0
    for row in range(len(signal) if centre_signal else 0):
        weighted += signal[row] * (propensity[row] * (1 - propensity[row]))
        weight += propensity[row] * (1 - propensity[row])
    mean = weighted / weight if weight else 0.0
    for row in range(len(signal)):
        value = signal[row] - mean if propensity[row] > 0 else 0.0
        total += value * centred[row]
        variance += value * value * (propensity[row] * (1 - propensity[row]))
        largest_term = max(largest_term, abs(value) * max(propensity[row], 1 - propensity[row]))
    return total, variance, largest_term


def leakage_evidence(signal: Floats, draws: list[Draws], offsets: Ints, own_row: bool = True) -> float:
    """Return the strongest `Draws.evidence` that a column predicts a draw that it could not have known about.

    Args:
        signal: The column, shape [rows]. Each draw is tested against its value on the episode's previous row, and
            against its sum over all the episode's earlier rows.
        draws: The draws of each treatment against control.
        offsets: Where each episode's rows start, shape [episodes + 1].
        own_row: Also test each draw against the value on its own row. Turn this off for a result, which is recorded
            after its row's draw.
    """
    current = signal - signal.mean()
    previous = np.roll(current, 1)
    previous[offsets[:-1]] = 0
    predictors = [previous, sum_before(current, offsets)]
    if own_row:
        predictors.append(current)
    return max(each.evidence(predictor) for each in draws for predictor in predictors)


def ranks(column: pd.Series) -> Floats:
    """Return a column's mid-ranks scaled to lie between 0 and 1, with 1/2 for a missing value, shape [rows]."""
    codes, _ = pd.factorize(column, sort=True)  # sorts only the distinct values, which is faster than Series.rank
    counts = np.bincount(codes + 1)[1:]
    return np.append((np.cumsum(counts) - (counts - 1) / 2) / max(counts.sum(), 1), 0.5).take(codes)


def signals(column: pd.Series) -> Iterator[tuple[str, Floats]]:
    """Yield (label, values) for each bounded numeric form of a column that the tests use. Values have shape [rows].

    A numeric column gives its ranks, and a categorical one gives an indicator for each of its commonest values. A
    column with missing values also gives an indicator of those.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        counts = column.value_counts().head(TUNING.levels_tested)
        for level in counts.index[counts > 0]:
            yield f"= {level}", (column == level).to_numpy(dtype=float)
    else:
        yield "", ranks(column)
    if column.isna().any():
        yield "is missing", column.isna().to_numpy(dtype=float)
