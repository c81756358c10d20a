"""The verdict that each treatment gives at a decision point, and what follows from the verdict of the drawn arm."""

import numpy as np

from sim.kernel import draws
from sim.kernel.agent import draw_variant, handle_block, handle_result, handle_setback, is_hopeless, learn_needs
from sim.kernel.draws import REPEAT, happens, inlined, lasting_uniform, logistic, pick
from sim.kernel.layout import APPROVE, ASK, BLOCK, FEEDBACK, NONE, REPLACE, SUBMIT, Record, Tables
from sim.kernel.rules import clear_result, execute

_LOG_DELAY_SD = 0.4


@inlined
def _objection_rate(episode: Record, reviewer: Record) -> float:
    """Return the probability that the reviewer objects to the proposal.

    A fault is identified by the call that should have been made, which stays the same while the agent retries a mistake
    or builds on it. A call that serves no goal, such as an early sign-off, is a fault of its own. All reviewers share
    a fault's draw, so a fault that a sharp reviewer cannot see is hidden from a weaker one too.
    """
    if not episode.flawed:
        return reviewer.false_alarm
    blind = reviewer.miss * reviewer.blind_spots
    fault = episode.calls[0] if episode.intended == NONE else episode.correct
    if blind > 0 and lasting_uniform(episode, fault) < blind:
        return 0.0
    return (1 - reviewer.miss) / (1 - blind)  # so that the overall rate of misses is `miss`


@inlined
def give_verdict(tables: Tables, episode: Record, arm: int) -> tuple[int, int, bool]:
    """Return the treatment's verdict, the call that would run first under it, and whether the treatment timed out.

    The verdict does not depend on which arm is drawn, so it is also the shadow verdict.
    """
    reviewer, call, offset = tables.treatments[arm], episode.calls[0], (arm - 1) * REPEAT
    if reviewer.verdicts == 1 << FEEDBACK:
        return FEEDBACK, call, False
    if happens(episode, draws.TIMEOUT + offset, reviewer.timeout):
        return reviewer.fallback, call, True
    if not happens(episode, draws.OBJECT + offset, _objection_rate(episode, reviewer)):
        return APPROVE, call, False
    if episode.awaits_feedback:  # there is no call to replace or block
        return ASK if reviewer.verdicts >> ASK & 1 else APPROVE, call, False

    guess = draw_variant(tables, episode, call, draws.WHICH_REPLACEMENT + offset)
    if not episode.flawed:  # a false alarm gives any of the three objections
        verdict, instead = REPLACE + pick(episode, draws.HOW_TO_OBJECT + offset, 3, 0.0, 1.0), guess
        verdict = ASK if verdict == REPLACE and guess == call else verdict
    elif tables.calls[call].tool == tables.calls[episode.correct].tool:  # only the arguments are wrong
        verdict, instead = REPLACE, guess if happens(episode, draws.BOTCH + offset, reviewer.botch) else episode.correct
    else:  # the tool is wrong: ask if the agent is pursuing its goal but lacks something, and otherwise block
        verdict = ASK if episode.intended != NONE and episode.intended != episode.correct else BLOCK
        instead = episode.correct
    if not reviewer.verdicts >> verdict & 1:  # this reviewer may not give that verdict
        verdict = BLOCK if reviewer.verdicts >> BLOCK & 1 else ASK if reviewer.verdicts >> ASK & 1 else REPLACE
    if verdict == REPLACE and instead == call and not episode.flawed:
        verdict = APPROVE
    return verdict, instead if verdict == REPLACE else call, False


@inlined
def draw_delay(tables: Tables, episode: Record, arm: int, timed_out: bool) -> float:
    """Return the seconds that the treatment took."""
    treatment = tables.treatments[arm]
    if timed_out:
        return treatment.deadline
    factor = np.exp(_LOG_DELAY_SD * logistic(episode, draws.DELAY + (arm - 1) * REPEAT))
    return min(treatment.delay * factor, treatment.deadline)


@inlined
def apply_verdict(tables: Tables, episode: Record, arm: int, verdict: int, first: int, timed_out: bool) -> None:
    """Carry out a result of `give_verdict`, by running or withholding the calls. Control counts as an approval."""
    treatment = tables.treatments[arm]
    episode.arm, episode.verdict, episode.timed_out = arm, verdict, timed_out
    episode.reviews += arm > 0
    episode.cost += treatment.cost
    episode.objections += verdict != APPROVE
    if episode.first_key and verdict != APPROVE:
        draws.branch_off(episode, arm)
    if verdict == APPROVE and not timed_out and not episode.first_key:  # Branches share an approved call with control.
        episode.error_scale *= 1 + treatment.complacency
    if verdict == FEEDBACK or episode.awaits_feedback:
        episode.feedback = arm if verdict == FEEDBACK else 0
    clear_result(episode)

    withheld = ASK <= verdict <= BLOCK
    if verdict == ASK:  # the user's answer shows whether the goal is impossible, and what the call lacks
        episode.conceded = is_hopeless(tables, episode)
        learn_needs(tables, episode, episode.calls[0])
        episode.done = happens(episode, draws.HANG_UP, treatment.hang_up)
    if episode.awaits_feedback:
        episode.awaits_feedback, episode.careful = False, withheld
    elif withheld:
        episode.careful, episode.recovering = True, False
        if verdict == BLOCK:
            handle_block(tables, episode)
        else:
            handle_setback(tables, episode)
    else:
        _run_calls(tables, episode, first, verdict == REPLACE)


@inlined
def _run_calls(tables: Tables, episode: Record, first: int, replaced: bool) -> None:
    """Run the proposed calls in order, and stop after one that fails or that the agent does not accept as its goal.

    The call `first` takes the place of the first proposal. If `replaced`, the later ones are corrected too.
    """
    goal = episode.goal
    for k in range(episode.n_calls):
        if k:
            episode.intended = tables.goals[goal + k].call
        index = first if k == 0 else episode.intended if replaced else episode.calls[k]
        execute(tables, episode, index, True)
        handle_result(tables, episode, index)
        episode.awaits_feedback = episode.failed and episode.barrier == NONE and tables.calls[index].kind == SUBMIT
        if episode.failed or episode.done or episode.goal != goal + k + 1:
            break
