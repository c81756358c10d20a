"""The error that `sim` raises for bad input, and the check that a value is in range."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

from ope.errors import InputError, choices, shown

PROBABILITY = (0.0, 1.0)  # the limits to give `check_value`


class WorldError(InputError):
    """A world is unknown or ill-formed, or was asked for something that it cannot do."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Re-raise any `InputError` from the block as a `WorldError` whose message starts with `place`."""
    try:
        yield
    except InputError as cause:
        raise WorldError(f"{place}: {cause}") from None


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
