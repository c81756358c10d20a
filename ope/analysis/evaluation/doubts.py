"""The reasons to doubt a policy's row that hold for every estimator."""

import numpy as np

from ope.diagnostics import Code, Diagnostic
from ope.inference.estimate import Estimate
from ope.inference.limits import LEAST_ESS, LEAST_GAIN_ESS
from ope.inference.small_sample import Event

_NOT_CLIPPED = "and is not clipped"


def about_support(
    differs: bool, gain: Estimate, least_ess: float, gain_ess: float, wrong_odds: bool
) -> list[Diagnostic]:
    doubts = []
    if differs and np.isnan(gain.se):
        doubts.append(
            Diagnostic(Code.NO_INTERVAL, "too few episodes tell the policy from the baseline to give an interval")
        )
    elif least_ess < LEAST_ESS:
        doubts.append(
            Diagnostic(
                Code.LOW_ESS,
                f"fewer than {LEAST_ESS} effective episodes follow the policy or the baseline, "
                "so the interval may be too narrow (auto and snmm need no such episodes)",
            )
        )
    elif differs and gain_ess < LEAST_GAIN_ESS:
        doubts.append(
            Diagnostic(
                Code.LOW_GAIN_ESS,
                f"fewer than {LEAST_GAIN_ESS} effective episodes tell the policy from the baseline, "
                "so the interval may be too narrow",
            )
        )
    return (
        doubts
        + [
            Diagnostic(
                Code.PROPENSITY_MISMATCH,
                "the draws do not follow the logged propensities, so the estimate may be biased",
            )
        ]
        * wrong_odds
    )


def about_outcome(
    outcome: str,
    estimator: str,
    value: float,
    outcome_range: tuple[float, float],
    missing_range: tuple[float, float],
    varies: bool,
    event: Event | None,
) -> list[Diagnostic]:
    (worst, best), (low, high), doubts = outcome_range, missing_range, []
    slack = 1e-9 * max(abs(worst), abs(best))
    if value < worst - slack or value > best + slack:
        doubts.append(
            Diagnostic(
                Code.VALUE_OUT_OF_RANGE,
                f"the {estimator} value lies outside the range of the outcome ({worst:g} to {best:g}) {_NOT_CLIPPED}",
            )
        )
    if not varies:
        meaning = "only bounds a rare event" if event else "says nothing"
        doubts.append(
            Diagnostic(
                Code.NO_EVENTS if event else Code.CONSTANT_OUTCOME,
                f"the data show no variation in {outcome}, so the interval {meaning}",
            )
        )
    if low <= slack and high >= -slack and high > low:
        doubts.append(Diagnostic(Code.MISSING_OUTCOME_BIAS, "the missing outcomes could change the sign of the gain"))
    return doubts
