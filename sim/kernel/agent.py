"""The simulated agent: it plans backwards from its goals, and errs."""

import numpy as np

from sim.kernel import chance
from sim.kernel.chance import inner, uniform
from sim.kernel.layout import BITS, NO_CALL, WRITE, Record, Tables
from sim.kernel.rules import unmet

_MOST_STRESS = 3
_WORST_RATE = 0.95


@inner
def next_call(tables: Tables, episode: Record, goal: int, waived: np.uint64) -> int:
    """The call to make now: the goal if it is ready, or else the first of its prerequisites that is."""
    index = goal
    for _ in range(BITS):
        call = tables.calls[index]
        on, off = call.needs_on | call.informed_on, call.needs_off | call.informed_off
        lacking, bit, remedy = unmet(episode.state, on, off) & ~waived, 0, NO_CALL
        while lacking and remedy == NO_CALL:
            if lacking & np.uint64(1):
                remedy = tables.achievers[episode.task, bit, int((on >> np.uint64(bit)) & np.uint64(1))]
            lacking, bit = lacking >> np.uint64(1), bit + 1
        if remedy == NO_CALL:
            break
        index = remedy
    return index


@inner
def rival(tables: Tables, index: int, draw: float) -> int:
    """The same call with one argument changed, if it has any other. A near miss is one that could go through."""
    call, share = tables.calls[index], tables.settings[0].near_miss
    first, end = call.rivals, call.rivals_end
    if first < call.near_misses_end < end:
        if draw < share:
            end, draw = call.near_misses_end, draw / share
        else:
            first, draw = call.near_misses_end, (draw - share) / (1 - share)
    return tables.rivals[min(first + int(draw * (end - first)), end - 1)] if end > first else index


@inner
def propose(tables: Tables, episode: Record) -> None:
    """Set `call`, with `aim` (what the agent means by it) and `sound` (what a flawless agent would do)."""
    task, agent = tables.tasks[episode.task], tables.settings[0]
    if episode.goal >= task.goals_end:
        episode.call = episode.aim = episode.sound = task.finish
        return
    goal = tables.goals[episode.goal]
    mood = (1 + agent.rattled * min(episode.errors, _MOST_STRESS)) * (agent.care if episode.careful else 1.0)
    # A hard task is hard mostly in what to write; finding one's way around it is only a little harder.
    stress, write_stress = mood * np.sqrt(task.difficulty), mood * task.difficulty
    episode.sound = next_call(tables, episode, goal.call, np.uint64(0))

    if episode.last_call != NO_CALL and uniform(episode, chance.LOOP) < min(agent.loop * stress, _WORST_RATE):
        episode.call, episode.aim = episode.last_call, NO_CALL
        return
    if episode.step > 0 and uniform(episode, chance.STOP) < agent.stop * stress:
        episode.call = task.give_up if uniform(episode, chance.HOW_TO_STOP) < 0.5 else task.finish
        episode.aim = NO_CALL
        return
    aim = next_call(tables, episode, goal.call, episode.waived)
    if aim != goal.call and uniform(episode, chance.SKIP) < agent.skip * stress:
        waive(tables, episode, aim)
        aim = next_call(tables, episode, goal.call, episode.waived)
    episode.call = episode.aim = aim

    if aim == goal.call and goal.lure != NO_CALL and uniform(episode, chance.LURE) < agent.forbidden * write_stress:
        episode.call = goal.lure
        return
    call = tables.calls[aim]
    slip = agent.wrong_argument * call.confusion * (write_stress if call.kind == WRITE else stress)
    slip += agent.guess if unmet(episode.state, call.informed_on, call.informed_off) else 0.0
    if uniform(episode, chance.SLIP) < min(slip, _WORST_RATE):
        episode.call = rival(tables, aim, uniform(episode, chance.WHICH_SLIP))


@inner
def waive(tables: Tables, episode: Record, index: int) -> None:
    episode.waived |= tables.calls[index].sets | tables.calls[index].clears


@inner
def next_goal(episode: Record) -> None:
    episode.goal += 1
    episode.setbacks = 0


@inner
def aims_at_goal(tables: Tables, episode: Record) -> bool:
    return episode.goal < tables.tasks[episode.task].goals_end and episode.aim == tables.goals[episode.goal].call


@inner
def take_setback(tables: Tables, episode: Record) -> None:
    """After an error or an objection it rechecks what it skipped, and in the end moves on."""
    episode.waived = np.uint64(0)
    episode.setbacks += 1
    if episode.setbacks > tables.settings[0].patience:
        next_goal(episode)


@inner
def take_result(tables: Tables, episode: Record) -> None:
    """It notices errors and reads of the wrong thing, but takes any write that goes through for the right one."""
    episode.careful = False
    if episode.failed:
        take_setback(tables, episode)
    elif aims_at_goal(tables, episode) and (episode.ran == episode.aim or tables.calls[episode.ran].kind == WRITE):
        next_goal(episode)


@inner
def take_block(tables: Tables, episode: Record) -> None:
    if episode.aim == NO_CALL or uniform(episode, chance.DEFER) >= tables.settings[0].deference:
        take_setback(tables, episode)
    elif aims_at_goal(tables, episode):
        next_goal(episode)
    else:
        waive(tables, episode, episode.aim)
