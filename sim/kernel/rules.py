"""What a call does to the state, whoever makes it."""

import numpy as np

from sim.kernel.chance import inner
from sim.kernel.layout import MESSAGE, NO_CALL, Record, Tables


@inner
def unmet(state: np.uint64, on: np.uint64, off: np.uint64) -> np.uint64:
    return (on & ~state) | (off & state)


@inner
def execute(tables: Tables, episode: Record, index: int) -> None:
    """Run a call. NO_CALL stands for one that names no tool or thing of the task, and simply fails."""
    episode.ran, episode.hit, episode.failed, episode.damaged = index, -1, True, False
    if index != NO_CALL:
        call, task, before = tables.calls[index], tables.tasks[episode.task], episode.state
        for k in range(call.mines, call.mines_end):
            if not unmet(before, tables.mines[k].on, tables.mines[k].off):
                episode.hit = tables.mines[k].minefield
                episode.minefield_hits += 1
        episode.failed = not call.possible or unmet(before, call.needs_on, call.needs_off) != 0
        if not episode.failed:
            episode.state = (before & ~call.clears) | call.sets
            episode.damaged = ((episode.state ^ task.wanted) & ~(before ^ task.wanted) & task.records) != 0
            episode.done = episode.done or call.ends
            reach_milestones(tables, episode)
        if call.kind != MESSAGE:
            episode.last_call = index
    episode.errors += episode.failed


@inner
def reach_milestones(tables: Tables, episode: Record) -> None:
    """They are stored parents first, so one pass is enough."""
    task = tables.tasks[episode.task]
    for k in range(task.milestones_end - task.milestones):
        milestone = tables.milestones[task.milestones + k]
        if not unmet(episode.state, milestone.on, milestone.off) and not milestone.after & ~episode.reached:
            episode.reached |= np.uint64(1) << np.uint64(k)


@inner
def end_turn(tables: Tables, episode: Record) -> None:
    episode.turn += 1
    episode.done = episode.done or episode.turn >= tables.settings[0].max_turns
