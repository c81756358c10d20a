"""What `sim` raises when the input, not the program, is at fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from ope.errors import InputError


class WorldError(InputError):
    """A world is unknown or ill-formed, or is asked for something that it cannot do."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say where any bad input in the block was found."""
    try:
        yield
    except InputError as cause:
        raise WorldError(f"{place}: {cause}") from None
