"""The parser for literals such as "not pending(order)", in which facts and calls are written."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ope.errors import shown
from sim.errors import WorldError

Texts = str | Sequence[str]
Atom = tuple[str, ...]  # the name of a fact or tool, followed by its arguments
Binding = tuple[tuple[str, str], ...]  # pairs of a tool's parameter and the key of the thing passed for it
Conditions = tuple[tuple[Atom, bool], ...]  # pairs of a fact and the truth value that it must have

_LITERAL = re.compile(r"\s*(not\s+)?(\w+)\s*(?:\(\s*(\w+(?:\s*,\s*\w+)*)?\s*\))?\s*")


def as_tuple(texts: Texts) -> tuple[str, ...]:
    """Return one string, or a sequence of them, as a tuple."""
    return (texts,) if isinstance(texts, str) else tuple(texts)


class Literal(NamedTuple):
    """A parsed fact or call. `holds` is False if the text started with "not"."""

    holds: bool
    name: str
    args: tuple[str, ...]

    @property
    def atom(self) -> Atom:
        return (self.name, *self.args)


def parse_literal(text: str) -> Literal:
    """Parse "name", "name(a, b)" or "not name(a)"."""
    match = _LITERAL.fullmatch(text)
    if match is None:
        raise WorldError(f"{shown(text)} is not a fact or a call. Write name, name(a, b) or not name(a).")
    return Literal(not match[1], match[2], tuple((match[3] or "").replace(",", " ").split()))


class Binder:
    """Substitutes things for the parameters in literals.

    The tasks of a world mostly reuse the same keys, so one binder serves them all and remembers its results.
    """

    def __init__(self) -> None:
        self._results: dict[tuple[tuple[str, ...], Binding], Conditions] = {}

    def bind(self, texts: Texts, binding: Binding = ()) -> Conditions:
        """Parse the literals, and replace each parameter with the key that `binding` gives it."""
        if texts == ():  # the commonest case by far
            return ()
        request = as_tuple(texts), binding
        if (conditions := self._results.get(request)) is None:
            keys = dict(binding)
            conditions = self._results[request] = tuple(
                ((name, *(keys.get(arg, arg) for arg in args)), holds)
                for holds, name, args in map(parse_literal, request[0])
            )
        return conditions
