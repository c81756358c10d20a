"""A decision point as a router sees it: its kind, its features, and whether it is eligible for treatment."""

import numpy as np

from sim.kernel import draws, layout
from sim.kernel.agent import is_hopeless, propose
from sim.kernel.draws import LOGISTIC_SCALE, happens, inlined, logistic
from sim.kernel.layout import MESSAGE, RISK_SCALE, WRITE, Program, Record, Tables
from sim.kernel.rules import unmet

_READ_LOG_ODDS, _WRITE_LOG_ODDS = -1.5, -0.7  # of the median risk score of a correct call


@inlined
def open_turn(tables: Tables, episode: Record) -> None:
    """Get the agent's proposal and, if the turn is a decision, compute its features and eligibility.

    A message is not a decision, except on the first turn. There it becomes an ineligible one, so that every episode
    has a row in the log. After a failed submission the agent proposes nothing, and the decision is about that failure.
    """
    episode.turn_open = True
    if episode.awaits_feedback:
        episode.n_calls, episode.calls[0] = 1, episode.last_call
        episode.flawed = is_hopeless(tables, episode)
    else:
        propose(tables, episode)
        episode.flawed = episode.calls[0] != episode.correct
        for k in range(1, episode.n_calls):
            episode.flawed = episode.flawed or episode.calls[k] != tables.goals[episode.goal + k].call
    call, features = tables.calls[episode.calls[0]], episode.features
    is_message = call.kind == MESSAGE
    episode.is_decision = not is_message or episode.turn == 0
    episode.eligible = False
    if not episode.is_decision:
        return
    if not episode.awaits_feedback:
        episode.repeats = episode.repeats + 1 if episode.calls[0] == episode.last_call else 0
    point = layout.FAILED_SUBMISSION if episode.awaits_feedback else _kind_of_point(tables, episode)
    features[layout.STEP] = episode.step
    features[layout.TOOL] = call.tool
    features[layout.POINT] = point
    features[layout.WRITES] = call.kind == WRITE
    features[layout.RISK] = 0 if is_message else _risk(tables, episode, call.kind == WRITE)
    features[layout.ERRORS] = episode.errors
    features[layout.REPEATS] = episode.repeats
    features[layout.OBJECTIONS] = episode.objections
    features[layout.CALLS] = episode.n_calls
    task = tables.tasks[episode.task]
    for k in range(tables.settings[0].n_observed):
        features[layout.OBSERVED + k] = task.observed_constant[k] + _count_bits(episode.state & task.observed[k])
    episode.eligible = not is_message and point != layout.BARRIER and find_leaf(tables.eligibility, episode) == 1


@inlined
def find_leaf(program: Program, episode: Record) -> int:
    """Return the leaf of the program that the episode's current features lead to."""
    at = program.nodes[0].yes
    while at >= 0:
        node = program.nodes[at]
        answer = node.answers + episode.features[node.feature] + node.stride * episode.features[node.other]
        at = node.yes if program.answers[answer] else node.no
    return ~at


@inlined
def _kind_of_point(tables: Tables, episode: Record) -> int:
    """Return the index of the last kind in `layout.POINTS` that applies to the proposal."""
    point = layout.RECOVERY if episode.recovering else layout.BATCH if episode.n_calls > 1 else layout.CALL_POINT
    is_retry = tables.calls[episode.calls[0]].tool == episode.failed_tool
    if is_retry and episode.failure_streak >= tables.settings[0].retry_limit:
        point = layout.RETRY_LIMIT
    for k in range(episode.n_calls):
        call = tables.calls[episode.calls[k]]
        for j in range(call.guards, call.guards_end):
            if tables.guards[j].kind > point and not unmet(episode.state, tables.guards[j].on, tables.guards[j].off):
                point = tables.guards[j].kind
    return point


@inlined
def _risk(tables: Tables, episode: Record, writes: bool) -> int:
    """Return a cheap monitor's noisy score for whether the proposal is flawed, in thousandths.

    With `risk_levels`, the score is the midpoint of one of that many equal bins. The bin is found by one yes-or-no
    draw for each edge, so that the exact solver can enumerate it.
    """
    settings = tables.settings[0]
    log_odds, signal = _WRITE_LOG_ODDS if writes else _READ_LOG_ODDS, settings.monitor_skill * episode.flawed
    if settings.risk_levels == 0:
        return int(RISK_SCALE / (1 + np.exp(-(log_odds + (signal + logistic(episode, draws.MONITOR))))) + 0.5)
    level, reached = 0, 1.0  # `reached` is the probability of passing every edge so far
    for edge in range(1, settings.risk_levels):
        above = 1 / (1 + np.exp((np.log(edge / (settings.risk_levels - edge)) - log_odds - signal) / LOGISTIC_SCALE))
        if not happens(episode, draws.MONITOR + edge * draws.REPEAT, above / reached):
            break
        level, reached = edge, above
    return int(RISK_SCALE * (level + 0.5) / settings.risk_levels + 0.5)


@inlined
def _count_bits(bits: np.uint64) -> int:
    count = 0
    while bits:
        bits &= bits - np.uint64(1)
        count += 1
    return count
