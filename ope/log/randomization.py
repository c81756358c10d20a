"""Tests of the randomization that need only the logged propensities.

If each arm was drawn with its logged propensity, nothing that was known before a draw can predict the centred
treatment: the treatment indicator minus the propensity. Every test here looks for such a prediction.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, episode_sums, sum_before
from ope.log.model import Log
from ope.tuning import TUNING

_FEW_TESTS = 4


@dataclass(frozen=True)
class Draws:
    """The random draws between one treatment and control.

    Attributes:
        rows: The rows on which both arms were possible and one of the two was drawn, shape [rows].
        treated: The probability p of the treatment, given that one of the two was drawn, on those rows alone.
        drew: Whether the treatment was drawn, on those rows alone. With many arms, they are few of the log's rows.
        n_treatments: The number of treatments in the log, each of which is tested in the same way.
    """

    rows: Bools
    treated: Floats
    drew: Bools
    n_treatments: int

    @classmethod
    def of(cls, log: Log, arm: int, among: Bools | None = None) -> "Draws":
        """Return the draws between `arm` and control, on all the log's rows or only on those in the mask `among`."""
        rows = (log.arm == 0) | (log.arm == arm)
        index = np.flatnonzero(rows if among is None else rows & among)
        control, treated = log.propensity[index, 0], log.propensity[index, arm]
        if log.draws_evenly:
            control = treated = 1.0 * log.randomized[index]
        both = (control > 0) & (treated > 0)
        propensity = np.divide(treated, control + treated, out=np.ones(len(index)), where=both)
        uncertain = propensity < 1  # a mixture of regimes can come so close to certainty that it rounds to 1
        rows[:] = False
        rows[index[uncertain]] = True
        return cls(rows, propensity[uncertain], log.arm[rows] == arm, log.n_arms - 1)

    @cached_property
    def _index(self) -> Ints:
        return np.flatnonzero(self.rows)

    def _on_every_row(self, values: Floats) -> Floats:
        spread = np.zeros(len(self.rows))
        spread[self._index] = values
        return spread

    @property
    def propensity(self) -> Floats:
        """`treated`, with 0 outside `rows`, shape [rows]."""
        return self._on_every_row(self.treated)

    @property
    def centred(self) -> Floats:
        """The centred treatment A - p, where A is 1 if the treatment was drawn, with 0 outside `rows`, shape [rows]."""
        return self._on_every_row(self.drew - self.treated)

    @property
    def variance(self) -> Floats:
        """The variance p (1 - p) of each centred treatment, shape [rows]."""
        return self._on_every_row(self.treated * (1 - self.treated))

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
        """Return the `shrunken_z` of that association, so that rare values and rare arms raise no false alarm."""
        total, variance, largest_term = self._sums(signal, centred)
        return float(shrunken_z(total, variance, largest_term, self.n_treatments))

    def evidence_by_episode(self, signal: Floats, offsets: Ints) -> float:
        """Return |z| for a centred signal, where the draws within an episode may be correlated."""
        variance = self.variance
        mean = signal @ variance / max(variance.sum(), 1e-12)
        sums = episode_sums((signal - mean) * self.centred, offsets)
        return float(abs(sums.sum()) / max(float(sums @ sums), 1e-12) ** 0.5)

    def _sums(self, signal: Floats | Bools, centred: bool) -> tuple[float, float, float]:
        return _score_sums(np.require(signal, np.float64, ("C", "W")), self._index, self.treated, self.drew, centred)


def shrunken_z(total: Any, variance: Any, largest_term: Any, n_tests: int) -> Any:
    """Return |total| in standard errors, for numbers or for arrays, so that one threshold suits any such test.

    It is shrunk as in Bernstein's inequality, for sums of a few large terms. If more than a few tests are made, it is
    also reduced by what the greatest of that many would reach by chance.
    """
    z_squared = total**2 / np.maximum(variance + largest_term * np.abs(total) / 3, 1e-12) * (variance > 1e-12)
    return np.sqrt(np.maximum(z_squared - 2 * np.log(max(n_tests / _FEW_TESTS, 1)), 0))


def treatment_draws(log: Log) -> list[Draws]:
    """Return the draws between each treatment and control."""
    return [Draws.of(log, arm) for arm in range(1, log.n_arms)]


@compiled
def _score_sums(
    signal: Floats, rows: Ints, propensity: Floats, drew: Bools, centre_signal: bool
) -> tuple[float, float, float]:
    """Return the sum of signal * (A - p), the variance of that sum, and the largest size that one term could have."""
    weighted = weight = total = variance = largest_term = 0.0
    for k in range(len(rows) if centre_signal else 0):
        weighted += signal[rows[k]] * (propensity[k] * (1 - propensity[k]))
        weight += propensity[k] * (1 - propensity[k])
    mean = weighted / weight if weight else 0.0
    for k in range(len(rows)):
        value = signal[rows[k]] - mean
        total += value * (drew[k] - propensity[k])
        variance += value * value * (propensity[k] * (1 - propensity[k]))
        largest_term = max(largest_term, abs(value) * max(propensity[k], 1 - propensity[k]))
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
