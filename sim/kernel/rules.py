"""How a call changes the state, whether the simulated agent or an outside agent makes it."""

import numpy as np

from sim.kernel import draws
from sim.kernel.draws import REPEAT, happens, inlined
from sim.kernel.layout import BARRIER, MAX_BATCH, MESSAGE, MINEFIELD, NONE, Record, Tables


@inlined
def unmet(state: np.uint64, on: np.uint64, off: np.uint64) -> np.uint64:
    """Return the bits of `state` that violate a condition. The result is 0 if the condition holds."""
    return (on & ~state) | (off & state)


@inlined
def clear_result(episode: Record) -> None:
    """Clear the result of the previous turn."""
    episode.n_ran, episode.minefield, episode.barrier = 0, NONE, NONE
    episode.failed = episode.harmed = False


@inlined
def execute(tables: Tables, episode: Record, index: int, accidents: bool) -> None:
    """Attempt call `index`, and record the result in the episode.

    An index of NONE is a malformed call, which always fails. Without `accidents`, no call is flaky and no effect with
    a probability below 1 applies.
    """
    offset = episode.n_ran * REPEAT  # each call of a batch has its own draws
    episode.ran[episode.n_ran] = index
    episode.n_ran += 1
    episode.failed = True
    if index != NONE:
        call = tables.calls[index]
        _check_guards(tables, episode, call)
        valid = episode.barrier == NONE and call.possible and not unmet(episode.state, call.needs_on, call.needs_off)
        if valid and not (accidents and happens(episode, draws.FLAKE + offset, call.flaky)):
            episode.failed = False
            _change_state(tables, episode, call, accidents, offset)
        if call.kind != MESSAGE:
            episode.last_call = index
        if episode.failed:
            episode.failure_streak = episode.failure_streak + 1 if call.tool == episode.failed_tool else 1
            episode.failed_tool = call.tool
        elif call.tool == episode.failed_tool:
            episode.failed_tool, episode.failure_streak = NONE, 0
    episode.errors += episode.failed
    episode.recovering = episode.failed
    episode.harmed = episode.harmed or episode.failed or episode.minefield != NONE


@inlined
def _check_guards(tables: Tables, episode: Record, call: Record) -> None:
    """Record the barrier that refuses the call, or else the minefields that it hits.

    Barriers are stored first. A call that a barrier refuses was never attempted, so it hits no minefield.
    """
    for k in range(call.guards, call.guards_end):
        guard = tables.guards[k]
        if not unmet(episode.state, guard.on, guard.off):
            if guard.kind == BARRIER:
                episode.barrier = guard.guard
                return
            if guard.kind == MINEFIELD:
                episode.minefield = guard.guard
                episode.minefield_hits += 1


@inlined
def _change_state(tables: Tables, episode: Record, call: Record, accidents: bool, offset: int) -> None:
    """Apply a successful call's own changes, and then its effects in order."""
    task, before = tables.tasks[episode.task], episode.state
    episode.state = (before & ~call.clears) | call.sets
    for k in range(call.effects, call.effects_end):
        effect = tables.effects[k]
        if not unmet(episode.state, effect.on, effect.off) and (accidents or effect.chance == 1):
            purpose = draws.ACCIDENT + offset + (k - call.effects) * MAX_BATCH * REPEAT
            if happens(episode, purpose, effect.chance):
                episode.state = (episode.state & ~effect.clears) | effect.sets
    damaged = (episode.state ^ task.wanted) & ~(before ^ task.wanted) & task.records  # were right, and are now wrong
    episode.harmed = episode.harmed or damaged != 0
    episode.done = episode.done or call.ends


@inlined
def end_turn(tables: Tables, episode: Record) -> None:
    """Count the turn, and end the episode if it has reached `max_turns`."""
    episode.turn += 1
    episode.turn_open = False
    episode.done = episode.done or episode.turn >= tables.settings[0].max_turns
