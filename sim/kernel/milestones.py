"""The milestone score: the best assignment of milestones to turns that respects their order.

It is a dynamic program that is updated after each turn. An episode's row of `matching` starts with each milestone's
current similarity. A column follows for each set of milestones that contains all its members' parents. That column
holds the best total similarity with which the set can be assigned to the turns so far. `sim.grounding.lattice` lays
these columns out.

A milestone's record has these fields:

- `matches` are the ways to meet it, each with a condition and a similarity.
- `links` lead from the column of a set that lacks it (`source`) to the column of that set with it (`target`).
- `component` is the mask of the milestones that are connected to it. Components are scored independently.
- `total` is the column of its whole component if it is the component's last milestone, and otherwise a column of 0.
"""

import numpy as np

from ope.arrays import Floats
from sim.kernel.draws import inlined
from sim.kernel.layout import Record, Tables
from sim.kernel.rules import unmet


@inlined
def update_milestones(tables: Tables, episode: Record, matching: Floats, row: int, changed: np.uint64) -> None:
    """Update `matching[row]` and `episode.score`, after a turn that flipped the bits in `changed`."""
    task = tables.tasks[episode.task]
    if episode.turn > 0 and not changed & task.milestone_bits:
        return
    count, improved, total = task.milestones_end - task.milestones, np.uint64(0), 0.0
    for k in range(count):  # parents come first, so one pass can assign a parent and its child to the same turn
        milestone, similarity = tables.milestones[task.milestones + k], 0.0
        for j in range(milestone.matches, milestone.matches_end):
            if not unmet(episode.state, tables.matches[j].on, tables.matches[j].off):
                similarity = max(similarity, tables.matches[j].similarity)
        if similarity > matching[row, k]:
            improved |= milestone.component
        matching[row, k] = similarity
        if improved & milestone.component:  # if no similarity rose, the previous turn was at least as good
            for j in range(milestone.links, milestone.links_end):
                link = tables.links[j]
                matching[row, link.target] = max(matching[row, link.target], matching[row, link.source] + similarity)
        total += matching[row, milestone.total]
    episode.score = total / count if count else 1.0
