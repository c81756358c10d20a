"""What a partition sends back, and how two such answers add up."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd

from ope.arrays import Floats

# Per episode: the policy's score and its gain; its weight; and by how much that is below, or above, the baseline's.
FIGURES = SCORE, GAIN, WEIGHT, BELOW, ABOVE = range(5)


class _Additive:
    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]  # type: ignore[arg-type]
        return type(self)(*(_added(name, getattr(self, name), getattr(other, name)) for name in names))


def _added(name: str, ours: Any, theirs: Any) -> Any:
    if name == "max_weight":
        return max(ours, theirs)
    if name == "ends":
        both = ours + theirs
        return Counter({end: both[end] for end in sorted(both)[:1] + sorted(both)[-1:]})
    if ours is None or theirs is None or isinstance(ours, str):
        return theirs if ours is None else ours
    if isinstance(ours, dict):
        return {key: _added(key, ours.get(key), theirs.get(key)) for key in ours | theirs}
    if isinstance(ours, pd.DataFrame):
        return ours.add(theirs, fill_value=0.0)
    if isinstance(ours, np.ndarray) and len(ours) != len(theirs):  # by position, and one has a longer episode
        short, total = sorted((ours, theirs), key=len)
        return np.concatenate([total[: len(short)] + short, total[len(short) :]])
    return ours + theirs


@dataclass(frozen=True)
class PolicySums(_Additive):
    totals: Floats  # of each figure, over the episodes that have an outcome
    squares: Floats
    followers: int
    max_weight: float
    rows_that_differ: int  # from the baseline
    reviews: Floats  # see `sums_by_position`
    approved_reviews: Floats
    missing: Floats  # over episodes with no outcome: the gain had they scored 0, and BELOW and ABOVE


@dataclass(frozen=True)
class Sums(_Additive):
    episodes: int
    observed: int
    powers: Floats  # the outcome's distance from the sample's mean, to the powers 1, 2 and 4
    ends: Counter[float]  # how often it takes its least and its greatest value
    missing_by_arm: Floats
    coins: Floats  # [treatment, 4]: the draws' surprise and variance, over all rows and over the approved ones
    approvals: Floats  # per episode, the scores for an approval's effect, their count, and 1: their products
    policies: dict[int, PolicySums]  # the baseline is 0
    by_task: pd.DataFrame | None  # episodes, and then every policy's figures
    gain_products: Floats | None  # [policy, policy], when the clusters are episodes
    unsupported: str | None  # why the baseline is
    concern: str | None
    warnings: dict[str, int]  # with the number of partitions that gave each
    partitions: int = 1
