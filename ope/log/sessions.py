"""Recognise a session-level A/B test: one draw for each episode, which the log repeats on every row."""

from dataclasses import replace

import numpy as np

from ope.diagnostics import Code, Diagnostic
from ope.log.model import Log

_IMPLAUSIBLE = 1e-9  # the probability below which repeated arms are not put down to coincidence


def collapse_session_level_test(log: Log) -> Log:
    """If the log is a session-level A/B test, return it with only each episode's first draw eligible.

    A log is taken to be such a test if no episode ever changes its arm or its propensity, and independent draws could
    not plausibly have done that. Any other log is returned unchanged.
    """
    if log.regimes is not None:
        return log
    rows = np.flatnonzero(log.randomized)
    repeats = np.diff(log.episode_of_row[rows]) == 0
    later, earlier = rows[1:][repeats], rows[:-1][repeats]
    drawn = log.drawn_propensity
    if (log.arm[later] != log.arm[earlier]).any() or (drawn[later] != drawn[earlier]).any():
        return log
    # This bounds the probability of the repeats from above, by taking the likeliest arm at every draw.
    if np.log(np.nanmax(log.propensity[later], axis=1)).sum() > np.log(_IMPLAUSIBLE):
        return log
    eligible, propensity = log.eligible.copy(), log.propensity.copy()
    eligible[later], propensity[later] = False, np.eye(1, log.n_arms)
    diagnostic = Diagnostic(
        Code.SESSION_LEVEL_TEST,
        f"{log.source}: no episode ever changes its arm, so this is read as a session-level A/B test. Only each "
        "episode's first randomized row counts as a draw, a policy decides there for the whole episode, and shadow "
        "verdicts are not used. To declare this design yourself, make the later rows ineligible.",
    )
    table = log.rows.assign(eligible=eligible, assigned=log.rows["assigned"].mask(log.rows.index.isin(later), 0))
    # An approval of the first call says nothing about the reviews in the rest of the session.
    table = table.drop(columns=log.family("shadow_verdict"))
    return replace(log, rows=table, propensity=propensity, warnings=(*log.warnings, diagnostic))
