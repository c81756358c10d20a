"""A session-level A/B test, logged with its one coin repeated on every row."""

from dataclasses import replace

import numpy as np

from ope.diagnostics import Code, Diagnostic
from ope.log.model import Log

_IMPLAUSIBLE = 1e-9


def with_one_coin_if_so(log: Log) -> Log:
    """If no episode ever changes its arm or its odds, and chance cannot explain that, keep only its first coin."""
    rows = np.flatnonzero(log.randomized)
    repeats = np.diff(log.episode_of_row[rows]) == 0
    later, earlier = rows[1:][repeats], rows[:-1][repeats]
    chance = log.drawn_propensity
    if (log.arm[later] != log.arm[earlier]).any() or (chance[later] != chance[earlier]).any():
        return log
    # Even the likeliest arm, drawn afresh each time, would have to be an implausible run.
    if np.log(np.nanmax(log.propensity[later], axis=1)).sum() > np.log(_IMPLAUSIBLE):
        return log
    eligible, propensity = log.eligible.copy(), log.propensity.copy()
    eligible[later], propensity[later] = False, np.eye(log.n_arms)[0]
    concern = Diagnostic(
        Code.SESSION_LEVEL_TEST,
        f"{log.source}: no episode ever changes its arm, so this is read as a session-level A/B test. The coin is "
        "that of each episode's first randomized row, a policy decides there for the whole episode, and shadow "
        "verdicts are not used. To say so yourself, make the later rows ineligible.",
    )
    table = log.rows.assign(eligible=eligible, assigned=log.rows["assigned"] * ~np.isin(log.rows.index, later))
    # One approval says nothing of the reviews that the rest of the session brings.
    table = table.drop(columns=log.family("shadow_verdict"))
    return replace(log, rows=table, propensity=propensity, concerns=(*log.concerns, concern))
