"""The range of an outcome, and its missing values."""

from dataclasses import replace

import numpy as np

from ope.arrays import Bools, Floats
from ope.errors import LogError
from ope.log.model import Log
from ope.models.fit import Fit


def with_range(log: Log, fitted: Fit, declared: tuple[float, float] | None) -> Fit:
    if declared is None:
        return fitted
    return replace(fitted, declared_range=checked_range(log.source, fitted.outcome, fitted.totals, declared))


def checked_range(
    source: str, outcome: str, seen: Floats, declared: tuple[float, float] | None
) -> tuple[float, float] | None:
    if declared is None:
        return None
    low, high = map(float, declared)
    least, most = np.nanmin(seen), np.nanmax(seen)
    if not -np.inf < low <= least <= most <= high < np.inf or low == high:
        raise LogError(
            f"{source}: {outcome} runs from {least:g} to {most:g}, which the range {low:g} to {high:g} "
            "does not hold. Give the least and the greatest value that it could take."
        )
    return low, high


def missing_by_arm(log: Log, missing: Bools) -> list[int]:
    """How many of the marked episodes drew each arm."""
    rows = missing[log.episode_of_row] & log.eligible
    return [len(np.unique(log.episode_of_row[rows & (log.arm == arm)])) for arm in range(log.n_arms)]
