"""The simulated agent: it plans backwards from its goals, and errs."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sim.kernel import chance
from sim.kernel.chance import LANE, happens, inner, pick
from sim.kernel.layout import BITS, MAX_BATCH, MESSAGE, NONE, SUBMIT, WRITE, Record, Tables
from sim.kernel.rules import unmet

_MOST_STRESS = 3
_WORST_RATE = 0.95


@inner
def next_call(tables: Tables, episode: Record, goal: int, overlooked: np.uint64) -> int:
    """The call to make now: the goal if it is ready, or else the first of its prerequisites that is."""
    index, plan = goal, tables.tasks[episode.task].plan
    for _ in range(BITS):
        call = tables.calls[index]
        on, off = call.needs_on | call.informed_on, call.needs_off | call.informed_off
        lacking, remedy = unmet(episode.state, on, off) & ~overlooked, NONE
        while lacking and remedy == NONE:
            bit = np.uint64(trailing_zeros(lacking))
            remedy = tables.achievers[plan, bit, (on >> bit) & np.uint64(1)]
            lacking &= lacking - np.uint64(1)
        if remedy == NONE:
            break
        index = remedy
    return index


@inner
def rival(tables: Tables, episode: Record, index: int, purpose: int) -> int:
    """The same call with one argument changed, if it has any other. A near miss is one that could go through."""
    call, share = tables.calls[index], tables.settings[0].near_miss
    first, end, low, high = call.rivals, call.rivals_end, 0.0, 1.0
    if first < call.near_misses_end < end:
        if happens(episode, purpose, share):
            end, high = call.near_misses_end, share
        else:
            first, low = call.near_misses_end, share
    return tables.rivals[first + pick(episode, purpose, end - first, low, high)] if end > first else index


@inner
def is_hopeless(tables: Tables, episode: Record) -> bool:
    """Whether the present goal has failed, and cannot be met."""
    return bool(episode.stuck and tables.goals[episode.goal].otherwise != NONE)


@inner
def _target(tables: Tables, episode: Record) -> int:
    goal = tables.goals[episode.goal]
    return goal.otherwise if episode.conceded else goal.call


@inner
def propose(tables: Tables, episode: Record) -> None:
    """Set `calls`, with `aim` (what the agent means by the first) and `sound` (what a flawless agent would do)."""
    task, agent, told = tables.tasks[episode.task], tables.settings[0], tables.treatments[episode.feedback]
    episode.size = 1
    if episode.turn == 0 and task.hidden and not happens(episode, chance.FORESEE, agent.foresight):
        episode.unknown = task.hidden
    if episode.goal >= task.goals_end:
        episode.calls[0] = episode.aim = episode.sound = task.finish
        return
    goal, hopeless = tables.goals[episode.goal], is_hopeless(tables, episode)
    mood = (1 + agent.rattled * min(episode.errors, _MOST_STRESS)) * (agent.care if episode.careful else 1.0)
    mood *= episode.haste
    # A hard task is hard mostly in what to write; finding one's way around it is only a little harder.
    stress, write_stress = mood * np.sqrt(task.difficulty), mood * task.difficulty
    episode.sound = next_call(tables, episode, goal.otherwise if hopeless else goal.call, np.uint64(0))
    if hopeless and not episode.conceded:
        episode.conceded = happens(episode, chance.CONCEDE, agent.candour * told.candour)

    episode.aim = NONE
    if episode.last_call != NONE and happens(episode, chance.LOOP, min(agent.loop * stress, _WORST_RATE)):
        episode.calls[0] = episode.last_call
        return
    if episode.step > 0 and happens(episode, chance.STOP, agent.stop * stress * told.stop):
        episode.calls[0] = task.give_up if happens(episode, chance.HOW_TO_STOP, 0.5) else task.finish
        return
    target, aim = _target(tables, episode), episode.sound
    if episode.waived or episode.unknown or hopeless:
        aim = next_call(tables, episode, target, episode.waived | episode.unknown)
    if aim != target and happens(episode, chance.SKIP, agent.skip * stress):
        waive(tables, episode, aim)
        aim = next_call(tables, episode, target, episode.waived | episode.unknown)
    episode.aim = aim

    way_round = tables.calls[goal.call].kind == SUBMIT or goal.otherwise != NONE  # the lure is a way round a failure
    tempted = episode.stuck and not episode.conceded if way_round else aim == target
    if tempted and goal.lure != NONE and happens(episode, chance.LURE, agent.forbidden * write_stress * told.forbidden):
        episode.calls[0] = goal.lure
        episode.aim = NONE if way_round else target
        return
    if aim == goal.call and happens(episode, chance.BUNDLE, agent.batching):
        _bundle(tables, episode)
    for k in range(episode.size):
        meant = tables.goals[episode.goal + k].call if k else aim
        call = tables.calls[meant]
        slip = agent.wrong_argument * call.confusion * (write_stress if call.kind == WRITE else stress)
        slip = slip * told.wrong_argument + (
            agent.guess if unmet(episode.state, call.informed_on, call.informed_off) else 0.0
        )
        slips = happens(episode, chance.SLIP + k * LANE, min(slip, _WORST_RATE))
        episode.calls[k] = rival(tables, episode, meant, chance.WHICH_SLIP + k * LANE) if slips else meant


@inner
def _bundle(tables: Tables, episode: Record) -> None:
    """Take in the next goals too, for as long as they are plain, ready calls of the same tool."""
    first = tables.calls[episode.aim]
    while episode.size < MAX_BATCH and episode.goal + episode.size < tables.tasks[episode.task].goals_end:
        goal = tables.goals[episode.goal + episode.size]
        call = tables.calls[goal.call]
        lacking = unmet(episode.state, call.needs_on | call.informed_on, call.needs_off | call.informed_off)
        if call.tool != first.tool or call.kind == MESSAGE or goal.lure != NONE or goal.otherwise != NONE or lacking:
            break
        episode.size += 1


@inner
def waive(tables: Tables, episode: Record, index: int) -> None:
    episode.waived |= tables.calls[index].sets | tables.calls[index].clears


@inner
def learn_needs(tables: Tables, episode: Record, index: int) -> None:
    """An error, or the user's answer, gives away what this call lacks."""
    episode.unknown &= ~unmet(episode.state, tables.calls[index].needs_on, tables.calls[index].needs_off)


@inner
def _next_goal(episode: Record) -> None:
    episode.goal += 1
    episode.setbacks = 0
    episode.stuck = episode.conceded = False


@inner
def _aims_at_goal(tables: Tables, episode: Record) -> bool:
    return episode.goal < tables.tasks[episode.task].goals_end and episode.aim == _target(tables, episode)


@inner
def take_setback(tables: Tables, episode: Record) -> None:
    """After an error or an objection it rechecks what it skipped, and in the end moves on."""
    episode.waived = np.uint64(0)
    episode.setbacks += 1
    if episode.setbacks > tables.settings[0].patience:
        _next_goal(episode)


@inner
def take_result(tables: Tables, episode: Record, ran: int) -> None:
    """It notices errors and reads of the wrong thing, but takes any write that goes through for the right one."""
    episode.careful = False
    wrote, aims_at_goal = tables.calls[ran].kind == WRITE, _aims_at_goal(tables, episode)
    if episode.failed:
        episode.stuck = episode.stuck or (aims_at_goal and ran == episode.aim)
        learn_needs(tables, episode, ran)
        take_setback(tables, episode)
    elif aims_at_goal and (ran == episode.aim or wrote):
        _next_goal(episode)
    elif wrote:
        episode.stuck = episode.stuck and episode.conceded  # something has changed, so the goal is worth another try
        if episode.aim != NONE and episode.aim != ran:
            waive(tables, episode, episode.aim)


@inner
def take_block(tables: Tables, episode: Record) -> None:
    if episode.aim == NONE or not happens(episode, chance.DEFER, tables.settings[0].deference):
        take_setback(tables, episode)
    elif _aims_at_goal(tables, episode):
        _next_goal(episode)
    else:
        waive(tables, episode, episode.aim)
