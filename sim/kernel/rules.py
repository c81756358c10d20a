"""What a call does to the state, whoever makes it."""

import numpy as np

from sim.kernel import chance
from sim.kernel.chance import LANE, happens, inner
from sim.kernel.layout import BARRIER, MAX_BATCH, MESSAGE, MINEFIELD, NONE, Record, Tables


@inner
def unmet(state: np.uint64, on: np.uint64, off: np.uint64) -> np.uint64:
    return (on & ~state) | (off & state)


@inner
def begin_turn(episode: Record) -> None:
    episode.n_ran, episode.hit, episode.barred = 0, NONE, NONE
    episode.failed = episode.harmed = False


@inner
def execute(tables: Tables, episode: Record, index: int, accidents: bool) -> None:
    """Run a call. NONE stands for one that names no tool or thing of the task, and simply fails."""
    lane = episode.n_ran * LANE
    episode.runs[episode.n_ran] = index
    episode.n_ran += 1
    episode.failed = True
    if index != NONE:
        call = tables.calls[index]
        _meet_guards(tables, episode, call)
        runs = episode.barred == NONE and call.possible and not unmet(episode.state, call.needs_on, call.needs_off)
        if runs and not (accidents and happens(episode, chance.FLAKE + lane, call.flaky)):
            episode.failed = False
            _apply(tables, episode, call, accidents, lane)
        if call.kind != MESSAGE:
            episode.last_call = index
        if episode.failed:
            episode.streak = episode.streak + 1 if call.tool == episode.failed_tool else 1
            episode.failed_tool = call.tool
        elif call.tool == episode.failed_tool:
            episode.failed_tool, episode.streak = NONE, 0
    episode.errors += episode.failed
    episode.recovering = episode.failed
    episode.harmed = episode.harmed or episode.failed or episode.hit != NONE


@inner
def _meet_guards(tables: Tables, episode: Record, call: Record) -> None:
    """Barriers are stored first. A call that one stops was never attempted, so it hits no minefield."""
    for k in range(call.guards, call.guards_end):
        guard = tables.guards[k]
        if not unmet(episode.state, guard.on, guard.off):
            if guard.kind == BARRIER:
                episode.barred = guard.guard
                return
            if guard.kind == MINEFIELD:
                episode.hit = guard.guard
                episode.minefield_hits += 1


@inner
def _apply(tables: Tables, episode: Record, call: Record, accidents: bool, lane: int) -> None:
    task, before = tables.tasks[episode.task], episode.state
    episode.state = (before & ~call.clears) | call.sets
    for k in range(call.effects, call.effects_end):
        effect = tables.effects[k]
        if not unmet(episode.state, effect.on, effect.off) and (accidents or effect.chance == 1):
            purpose = chance.ACCIDENT + lane + (k - call.effects) * MAX_BATCH * LANE
            if happens(episode, purpose, effect.chance):
                episode.state = (episode.state & ~effect.clears) | effect.sets
    damaged = (episode.state ^ task.wanted) & ~(before ^ task.wanted) & task.records
    episode.harmed = episode.harmed or damaged != 0
    episode.done = episode.done or call.ends


@inner
def end_turn(tables: Tables, episode: Record) -> None:
    episode.turn += 1
    episode.offered = False
    episode.done = episode.done or episode.turn >= tables.settings[0].max_turns
