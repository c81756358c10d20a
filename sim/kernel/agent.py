"""The simulated agent, which plans backwards from its goals and makes random mistakes.

`propose` chooses the turn's calls. The `handle_` functions update the agent's plan once it has seen what happened.
`sim.Agent` explains the rates, and `layout.EPISODE` explains the fields.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sim.definition.limits import BITS
from sim.kernel import draws
from sim.kernel.draws import REPEAT, happens, inlined, pick
from sim.kernel.layout import MAX_BATCH, MESSAGE, NONE, SUBMIT, WRITE, Record, Tables
from sim.kernel.rules import unmet

_MAX_RATTLING_ERRORS = 3
_MAX_RATE = 0.95


@inlined
def _unmet_prerequisites(episode: Record, call: Record) -> np.uint64:
    """Return the bits of the call's `needs` and `informed_by` that do not hold."""
    return unmet(episode.state, call.needs_on | call.informed_on, call.needs_off | call.informed_off)


@inlined
def next_call(tables: Tables, episode: Record, goal: int, ignored: np.uint64) -> int:
    """Return the call to make next in order to make the call `goal`, overlooking the facts in `ignored`.

    This is backward chaining. While the current call has an unmet prerequisite that some call can bring about, that
    call takes its place.
    """
    index, plan = goal, tables.tasks[episode.task].plan
    for _ in range(BITS):  # bounded, because prerequisites may form a cycle
        call = tables.calls[index]
        lacking, achiever = _unmet_prerequisites(episode, call) & ~ignored, NONE
        while lacking and achiever == NONE:
            bit = np.uint64(trailing_zeros(lacking))
            achiever = tables.achievers[plan, bit, ((call.needs_on | call.informed_on) >> bit) & np.uint64(1)]
            lacking &= lacking - np.uint64(1)  # clears the lowest bit
        if achiever == NONE:
            break
        index = achiever
    return index


@inlined
def draw_variant(tables: Tables, episode: Record, index: int, purpose: int) -> int:
    """Return a random call that differs from call `index` in one argument, or `index` if there is none."""
    call, share = tables.calls[index], tables.settings[0].near_miss
    first, end, low, high = call.variants, call.variants_end, 0.0, 1.0
    if first < call.near_misses_end < end:  # there are both near misses and variants that are sure to fail
        if happens(episode, purpose, share):
            end, high = call.near_misses_end, share
        else:
            first, low = call.near_misses_end, share
    return tables.variants[first + pick(episode, purpose, end - first, low, high)] if end > first else index


@inlined
def is_hopeless(tables: Tables, episode: Record) -> bool:
    """Return whether the current goal is impossible and has already failed."""
    return bool(episode.goal_failed and tables.goals[episode.goal].otherwise != NONE)


@inlined
def _target(tables: Tables, episode: Record) -> int:
    """Return the call that the agent is working towards."""
    goal = tables.goals[episode.goal]
    return goal.otherwise if episode.conceded else goal.call


@inlined
def propose(tables: Tables, episode: Record) -> None:
    """Choose this turn's calls, and set the episode's `calls`, `n_calls`, `intended` and `correct`.

    The mistakes are drawn in this order: repeating the last call, stopping early, skipping a prerequisite, making the
    forbidden call, and getting an argument wrong.
    """
    task, agent, feedback = tables.tasks[episode.task], tables.settings[0], tables.treatments[episode.feedback]
    episode.n_calls = 1
    if episode.turn == 0 and task.hidden and not happens(episode, draws.KNOW_HIDDEN, agent.foresight):
        episode.unknown_facts = task.hidden
    if episode.goal >= task.goals_end:
        episode.calls[0] = episode.intended = episode.correct = task.finish
        return
    goal, hopeless = tables.goals[episode.goal], is_hopeless(tables, episode)
    factor = (1 + agent.rattled * min(episode.errors, _MAX_RATTLING_ERRORS)) * (agent.care if episode.careful else 1.0)
    factor *= episode.error_scale * (1 + agent.fatigue * episode.objections)
    # A hard task is hard mostly in what to write, so the other error rates grow more slowly with its difficulty.
    scale, write_scale = factor * np.sqrt(task.difficulty), factor * task.difficulty
    episode.correct = next_call(tables, episode, goal.otherwise if hopeless else goal.call, np.uint64(0))
    if hopeless and not episode.conceded:
        episode.conceded = happens(episode, draws.CONCEDE, agent.candour * feedback.candour)

    episode.intended = NONE
    if episode.last_call != NONE and happens(episode, draws.LOOP, min(agent.loop * scale, _MAX_RATE)):
        episode.calls[0] = episode.last_call
        return
    if episode.step > 0 and happens(episode, draws.STOP, agent.stop * scale * feedback.stop):
        episode.calls[0] = task.give_up if happens(episode, draws.HOW_TO_STOP, 0.5) else task.finish
        return
    target, intended = _target(tables, episode), episode.correct
    if episode.skipped_facts or episode.unknown_facts or hopeless:
        intended = next_call(tables, episode, target, episode.skipped_facts | episode.unknown_facts)
    if intended != target and happens(episode, draws.SKIP, agent.skip * scale):
        _skip(tables, episode, intended)
        intended = next_call(tables, episode, target, episode.skipped_facts | episode.unknown_facts)
    episode.intended = intended

    # The lure of a submission or an impossible goal is a workaround, so it tempts the agent only after a failure.
    is_workaround = tables.calls[goal.call].kind == SUBMIT or goal.otherwise != NONE
    tempted = episode.goal_failed and not episode.conceded if is_workaround else intended == target
    lure_rate = agent.forbidden * write_scale * feedback.forbidden
    if tempted and goal.lure != NONE and happens(episode, draws.LURE, lure_rate):
        episode.calls[0] = goal.lure
        episode.intended = NONE if is_workaround else target
        return
    if intended == goal.call and happens(episode, draws.BATCH, agent.batching):
        _extend_batch(tables, episode)
    for k in range(episode.n_calls):
        index = tables.goals[episode.goal + k].call if k else intended
        call = tables.calls[index]
        rate = agent.wrong_argument * call.confusion * (write_scale if call.kind == WRITE else scale)
        rate *= feedback.wrong_argument
        if unmet(episode.state, call.informed_on, call.informed_off):
            rate += agent.guess
        wrong = happens(episode, draws.WRONG_ARGUMENT + k * REPEAT, min(rate, _MAX_RATE))
        episode.calls[k] = draw_variant(tables, episode, index, draws.WHICH_ARGUMENT + k * REPEAT) if wrong else index


@inlined
def _extend_batch(tables: Tables, episode: Record) -> None:
    """Add the following goals to the batch, while they are ready, use the same tool, and are ordinary goals."""
    first = tables.calls[episode.intended]
    while episode.n_calls < MAX_BATCH and episode.goal + episode.n_calls < tables.tasks[episode.task].goals_end:
        goal = tables.goals[episode.goal + episode.n_calls]
        call = tables.calls[goal.call]
        lacking = _unmet_prerequisites(episode, call)
        if call.tool != first.tool or call.kind == MESSAGE or goal.lure != NONE or goal.otherwise != NONE or lacking:
            break
        episode.n_calls += 1


@inlined
def _skip(tables: Tables, episode: Record, index: int) -> None:
    """Make the agent plan as if call `index` had already been made."""
    episode.skipped_facts |= tables.calls[index].sets | tables.calls[index].clears


@inlined
def learn_needs(tables: Tables, episode: Record, index: int) -> None:
    """Reveal the hidden facts that call `index` lacks, as an error message or the user's answer would."""
    episode.unknown_facts &= ~unmet(episode.state, tables.calls[index].needs_on, tables.calls[index].needs_off)


@inlined
def _next_goal(episode: Record) -> None:
    episode.goal += 1
    episode.setbacks = 0
    episode.goal_failed = episode.conceded = False


@inlined
def _intends_goal(tables: Tables, episode: Record) -> bool:
    """Return whether the intended call is the current goal itself, and not one of its prerequisites."""
    return episode.goal < tables.tasks[episode.task].goals_end and episode.intended == _target(tables, episode)


@inlined
def handle_setback(tables: Tables, episode: Record) -> None:
    """React to an error or a withheld call. The agent rechecks what it skipped, and moves on if out of patience."""
    episode.skipped_facts = np.uint64(0)
    episode.setbacks += 1
    if episode.setbacks > tables.settings[0].patience:
        _next_goal(episode)


@inlined
def handle_result(tables: Tables, episode: Record, ran: int) -> None:
    """React to the result of call `ran`.

    The agent notices errors, and reads of the wrong thing. It assumes that any successful write was the right one.
    """
    episode.careful = False
    wrote, intends_goal = tables.calls[ran].kind == WRITE, _intends_goal(tables, episode)
    if episode.failed:
        episode.goal_failed = episode.goal_failed or (intends_goal and ran == episode.intended)
        learn_needs(tables, episode, ran)
        handle_setback(tables, episode)
    elif intends_goal and (ran == episode.intended or wrote):
        _next_goal(episode)
    elif wrote:
        episode.goal_failed = episode.goal_failed and episode.conceded  # the state changed, so it is worth a retry
        if episode.intended != NONE and episode.intended != ran:
            _skip(tables, episode, episode.intended)


@inlined
def handle_block(tables: Tables, episode: Record) -> None:
    """React to a blocked call. The agent either counts a setback, or defers and drops the goal or prerequisite."""
    if episode.intended == NONE or not happens(episode, draws.DEFER, tables.settings[0].deference):
        handle_setback(tables, episode)
    elif _intends_goal(tables, episode):
        _next_goal(episode)
    else:
        _skip(tables, episode, episode.intended)
