"""The simulated reviewer, and the cheap monitor whose risk score routers can see."""

import numpy as np

from sim.kernel import chance
from sim.kernel.agent import rival
from sim.kernel.chance import inner, logistic, uniform
from sim.kernel.layout import APPROVE, ASK, BLOCK, REPLACE, WRITE, Record, Tables

_RISK_OF_A_READ, _RISK_OF_A_WRITE = -1.5, -0.7  # log odds, for a sound call
_DELAY_SPREAD = 0.4


@inner
def score_risk(tables: Tables, episode: Record) -> None:
    odds = _RISK_OF_A_WRITE if tables.calls[episode.call].kind == WRITE else _RISK_OF_A_READ
    odds += tables.settings[0].monitor_skill * (episode.call != episode.sound) + logistic(episode, chance.MONITOR)
    episode.risk = np.floor(1000 / (1 + np.exp(-odds)) + 0.5) / 1000


@inner
def form_verdict(tables: Tables, episode: Record) -> None:
    """Settle what a review of this call would say. It is done before the coin, so it is the shadow verdict too."""
    reviewer, flawed = tables.settings[0], episode.call != episode.sound
    episode.verdict, episode.replacement = APPROVE, episode.call
    episode.timed_out = uniform(episode, chance.TIMEOUT) < reviewer.timeout
    if episode.timed_out or uniform(episode, chance.OBJECT) >= (1 - reviewer.miss if flawed else reviewer.false_alarm):
        return
    other = rival(tables, episode.call, uniform(episode, chance.WHICH_BOTCH))
    if not flawed:
        episode.verdict = REPLACE + int(3 * uniform(episode, chance.HOW_TO_OBJECT))
        episode.replacement = other
        if episode.verdict == REPLACE and other == episode.call:
            episode.verdict = ASK
    elif tables.calls[episode.call].tool == tables.calls[episode.sound].tool:
        episode.verdict = REPLACE
        episode.replacement = other if uniform(episode, chance.BOTCH) < reviewer.botch else episode.sound
    elif episode.aim >= 0 and episode.aim != episode.sound:  # a prerequisite was skipped
        episode.verdict = ASK
    else:
        episode.verdict = BLOCK


@inner
def time_taken(tables: Tables, episode: Record) -> float:
    reviewer = tables.settings[0]
    if episode.timed_out:
        return reviewer.deadline
    return min(reviewer.delay * np.exp(_DELAY_SPREAD * logistic(episode, chance.DELAY)), reviewer.deadline)
