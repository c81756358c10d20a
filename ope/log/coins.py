"""Tests that need nothing but the logged probabilities: a fair coin cannot be predicted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, sum_before
from ope.log.model import Log

# Chance alone passes this less than once in 100,000 tests; see Coin.evidence.
CLEAR_EVIDENCE = 5.0
_MAX_LEVELS = 20


@dataclass(frozen=True)
class Coin:
    """One treatment against control, on the rows where the draw was between those two."""

    rows: Bools
    chance: Floats
    surprise: Floats  # drawn minus chance, and 0 off `rows`

    @classmethod
    def of(cls, log: Log, arm: int, among: Bools | None = None) -> "Coin":
        control, treated = log.propensity[:, 0], log.propensity[:, arm]
        rows = (control > 0) & (treated > 0) & np.isin(log.arm, (0, arm))
        if among is not None:
            rows &= among
        chance = np.divide(treated, control + treated, out=np.zeros(len(rows)), where=rows)
        return cls(rows, chance, np.where(rows, (log.arm == arm) - chance, 0.0))

    @property
    def variance(self) -> Floats:
        return self.chance * (1 - self.chance)

    def centred(self, signal: Floats) -> Floats:
        """Less the part that a surplus of reviews everywhere would explain."""
        weight = self.variance.sum()
        return np.where(self.rows, signal - (signal * self.variance).sum() / weight, 0.0) if weight else 0 * signal

    def z(self, signal: Floats) -> float:
        """Standard normal, in large logs, for any signal that was fixed before each coin."""
        spread = float((signal**2 * self.variance).sum())
        return float((signal * self.surprise).sum() / np.sqrt(spread)) if spread > 1e-12 else 0.0

    def evidence(self, signal: Floats) -> float:
        """|z|, shrunk as in Bernstein's inequality so that rare values and rare arms raise no false alarm."""
        total = abs(float((signal * self.surprise).sum()))
        jump = (np.abs(signal) * np.maximum(self.chance, 1 - self.chance))[self.rows].max(initial=0.0)
        spread = float((signal**2 * self.variance).sum() + jump * total / 3)
        return total / float(np.sqrt(spread)) if spread > 1e-12 else 0.0


def strongest_foresight(signal: Floats, coins: list[Coin], offsets: Ints, own_row: bool = True) -> float:
    """The most evidence that a column predicts the coin of a later row, or of its own."""
    now = signal - signal.mean()
    previous = np.roll(now, 1)
    previous[offsets[:-1]] = 0
    views = [previous, sum_before(now, offsets), *[now] * own_row]
    return max(coin.evidence(coin.centred(view)) for coin in coins for view in views)


def signals(column: pd.Series) -> Iterator[tuple[str, Floats]]:
    """Bounded numeric views of a column, each with a label: its ranks or common values, and its gaps."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        counts = column.value_counts().head(_MAX_LEVELS)
        for level in counts.index[counts > 0]:
            yield f"= {level}", (column == level).to_numpy(dtype=float)
    else:
        yield "", column.rank(pct=True).fillna(0.5).to_numpy()
    if column.isna().any():
        yield "is missing", column.isna().to_numpy(dtype=float)
