"""A milestone DAG as the sets of milestones that can be matched first, and the links that add one to a set."""

import functools
import itertools
import math
from typing import NamedTuple

from sim.errors import WorldError

MAX_SETS = 4096


class Lattice(NamedTuple):
    """Columns are those of an episode's `matching`; the first few hold the milestones' similarities."""

    columns: dict[int, int]  # of each set, written as bits
    parts: tuple[int, ...]  # by milestone: all those connected with it
    lineages: tuple[int, ...]  # by milestone: itself and its ancestors
    links: tuple[list[tuple[int, int]], ...]  # by milestone: the columns of each set without it, and with it

    @property
    def width(self) -> int:
        return len(self.parts) + len(self.columns)

    def total(self, milestone: int) -> int:
        """Its part's column if it is the part's last, and else that of the empty set, which stays 0."""
        part = self.parts[milestone]
        return self.columns[part if part.bit_length() == milestone + 1 else 0]


@functools.lru_cache(maxsize=256)
def lattice(parents: tuple[int, ...]) -> Lattice:
    """`parents` has each milestone's as bits, and they come before it. Unconnected parts are matched apart."""
    count = len(parents)
    lineages: list[int] = []
    sets: dict[int, list[int]] = {}  # by part
    for k, its_parents in enumerate(parents):
        lineages.append(functools.reduce(int.__or__, [lineages[j] for j in range(k) if its_parents >> j & 1], 1 << k))
        joined = [part for part in sets if part & its_parents]
        if math.prod(len(sets[part]) for part in joined) + sum(map(len, sets.values())) > MAX_SETS:
            raise WorldError(
                f"its milestones can be part done in over {MAX_SETS:,} ways. Order more of them with `after`."
            )
        before = [sum(pieces) for pieces in itertools.product(*map(sets.pop, joined))]
        sets[sum(joined) | 1 << k] = before + [each | 1 << k for each in before if _extends(each, k, parents)]
    every = dict.fromkeys([0, *itertools.chain.from_iterable(sets.values())])
    columns = {each: count + k for k, each in enumerate(every)}
    parts = tuple(next(part for part in sets if part >> k & 1) for k in range(count))
    links = tuple(
        [(columns[each], columns[each | 1 << k]) for each in sets[part] if _extends(each, k, parents)]
        for k, part in enumerate(parts)
    )
    return Lattice(columns, parts, tuple(lineages), links)


def _extends(done: int, milestone: int, parents: tuple[int, ...]) -> bool:
    return not done >> milestone & 1 and not parents[milestone] & ~done
