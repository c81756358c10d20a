"""The small language of facts and calls: "not pending(order)"."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from ope.errors import shown
from sim.world import WorldError

Atom = tuple[str, ...]  # a name, then its arguments

_LITERAL = re.compile(r"\s*(not\s+)?(\w+)\s*(?:\(\s*(\w+(?:\s*,\s*\w+)*)?\s*\))?\s*")


class Literal(NamedTuple):
    holds: bool
    name: str
    args: tuple[str, ...]

    def atom(self, binding: Mapping[str, str] | None = None) -> Atom:
        return (self.name, *(self.args if binding is None else [binding[arg] for arg in self.args]))


@functools.lru_cache(maxsize=4096)
def literal(text: str) -> Literal:
    match = _LITERAL.fullmatch(text)
    if match is None:
        raise WorldError(f"{shown(text)} is not a fact or a call. Write name, name(a, b) or not name(a).")
    return Literal(not match[1], match[2], tuple(re.findall(r"\w+", match[3] or "")))
