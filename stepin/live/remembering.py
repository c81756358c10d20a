"""The checks of what is passed to `Episode.remember`."""

import json
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from ope.errors import InputError, shown

Costs = Mapping[str, float] | Callable[[Any], Mapping[str, float]] | None


def as_json(value: Any) -> str:
    """Return a value as JSON. One that would come back changed is refused, unless a tuple becomes a list."""
    try:
        text = json.dumps(value, allow_nan=False)
        _check_keys(value)
    except (TypeError, ValueError, RecursionError) as cause:
        raise InputError(
            f"episode.remember was given {shown(repr(value), 100)}, which is not JSON ({cause}). Return plain dicts, "
            "lists, text and numbers, as `reply.model_dump(mode='json')` does."
        ) from None
    return text


def costs_of(value: Any, costs: Costs) -> dict[str, float]:
    """Return the checked costs of a remembered value."""
    given = costs(value) if callable(costs) else costs or {}
    if not isinstance(given, Mapping) or not all(isinstance(x, Real) and math.isfinite(x) for x in given.values()):
        raise InputError(f'The costs of a remembered value are {shown(given)}. Give numbers, as in {{"money": 0.002}}.')
    return {str(name): float(amount) for name, amount in given.items()}


def _check_keys(value: Any) -> None:
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise TypeError("a dict's keys must be text")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ():
        _check_keys(inner)
