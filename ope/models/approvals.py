"""Tests of the shadow assumption that need a result: do approved reviews change it?"""

import re

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.log.randomization import CLEAR_EVIDENCE, Draws, ranks
from ope.models.shadow import Shadow

# Going back to full weights costs nearly all of a log's precision, so it takes strong evidence.
_ALARM_LEVEL = 0.0005
_PRICED = re.compile(r"(^|_)(costs?|delay|latency|duration|tokens)(_|$)")


def approval_effect(log: Log, like_control: Bools, residual: Floats) -> Estimate:
    """The mean effect of one approved review on a per-row result, given less its prediction."""
    return Estimate.from_scores(*approval_scores(log, like_control, residual))


def approval_scores(log: Log, like_control: Bools, residual: Floats) -> tuple[Floats, Ints]:
    """A score for each approved row, and its episode."""
    scores, episodes = [], []
    for arm in range(1, log.n_arms):
        coin = Draws.of(log, arm, like_control[:, arm] & np.isfinite(residual))
        scores.append((coin.surprise * residual)[coin.rows] / coin.variance[coin.rows])
        episodes.append(log.episode_of_row[coin.rows])
    return np.concatenate(scores), np.concatenate(episodes)


def refuted_by(log: Log, effect: Estimate, result: str) -> Shadow | None:
    """The fallback to full weights, if approved reviews have an effect after all."""
    if not effect.p_value < _ALARM_LEVEL:
        return None
    return Shadow.unused(
        log,
        f"approved reviews change {result} by {effect.value:+.4f} each (se {effect.se:.4f}), "
        "where the shortcut assumes 0.",
    )


def priced_in(log: Log, outcome: str, like_control: Bools) -> Shadow | None:
    """The fallback for an outcome that includes what reviews cost: by declaration, by name, or by its ranks."""
    if outcome in log.changed_by_approval or _PRICED.search(outcome):
        return Shadow.unused(log, f"{outcome} includes the cost or delay of approved reviews.")
    # Such a cost can be too small to see in the mean, and yet plain in the order of results.
    result = "reward" if outcome not in log.rows else outcome
    if result != "reward" and log.rows[result].nunique() <= 2:
        return None
    order = ranks(log.rows[result])
    coins = [Draws.of(log, arm, like_control[:, arm]) for arm in range(1, log.n_arms)]
    if all(coin.evidence(order) < CLEAR_EVIDENCE for coin in coins):
        return None
    where = "the reward of their own row" if result == "reward" else result
    return Shadow.unused(log, f"approved reviews change {where}. If that is their cost, log it apart, as cost_NAME.")
