"""The allowed ranges of settings and arguments.

A dataclass field declares its range in its type, as in `Annotated[int, (1, 20)]`. `sim.definition.checking` enforces
those ranges when a world is first used.
"""

from numbers import Integral, Real
from typing import Annotated, Any

from ope.errors import choices, shown
from sim.errors import WorldError

MAX_TASKS, MAX_TURNS = 100_000, 2000
PROBABILITY = (0.0, 1.0)

Probability = Annotated[float, PROBABILITY]
NonNegative = Annotated[float, (0.0, 1e6)]


def check_value(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    """Raise a `WorldError` unless `value` is allowed.

    `allowed` is either a tuple of strings to choose from, or inclusive limits (low, high). Integer limits require an
    integer value.
    """
    if isinstance(allowed[0], str):
        if value not in allowed:
            raise WorldError(f"{name} is {shown(value)}. {choices(str(value), allowed)}")
        return
    low, high = allowed
    whole = isinstance(low, int)
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # NaN fails the comparison too
        kind = "a whole number" if whole else "a probability" if allowed == PROBABILITY else "a number"
        raise WorldError(
            f"{name} is {value if is_number else shown(value)}, but must be {kind} from {low:,g} to {high:,.0f}."
        )
