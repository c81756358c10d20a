"""Faults that no single row shows: features learned after the coin, and coins that defy their odds."""

from dataclasses import replace

import numpy as np

from ope.diagnostics import Code, Diagnostic
from ope.errors import shown
from ope.log.model import Log
from ope.log.randomization import CLEAR_EVIDENCE, Draws, leakage_evidence, signals

EVIDENCE_OF_WRONG_ODDS = 4.0
_COPY_CORRELATION = 0.99
_LEAST_EPISODES_FOR_COPY = 30


def screened(log: Log) -> Log:
    coins = {arm: Draws.of(log, arm) for arm in range(1, log.n_arms)}
    concerns = [_wrong_odds(log, arm, coin) for arm, coin in coins.items()]
    propensity_mismatch = any(concerns)
    left_out = {name: reason for name in log.features if (reason := _leak(log, name, list(coins.values())))}
    concerns += [
        Diagnostic(Code.LEAKAGE, f"{log.source}: column {shown(name)} is left out of the features, because {reason}")
        for name, reason in left_out.items()
    ]
    return replace(
        log,
        features=tuple(name for name in log.features if name not in left_out),
        left_out=left_out,
        propensity_mismatch=propensity_mismatch,
        concerns=(*log.concerns, *filter(None, concerns)),
    )


def _wrong_odds(log: Log, arm: int, coin: Draws) -> Diagnostic | None:
    evidence = max(coin.evidence(np.ones(len(coin.rows)), centred=False), coin.evidence(coin.chance))
    if evidence < EVIDENCE_OF_WRONG_ODDS:
        return None
    return Diagnostic(
        Code.PROPENSITY_MISMATCH,
        f"{log.source}: the draws do not follow the logged propensities (arm {arm} was drawn on "
        f"{(log.arm[coin.rows] == arm).mean():.1%} of rows, for a mean propensity of "
        f"{coin.chance[coin.rows].mean():.1%}; low and high propensities are also compared), so estimates may be "
        "biased. Check that no rows were dropped. If the column is the chance of the arm that was drawn, "
        "use --map THEIRS=pscore.",
    )


def _leak(log: Log, name: str, coins: list[Draws]) -> str | None:
    fix = "If it is learned after assignment, name it post_NAME"
    if _copies_an_outcome(log, name):
        return f"it is a copy of an outcome. {fix}."
    for _, signal in signals(log.rows[name]):
        if leakage_evidence(signal, coins, log.offsets) > CLEAR_EVIDENCE:
            return (
                "it predicts the coin on its own row or a later one, which nothing known beforehand can do. "
                f"{fix}; if not, the logged propensities are wrong."
            )
    return None


def _copies_an_outcome(log: Log, name: str) -> bool:
    """A copy does harm even when the effect is too small for it to predict the coin."""
    values = log.by_episode(name)
    if values.dtype != float:
        return False
    for outcome in map(log.outcomes, log.outcome_names):
        known = np.isfinite(outcome) & np.isfinite(values.to_numpy())
        pair = np.stack([outcome[known], values[known]])
        varies = known.sum() >= _LEAST_EPISODES_FOR_COPY and (np.ptp(pair, axis=1) > 0).all()
        if varies and abs(np.corrcoef(pair)[0, 1]) > _COPY_CORRELATION:
            return True
    return False
