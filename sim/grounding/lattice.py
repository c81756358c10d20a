"""A milestone DAG as the sets of milestones that can be matched first, and the links that add one to a set."""

import functools
from typing import NamedTuple

from sim.errors import WorldError

MAX_SETS = 4096


class Lattice(NamedTuple):
    """Columns are those of an episode's `matching`; the first few hold the milestones' similarities."""

    links: tuple[tuple[int, int, int, bool], ...]  # source column, target column, milestone, whether it ends a part
    columns: dict[int, int]  # of each set, written as bits
    lineages: tuple[int, ...]  # each milestone with its ancestors
    width: int


@functools.lru_cache(maxsize=256)
def lattice(parents: tuple[int, ...]) -> Lattice:
    """`parents` has each milestone's as bits, and they come before it. Unconnected parts are matched apart."""
    count = len(parents)
    lineages: list[int] = []
    parts: list[int] = []
    for k, its_parents in enumerate(parents):
        lineages.append(functools.reduce(int.__or__, [lineages[j] for j in range(k) if its_parents >> j & 1], 1 << k))
        joined = [part for part in parts if part & its_parents]
        parts = [part for part in parts if part not in joined] + [sum(joined) | 1 << k]
    columns, links = {0: count}, []
    for part in parts:
        sets = [0]
        for k in (k for k in range(count) if part >> k & 1):
            sets += [each | 1 << k for each in sets if not parents[k] & ~each]
            if len(columns) + len(sets) > MAX_SETS:
                raise WorldError(
                    f"its milestones can be part done in over {MAX_SETS:,} ways. Order more of them with `after`."
                )
        columns |= {each: count + len(columns) + k for k, each in enumerate(sets[1:])}
        # Parents first, so that one pass can match a parent and its child to the same turn.
        steps = [(each, k) for k in range(count) for each in sets if part >> k & 1 and _extends(each, k, parents)]
        links += [(columns[each], columns[each | 1 << k], k, (each, k) == steps[-1]) for each, k in steps]
    return Lattice(tuple(links), columns, tuple(lineages), count + len(columns))


def _extends(done: int, milestone: int, parents: tuple[int, ...]) -> bool:
    return not done >> milestone & 1 and not parents[milestone] & ~done
