"""The price of a review, in units of the outcome."""

import math
from collections.abc import Sequence

import numpy as np

from ope.arrays import Floats
from ope.errors import InputError


def check_cost(cost: float) -> None:
    """Raise an `InputError` unless the cost is finite and not negative."""
    if not 0 <= cost < math.inf:
        raise InputError(f"cost is {cost}, but must be 0 or more: what one review costs, in units of the outcome.")


def cost_by_treatment(cost: float | Sequence[float], arms: int) -> Floats:
    """Return each treatment's cost, shape [arms - 1], from one cost for them all or a list with one for each."""
    costs = np.asarray(cost, dtype=float)
    if costs.shape not in ((), (arms - 1,)):
        raise InputError(f"cost lists {costs.size} values for {arms - 1} treatment arms. Give one number, or one each.")
    for each in costs.flat:
        check_cost(each)
    return np.broadcast_to(costs, arms - 1)
