"""A decision point as a router sees it: its kind, its features, and whether a coin is flipped there."""

import numpy as np

from sim.kernel import chance, layout
from sim.kernel.agent import is_hopeless, propose
from sim.kernel.chance import LOGISTIC_SCALE, happens, inner, logistic
from sim.kernel.layout import MESSAGE, RISK_SCALE, WRITE, Program, Record, Tables
from sim.kernel.rules import unmet

_RISK_OF_A_READ, _RISK_OF_A_WRITE = -1.5, -0.7  # log odds, for a sound call


@inner
def offer(tables: Tables, episode: Record) -> None:
    """Open the next turn. It pauses for a decision unless it is a message."""
    episode.offered = True
    if episode.owed_feedback:
        episode.size, episode.calls[0] = 1, episode.last_call
        episode.flawed = is_hopeless(tables, episode)
    else:
        propose(tables, episode)
        episode.flawed = episode.calls[0] != episode.sound
        for k in range(1, episode.size):
            episode.flawed = episode.flawed or episode.calls[k] != tables.goals[episode.goal + k].call
    call, features = tables.calls[episode.calls[0]], episode.features
    speaks = call.kind == MESSAGE
    episode.pauses, episode.eligible = not speaks or episode.turn == 0, False  # so that every episode has a row
    if not episode.pauses:
        return
    if not episode.owed_feedback:
        episode.repeats = episode.repeats + 1 if episode.calls[0] == episode.last_call else 0
    point = layout.FAILED_SUBMISSION if episode.owed_feedback else _kind_of_point(tables, episode)
    features[layout.STEP], features[layout.TOOL], features[layout.POINT] = episode.step, call.tool, point
    features[layout.WRITES], features[layout.CALLS] = call.kind == WRITE, episode.size
    features[layout.RISK] = 0 if speaks else _risk(tables, episode, call.kind == WRITE)
    features[layout.ERRORS], features[layout.REPEATS] = episode.errors, episode.repeats
    features[layout.OBJECTIONS] = episode.objections
    task = tables.tasks[episode.task]
    for k in range(tables.settings[0].n_observed):
        features[layout.OBSERVED + k] = task.observed_always[k] + _count_bits(episode.state & task.observed[k])
    episode.eligible = not speaks and point != layout.BARRIER and leaf_of(tables.eligibility, episode) == 1


@inner
def leaf_of(program: Program, episode: Record) -> int:
    at = program.nodes[0].yes
    while at >= 0:
        node = program.nodes[at]
        answer = node.answers + episode.features[node.feature] + node.stride * episode.features[node.other]
        at = node.yes if program.answers[answer] else node.no
    return ~at


@inner
def _kind_of_point(tables: Tables, episode: Record) -> int:
    point = layout.RECOVERY if episode.recovering else layout.BATCH if episode.size > 1 else layout.CALL_POINT
    if tables.calls[episode.calls[0]].tool == episode.failed_tool and episode.streak >= tables.settings[0].retry_limit:
        point = layout.RETRY_LIMIT
    for k in range(episode.size):
        call = tables.calls[episode.calls[k]]
        for j in range(call.guards, call.guards_end):
            if tables.guards[j].kind > point and not unmet(episode.state, tables.guards[j].on, tables.guards[j].off):
                point = tables.guards[j].kind
    return point


@inner
def _risk(tables: Tables, episode: Record, writes: bool) -> int:
    """A cheap monitor's noisy score, in thousandths."""
    settings = tables.settings[0]
    odds, signal = _RISK_OF_A_WRITE if writes else _RISK_OF_A_READ, settings.monitor_skill * episode.flawed
    if settings.risk_levels == 0:
        return int(RISK_SCALE / (1 + np.exp(-(odds + (signal + logistic(episode, chance.MONITOR))))) + 0.5)
    # The middle of the equal bin that the score falls in, found by yes-or-no draws so that it can be scripted.
    level, reached = 0, 1.0
    for edge in range(1, settings.risk_levels):
        above = 1 / (1 + np.exp((np.log(edge / (settings.risk_levels - edge)) - odds - signal) / LOGISTIC_SCALE))
        if not happens(episode, chance.MONITOR + edge * chance.LANE, above / reached):
            break
        level, reached = edge, above
    return int(RISK_SCALE * (level + 0.5) / settings.risk_levels + 0.5)


@inner
def _count_bits(bits: np.uint64) -> int:
    count = 0
    while bits:
        bits &= bits - np.uint64(1)
        count += 1
    return count
