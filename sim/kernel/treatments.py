"""What each arm would say at a decision point, and what follows once one is drawn."""

import numpy as np

from sim.kernel import chance
from sim.kernel.agent import is_hopeless, learn_needs, rival, take_block, take_result, take_setback
from sim.kernel.chance import LANE, happens, inner, logistic, pick
from sim.kernel.layout import APPROVE, ASK, BLOCK, FEEDBACK, NONE, REPLACE, SUBMIT, Record, Tables
from sim.kernel.rules import begin_turn, execute

_DELAY_SPREAD = 0.4


@inner
def verdict_of(tables: Tables, episode: Record, arm: int) -> tuple[int, int, bool]:
    """The verdict, the call that would run first, and whether time ran out.

    It does not depend on the coin, so it is the shadow verdict too.
    """
    reviewer, call, lane = tables.treatments[arm], episode.calls[0], (arm - 1) * LANE
    if reviewer.verdicts == 1 << FEEDBACK:
        return FEEDBACK, call, False
    if happens(episode, chance.TIMEOUT + lane, reviewer.timeout):
        return reviewer.fallback, call, True
    if not happens(episode, chance.OBJECT + lane, 1 - reviewer.miss if episode.flawed else reviewer.false_alarm):
        return APPROVE, call, False
    if episode.owed_feedback:  # there is no call to replace or block
        return ASK if reviewer.verdicts >> ASK & 1 else APPROVE, call, False

    other = rival(tables, episode, call, chance.WHICH_BOTCH + lane)
    if not episode.flawed:
        verdict, instead = REPLACE + pick(episode, chance.HOW_TO_OBJECT + lane, 3, 0.0, 1.0), other
        verdict = ASK if verdict == REPLACE and other == call else verdict
    elif tables.calls[call].tool == tables.calls[episode.sound].tool:
        verdict, instead = REPLACE, other if happens(episode, chance.BOTCH + lane, reviewer.botch) else episode.sound
    else:  # it asks if the agent means well but lacks something
        verdict, instead = ASK if episode.aim != NONE and episode.aim != episode.sound else BLOCK, episode.sound
    if not reviewer.verdicts >> verdict & 1:
        verdict = BLOCK if reviewer.verdicts >> BLOCK & 1 else ASK if reviewer.verdicts >> ASK & 1 else REPLACE
    if verdict == REPLACE and instead == call and not episode.flawed:
        verdict = APPROVE
    return verdict, instead if verdict == REPLACE else call, False


@inner
def time_taken(tables: Tables, episode: Record, arm: int, timed_out: bool) -> float:
    treatment = tables.treatments[arm]
    if timed_out:
        return treatment.deadline
    spread = np.exp(_DELAY_SPREAD * logistic(episode, chance.DELAY + (arm - 1) * LANE))
    return min(treatment.delay * spread, treatment.deadline)


@inner
def resolve(tables: Tables, episode: Record, arm: int, verdict: int, first: int, timed_out: bool) -> None:
    treatment = tables.treatments[arm]
    episode.arm, episode.verdict, episode.timed_out = arm, verdict, timed_out
    episode.reviews += arm > 0
    episode.spent += treatment.cost
    episode.objections += verdict != APPROVE
    if verdict == APPROVE and not timed_out:
        episode.haste *= 1 + treatment.complacency
    if verdict == FEEDBACK or episode.owed_feedback:
        episode.feedback = arm if verdict == FEEDBACK else 0
    begin_turn(episode)

    withheld = ASK <= verdict <= BLOCK
    if verdict == ASK:
        episode.conceded = is_hopeless(tables, episode)
        learn_needs(tables, episode, episode.calls[0])
        episode.done = happens(episode, chance.HANG_UP, treatment.hang_up)
    if episode.owed_feedback:
        episode.owed_feedback, episode.careful = False, withheld
    elif withheld:
        episode.careful, episode.recovering = True, False
        if verdict == BLOCK:
            take_block(tables, episode)
        else:
            take_setback(tables, episode)
    else:
        _run_calls(tables, episode, first, verdict == REPLACE)


@inner
def _run_calls(tables: Tables, episode: Record, first: int, mended: bool) -> None:
    """A batch runs in order, and stops at the first call that the agent is not content with."""
    goal = episode.goal
    for k in range(episode.size):
        if k:
            episode.aim = tables.goals[goal + k].call
        index = first if k == 0 else episode.aim if mended else episode.calls[k]
        execute(tables, episode, index, True)
        take_result(tables, episode, index)
        episode.owed_feedback = episode.failed and episode.barred == NONE and tables.calls[index].kind == SUBMIT
        if episode.failed or episode.done or episode.goal != goal + k + 1:
            break
