"""The price of each arm, in units of the outcome."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ope.arms import Arms
from ope.arrays import Floats
from ope.errors import InputError, PolicyError, listed, shown

# One price for all the treatments, a list for the treatments or for every arm, or a price for each arm by name.
Cost = float | Sequence[float] | Mapping[Any, float]


def check_cost(cost: float) -> None:
    """Raise an `InputError` unless the cost is finite and not negative."""
    if not 0 <= cost < math.inf:
        raise InputError(f"cost is {cost}, but must be 0 or more: what one review costs, in units of the outcome.")


def price_by_arm(cost: Cost, arms: Arms) -> Floats:
    """Return each arm's price, shape [arms]. The control is free unless `cost` gives it a price."""
    listing = _in_order(dict(cost.items()), arms) if isinstance(cost, (Mapping, pd.Series)) else cost
    try:
        prices = np.asarray(listing, dtype=float)
    except (TypeError, ValueError):
        raise InputError(
            f"cost is {shown(cost)}. Give a number, a list of numbers, or a dict of them by arm."
        ) from None
    if prices.shape not in ((), (len(arms) - 1,), (len(arms),)):
        raise InputError(
            f"cost lists {prices.size} values for {len(arms) - 1} treatment arms and the control. Give one number, one "
            "for each treatment, or one for every arm with the control first."
        )
    for each in prices.flat:
        check_cost(each)
    return prices if prices.shape == (len(arms),) else np.r_[0.0, np.broadcast_to(prices, len(arms) - 1)]


def _in_order(by_arm: dict[Any, float], arms: Arms) -> list[float]:
    """Return the prices of a dict, control first. One that covers every arm may be a longer price list."""
    by_text = {str(arm): price for arm, price in by_arm.items()}
    if unpriced := [arm for arm in map(str, arms) if arm not in by_text]:
        try:
            for arm in sorted(by_text.keys() - set(map(str, arms))):
                arms.position(arm)
        except PolicyError as cause:
            raise InputError(f"cost has a price for an unknown arm: {cause}") from None
        if unpriced != [str(arms[0])]:
            missing = listed(arm for arm in unpriced if arm != str(arms[0]))
            raise InputError(f"cost has no price for {missing}. Give every treatment one, even if it is 0.")
    return [by_text.get(str(arm), 0.0) for arm in arms]
