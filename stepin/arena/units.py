"""What was randomized, sessions or users, and when each model could be drawn."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints

_IMPLAUSIBLE_WAIT = 8.0  # expected draws with none seen, beyond the logarithm of the number of waits
LEAST_DRAWS = 2
_NEIGHBOURS, _LEAST_TO_RULE_OUT = 10, 30


@dataclass(frozen=True)
class Units:
    """Arrays have an entry per unit, in order of time."""

    rows: pd.DataFrame
    models: list[str]
    drawn: Ints
    cluster: Ints
    stratum: Ints  # of task type
    available: Bools  # [unit, model]
    randomized: bool

    @classmethod
    def of(cls, rows: pd.DataFrame, by_time: bool = True) -> "Units":
        drawn, models = pd.factorize(rows["model"], sort=True)
        stratum, randomized = (
            pd.factorize(rows["task_type"], use_na_sentinel=False)[0],
            bool(rows["propensity"].notna().all()),
        )
        available = np.ones((len(rows), len(models)), dtype=bool)
        for k in range(len(models)):
            if by_time and rows["time"].notna().all():
                available[:, k] = _on_offer(np.flatnonzero(drawn == k), rows["time"].to_numpy())
            sizes, own = np.bincount(stratum), np.bincount(stratum, drawn == k)
            available[:, k] &= ((own > 0) | (randomized & (sizes < _LEAST_TO_RULE_OUT)))[stratum]
        available[rows["propensity"].to_numpy() == 1] = False  # nothing else could have been drawn
        owner = (
            pd.factorize(rows[cluster_column(rows)])[0]
            if cluster_column(rows) in ("user", "task")
            else np.full(len(rows), -1)
        )
        cluster = pd.factorize(np.where(owner < 0, -1 - np.arange(len(rows)), owner))[0]
        return cls(rows, list(models), drawn, cluster, stratum, available, randomized)

    def common(self) -> list[int]:
        """The models that could be drawn beside every other that has any data."""
        scored = self.available[np.arange(len(self.drawn)), self.drawn] & self.rows["score"].notna().to_numpy()
        met = np.array(
            [self.available[scored & (self.drawn == k)].sum(axis=0) >= LEAST_DRAWS for k in range(len(self.models))]
        )
        usable = met.diagonal()
        return [k for k in np.flatnonzero(usable).tolist() if (met[k] & met[:, k])[usable].all() and usable.sum() > 1]


def cluster_column(rows: pd.DataFrame) -> str:
    return next((name for name in ("user", "task") if rows[name].nunique() > 1), "session")


def _on_offer(draws: Ints, time: Floats) -> Bools:
    """False through any wait between draws that the model's rate on either side of it cannot explain."""
    ends, offered = np.r_[-1, draws, len(time)], np.ones(len(time), dtype=bool)
    waits = np.diff(ends) - 1
    for k in np.flatnonzero(waits > _IMPLAUSIBLE_WAIT):
        sides = waits[max(1, k - _NEIGHBOURS) : k], waits[k + 1 : min(k + 1 + _NEIGHBOURS, len(waits) - 1)]
        # The chance of so long a wait, given the others: a geometric tail, averaged over the unknown rate.
        surprises = [
            len(side) * np.log1p(waits[k] / (side.sum() + len(side))) for side in sides if len(side) >= _NEIGHBOURS
        ]
        if surprises and min(surprises) > _IMPLAUSIBLE_WAIT + np.log(len(waits)) * (0 < k < len(waits) - 1):
            after, before = (time[end] if 0 <= end < len(time) else np.inf * np.sign(end) for end in ends[k : k + 2])
            offered &= ~((time > after) & (time < before))
    return offered


def is_sticky(rows: pd.DataFrame) -> bool:
    """Whether users keep their model far more often than fresh draws would let them. `rows` are in order of time."""
    before = rows.groupby("user")["model"].shift()
    returns = before.notna()
    shares = rows["model"].map(rows["model"].value_counts(normalize=True)).astype(float)
    expected = (1 - rows["propensity"].fillna(shares))[returns].sum()
    switches = (before != rows["model"])[returns].sum()
    return bool(expected >= 1 and switches <= 0.5 * expected - 2 * np.sqrt(expected) * (switches > 0))


def by_user(rows: pd.DataFrame, averaged: list[str], summed: list[str]) -> pd.DataFrame:
    """A row per assignment, with the mean of its sessions, and what was known at the first.

    A model changes how often its users return and what they bring, so later sessions are results, not units.
    """
    owner = rows["user"].where(rows["user"].notna(), "\0" + pd.Series(range(len(rows)), rows.index).astype("str"))
    starts = rows["model"] != rows["model"].groupby(owner).shift()
    spells = rows.groupby([owner, starts.groupby(owner).cumsum()])
    return rows.assign(
        **spells[averaged].transform("mean"), **spells[summed].transform("sum"), first_score=rows["score"]
    )[starts]
