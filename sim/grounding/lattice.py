"""The states and transitions of the dynamic program in `sim.kernel.milestones`.

A state is a set of milestones that contains all its members' parents, written as a bit mask. A transition, or *link*,
adds one milestone to a set. Each connected component of the milestone graph gets its own sets, so that their numbers
add up and do not multiply.
"""

import itertools
import math
from typing import NamedTuple

from sim.errors import WorldError

MAX_SETS = 4096


class Lattice(NamedTuple):
    """The layout of an episode's row of `matching`, whose first columns hold the milestones' similarities."""

    columns: dict[int, int]  # the column of each set
    components: tuple[int, ...]  # for each milestone, the set of those that are connected to it
    links: tuple[list[tuple[int, int]], ...]  # for each milestone, the columns of each set before and after adding it

    def total_column(self, milestone: int) -> int:
        """Return the column that this milestone adds to the score.

        A component is counted once, by its last milestone. The others get the column of the empty set, which stays 0.
        """
        component = self.components[milestone]
        return self.columns[component if component.bit_length() == milestone + 1 else 0]


def build_lattice(parents: tuple[int, ...]) -> Lattice:
    """Return the lattice of milestones that are in topological order. `parents` has each one's parents as a mask."""
    count = len(parents)
    sets: dict[int, list[int]] = {}  # the sets of each component found so far
    for k, its_parents in enumerate(parents):
        joined = [component for component in sets if component & its_parents]  # this milestone merges them into one
        if math.prod(len(sets[component]) for component in joined) + sum(map(len, sets.values())) > MAX_SETS:
            raise WorldError(
                f"its milestones can be partly done in over {MAX_SETS:,} ways. Order more of them with `after`."
            )
        before = [sum(pieces) for pieces in itertools.product(*map(sets.pop, joined))]
        sets[sum(joined) | 1 << k] = before + [each | 1 << k for each in before if _can_add(each, k, parents)]
    every = dict.fromkeys([0, *itertools.chain.from_iterable(sets.values())])
    columns = {each: column for column, each in enumerate(every, start=count)}
    components = tuple(next(component for component in sets if component >> k & 1) for k in range(count))
    links = tuple(
        [(columns[each], columns[each | 1 << k]) for each in sets[component] if _can_add(each, k, parents)]
        for k, component in enumerate(components)
    )
    return Lattice(columns, components, links)


def _can_add(done: int, milestone: int, parents: tuple[int, ...]) -> bool:
    """Return whether the set `done` lacks the milestone but has all its parents."""
    return not done >> milestone & 1 and not parents[milestone] & ~done
