"""The error that `sim` raises for bad input."""

from collections.abc import Iterator
from contextlib import contextmanager

from ope.errors import InputError


class WorldError(InputError):
    """A world is unknown or ill-formed, or was asked for something that it cannot do."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Re-raise any `InputError` from the block as a `WorldError` whose message starts with `place`."""
    try:
        yield
    except InputError as cause:
        raise WorldError(f"{place}: {cause}") from None
