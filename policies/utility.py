"""A utility: signed weights on outcomes, costs and reviews. Plans and `train` share it."""

import math
from collections.abc import Mapping
from numbers import Real

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from ope.log.model import Log
from ope.log.outcomes import Outcome, result_names

REVIEWS = "reviews"


def result_column(log: Log, name: str) -> str:
    """Return the outcome or cost column that a name means, with or without its prefix. "reviews" means itself."""
    return name if name == REVIEWS else result_names(log, name)[0]


def utility_weights(log: Log, utility: Mapping[str, float]) -> dict[str, float]:
    """Return the weights by column. Warns if one rewards a result of which less is better."""
    if not isinstance(utility, Mapping) or not utility:
        raise InputError(
            f'utility is {shown(utility)}. Give weights by name, as in {{"outcome": 1, "cost_usd": -300}}.'
        )
    weights: dict[str, float] = {}
    for name, weight in utility.items():
        if not (isinstance(weight, Real) and math.isfinite(weight)):
            raise InputError(f"The utility's weight for {shown(name)} is {shown(weight)}. Give a number.")
        column = result_column(log, name)
        weights[column] = weights.get(column, 0.0) + float(weight)
        if weight > 0 and Outcome.of(log, column).lower_is_better:
            warn(
                Code.DIRECTION_CONFLICT,
                f"Lower {column} is better, but the utility rewards it with a weight of {weight:g}. Weights are used "
                "as given, so make this one negative if that is not what you mean.",
            )
    return weights
