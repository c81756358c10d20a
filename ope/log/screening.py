"""Checks for faults that no single row shows: leaking features, and draws that do not follow their propensities."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ope.diagnostics import PROPENSITY_MISMATCH, Code, Diagnostic
from ope.errors import shown
from ope.log.dependence import dependence_warning, find_dependence
from ope.log.model import Log
from ope.log.randomization import Draws, leakage_evidence, signals, treatment_draws
from ope.tuning import TUNING


def screen(log: Log) -> Log:
    """Return the log without its leaking features, and with a diagnostic for each fault that was found."""
    log = find_dependence(_without_undrawn_arms(log))
    mismatches = _propensity_mismatches(log)
    draws = treatment_draws(log)
    left_out = {name: reason for name in log.features if (reason := _leakage_reason(log, name, draws))}
    leaks = [
        Diagnostic(Code.LEAKAGE, f"{log.source}: column {shown(name)} is left out of the features, because {reason}")
        for name, reason in left_out.items()
        if name != log.randomized_by  # it has a warning of its own
    ]
    return replace(
        log,
        features=tuple(name for name in log.features if name not in left_out),
        left_out={**log.left_out, **left_out},
        faults=(*log.faults, PROPENSITY_MISMATCH) if mismatches else log.faults,
        warnings=(*log.warnings, *mismatches, *dependence_warning(log), *leaks),
    )


def _without_undrawn_arms(log: Log) -> Log:
    """Give probability 0 to an arm that is never drawn, if the log has only the probability of the arm that was."""
    undrawn = np.bincount(log.arm[log.eligible], minlength=log.n_arms) == 0
    if not undrawn.any() or not np.isnan(log.propensity[:, undrawn]).any():
        return log
    message = (
        f"{log.source}: arm {int(np.argmax(undrawn))} is never drawn, and pscore does not show that it could have "
        "been, so nothing can be compared with it. Arms are numbered from 0, and arm 0 is the control. If yours start "
        "at 1, subtract 1 from them."
    )
    propensity = np.where(undrawn & np.isnan(log.propensity), 0.0, log.propensity)
    return replace(log, propensity=propensity, warnings=(*log.warnings, Diagnostic(Code.ARM_NEVER_DRAWN, message)))


def _propensity_mismatches(log: Log) -> list[Diagnostic]:
    """Test each treatment's draws against its propensities. With regimes, those are each regime's own."""
    if log.randomized_by is not None:  # the test needs independent draws
        log = log.select(~pd.Series(log.block_of_episode).duplicated().to_numpy())
    log = log.within_regimes()
    found = (_propensity_mismatch(log, arm, draws) for arm, draws in enumerate(treatment_draws(log), start=1))
    return [each for each in found if each]


def _propensity_mismatch(log: Log, arm: int, draws: Draws) -> Diagnostic | None:
    """Return a diagnostic if the arm was drawn too often or too seldom, overall or where its propensity is high."""
    evidence = max(draws.evidence(draws.rows, centred=False), draws.evidence(draws.propensity))
    if evidence < TUNING.propensity_mismatch_z:
        return None
    return Diagnostic(
        Code.PROPENSITY_MISMATCH,
        f"{log.source}: the draws do not follow the logged propensities, so estimates may be biased. Arm {arm} was "
        f"drawn on {(log.arm[draws.rows] == arm).mean():.1%} of rows, and its mean propensity is "
        f"{draws.propensity[draws.rows].mean():.1%}. The test also compares rows with low and high propensities. "
        "Check that no rows were dropped. If the column is the probability of the arm that was drawn, "
        "use --map THEIRS=pscore.",
    )


def _leakage_reason(log: Log, name: str, draws: list[Draws]) -> str | None:
    """Return why a feature cannot have been known before the draw, with the fix, or None if it passes."""
    fix = "If it is learned after assignment, name it post_NAME"
    if _copies_an_outcome(log, name):
        return f"it is a copy of an outcome. {fix}."
    if any(leakage_evidence(signal, draws, log.offsets) > TUNING.leakage_z for _, signal in signals(log.rows[name])):
        return (
            "it predicts the draw on its own row or a later one, which nothing known beforehand can do. "
            f"{fix}; if not, the logged propensities are wrong."
        )
    return None


def _copies_an_outcome(log: Log, name: str) -> bool:
    """Return whether a feature is almost perfectly correlated with an outcome.

    This needs its own test. If reviews have little effect, such a copy does not predict the draws, but still leaks.
    """
    values = log.by_episode(name)
    if values.dtype != float:
        return False
    for outcome in map(log.outcomes, log.outcome_names):
        known = np.isfinite(outcome) & np.isfinite(values.to_numpy())
        pair = np.stack([outcome[known], values[known]])
        testable = known.sum() >= TUNING.min_episodes_for_copy and np.ptp(pair, axis=1).all()
        if testable and abs(np.corrcoef(pair)[0, 1]) > TUNING.outcome_copy_correlation:
            return True
    return False
