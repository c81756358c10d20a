"""The best assignment of milestones to turns that respects their order, kept up to date turn by turn.

An episode's row of `matching` starts with each milestone's present similarity. Then, for each set of milestones that
holds all its own parents, comes the best total with which that set can be matched to the turns so far.
"""

import numpy as np

from ope.arrays import Floats
from sim.kernel.chance import inner
from sim.kernel.layout import Record, Tables
from sim.kernel.rules import unmet


@inner
def match_milestones(tables: Tables, episode: Record, matching: Floats, row: int, changed: np.uint64) -> None:
    task = tables.tasks[episode.task]
    if episode.turn > 0 and not changed & task.milestone_bits:
        return
    count, stirred, total = task.milestones_end - task.milestones, np.uint64(0), 0.0
    for k in range(count):  # parents first, so that one pass can match a parent and its child to the same turn
        milestone, similarity = tables.milestones[task.milestones + k], 0.0
        for j in range(milestone.matches, milestone.matches_end):
            if not unmet(episode.state, tables.matches[j].on, tables.matches[j].off):
                similarity = max(similarity, tables.matches[j].similarity)
        if similarity > matching[row, k]:
            stirred |= milestone.part
        matching[row, k] = similarity
        if stirred & milestone.part:  # if not, whatever could be matched now could be matched as well a turn ago
            for j in range(milestone.links, milestone.links_end):
                link = tables.links[j]
                matching[row, link.target] = max(matching[row, link.target], matching[row, link.source] + similarity)
        total += matching[row, milestone.total]
    episode.score = total / count if count else 1.0
