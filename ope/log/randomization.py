"""Tests that need nothing but the logged probabilities: a fair coin cannot be predicted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, sum_before
from ope.log.model import Log

# Chance alone passes this less than once in 100,000 tests; see Draws.evidence.
CLEAR_EVIDENCE = 5.0
_MAX_LEVELS = 20


@dataclass(frozen=True)
class Draws:
    """One treatment against control, on the rows where the draw was between those two."""

    rows: Bools
    chance: Floats
    surprise: Floats  # drawn minus chance, and 0 off `rows`

    @classmethod
    def of(cls, log: Log, arm: int, among: Bools | None = None) -> "Draws":
        control, treated = log.propensity[:, 0], log.propensity[:, arm]
        rows = (control > 0) & (treated > 0) & ((log.arm == 0) | (log.arm == arm))
        if among is not None:
            rows &= among
        chance = np.divide(treated, control + treated, out=np.zeros(len(rows)), where=rows)
        return cls(rows, chance, np.where(rows, (log.arm == arm) - chance, 0.0))

    @cached_property
    def variance(self) -> Floats:
        return self.chance * (1 - self.chance)

    def z(self, signal: Floats | Bools, centred: bool = False) -> float:
        """Standard normal, in large logs, for any signal that was fixed before each coin.

        `centred` leaves out the part that a surplus of reviews everywhere would explain.
        """
        total, spread, _ = self._sums(signal, centred)
        return total / spread**0.5 if spread > 1e-12 else 0.0

    def evidence(self, signal: Floats | Bools, centred: bool = True) -> float:
        """|z|, shrunk as in Bernstein's inequality so that rare values and rare arms raise no false alarm."""
        total, spread, jump = self._sums(signal, centred)
        spread += jump * abs(total) / 3
        return abs(total) / spread**0.5 if spread > 1e-12 else 0.0

    def _sums(self, signal: Floats | Bools, centred: bool) -> tuple[float, float, float]:
        return _sums(np.require(signal, np.float64, ("C", "W")), self.chance, self.surprise, centred)


@compiled
def _sums(signal: Floats, chance: Floats, surprise: Floats, centred: bool) -> tuple[float, float, float]:
    """Of signal times surprise: the total, its variance, and the largest that one term could be."""
    weighted = weight = total = spread = jump = 0.0
    for row in range(len(signal) if centred else 0):
        weighted += signal[row] * (chance[row] * (1 - chance[row]))
        weight += chance[row] * (1 - chance[row])
    mean = weighted / weight if weight else 0.0
    for row in range(len(signal)):
        value = signal[row] - mean if chance[row] > 0 else 0.0
        total += value * surprise[row]
        spread += value * value * (chance[row] * (1 - chance[row]))
        jump = max(jump, abs(value) * max(chance[row], 1 - chance[row]))
    return total, spread, jump


def leakage_evidence(signal: Floats, coins: list[Draws], offsets: Ints, own_row: bool = True) -> float:
    """The most evidence that a column predicts the coin of a later row, or of its own."""
    now = signal - signal.mean()
    previous = np.roll(now, 1)
    previous[offsets[:-1]] = 0
    views = [previous, sum_before(now, offsets), *[now] * own_row]
    return max(coin.evidence(view) for coin in coins for view in views)


def ranks(column: pd.Series) -> Floats:
    """From 0 to 1, and 1/2 where missing. Only the distinct values are sorted."""
    codes, _ = pd.factorize(column, sort=True)
    counts = np.bincount(codes + 1)[1:]
    return np.append((np.cumsum(counts) - (counts - 1) / 2) / max(counts.sum(), 1), 0.5).take(codes)


def signals(column: pd.Series) -> Iterator[tuple[str, Floats]]:
    """Bounded numeric views of a column, each with a label: its ranks or common values, and its gaps."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        counts = column.value_counts().head(_MAX_LEVELS)
        for level in counts.index[counts > 0]:
            yield f"= {level}", (column == level).to_numpy(dtype=float)
    else:
        yield "", ranks(column)
    if column.isna().any():
        yield "is missing", column.isna().to_numpy(dtype=float)
