"""The small language of facts and calls: "not pending(order)"."""

import functools
import re
from typing import NamedTuple

from ope.errors import shown
from sim.errors import WorldError

Atom = tuple[str, ...]  # a name, then its arguments
Binding = tuple[tuple[str, str], ...]  # (parameter, key of a thing) pairs
Conditions = tuple[tuple[Atom, bool], ...]  # each fact, and whether it must hold

_LITERAL = re.compile(r"\s*(not\s+)?(\w+)\s*(?:\(\s*(\w+(?:\s*,\s*\w+)*)?\s*\))?\s*")


class Literal(NamedTuple):
    holds: bool
    name: str
    args: tuple[str, ...]

    @property
    def atom(self) -> Atom:
        return (self.name, *self.args)


@functools.lru_cache(maxsize=4096)
def literal(text: str) -> Literal:
    match = _LITERAL.fullmatch(text)
    if match is None:
        raise WorldError(f"{shown(text)} is not a fact or a call. Write name, name(a, b) or not name(a).")
    return Literal(not match[1], match[2], tuple(re.findall(r"\w+", match[3] or "")))


@functools.lru_cache(maxsize=65536)  # tasks reuse the same keys, so grounding mostly repeats itself
def bound(texts: tuple[str, ...], binding: Binding = ()) -> Conditions:
    keys = dict(binding)
    return tuple(((name, *(keys.get(arg, arg) for arg in args)), holds) for holds, name, args in map(literal, texts))
