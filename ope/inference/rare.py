"""Results that nearly always take one value, where a standard error can miss what has not happened yet."""

from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints
from ope.inference.estimate import Estimate, allowing_for_unseen, effective_count

_HIGHEST_RATE, _ENOUGH_EVENTS = 0.1, 15


@dataclass(frozen=True)
class Event:
    usual: float
    size: float  # the mean departure from `usual`, with its sign

    @classmethod
    def of(cls, results: Floats) -> "Event | None":
        """If most results sit at their least or greatest value. A result that is always 0, or always 1, is binary."""
        results = results[np.isfinite(results)]
        for usual in (results.min(), results.max()):
            others = results[results != usual]
            if len(others) == 0:
                return cls(float(usual), float(1 - 2 * usual)) if usual in (0, 1) else None
            if 2 * len(others) < len(results):
                return cls(float(usual), float(others.mean() - usual))
        return None


def guarded(estimate: Estimate, event: Event | None, means: list[float], lean: Floats, cluster: Ints) -> Estimate:
    """The estimate, widened if the units that it leans on have too few events. `means` are the results compared."""
    if event is None:
        return estimate
    rate = max((mean - event.usual) / event.size for mean in means)
    if rate >= _HIGHEST_RATE or rate * effective_count(np.abs(lean)) >= _ENOUGH_EVENTS:
        return estimate
    return allowing_for_unseen(estimate, event.size * lean / len(lean), cluster)
