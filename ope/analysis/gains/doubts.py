"""The reasons to doubt a policy's row that hold for every estimator."""

import numpy as np

from ope.inference.estimate import Estimate
from ope.inference.limits import LEAST_ESS, LEAST_GAIN_ESS
from ope.inference.sparse import Event

_BOUNDS_RARE, _NOT_CLIPPED = "only bounds a rare event", "and is not clipped"


def against_the_interval(*notes: str) -> list[str]:
    """An outcome that never varied has an interval for a rare event, and a value past its range is only noise."""
    doubts = dict.fromkeys(doubt for note in notes for doubt in note.split("; "))
    return [doubt for doubt in doubts if doubt and not doubt.endswith((_BOUNDS_RARE, _NOT_CLIPPED))]


def about_support(differs: bool, gain: Estimate, least_ess: float, gain_ess: float, wrong_odds: bool) -> list[str]:
    doubts = []
    if differs and np.isnan(gain.se):
        doubts.append("too few episodes tell the policy from the baseline to give an interval")
    elif least_ess < LEAST_ESS:
        doubts.append(
            f"fewer than {LEAST_ESS} effective episodes follow the policy or the baseline, "
            "so the interval may be too narrow (auto and snmm need no such episodes)"
        )
    elif differs and gain_ess < LEAST_GAIN_ESS:
        doubts.append(
            f"fewer than {LEAST_GAIN_ESS} effective episodes tell the policy from the baseline, "
            "so the interval may be too narrow"
        )
    return doubts + ["the draws do not follow the logged propensities, so the estimate may be biased"] * wrong_odds


def about_outcome(
    outcome: str,
    estimator: str,
    value: float,
    outcome_range: tuple[float, float],
    missing_range: tuple[float, float],
    varies: bool,
    event: Event | None,
) -> list[str]:
    (worst, best), (low, high), doubts = outcome_range, missing_range, []
    slack = 1e-9 * max(abs(worst), abs(best))
    if value < worst - slack or value > best + slack:
        doubts.append(
            f"the {estimator} value lies outside the range of the outcome ({worst:g} to {best:g}) {_NOT_CLIPPED}"
        )
    if not varies:
        meaning = _BOUNDS_RARE if event else "says nothing"
        doubts.append(f"the data show no variation in {outcome}, so the interval {meaning}")
    if low <= slack and high >= -slack and high > low:
        doubts.append("the missing outcomes could change the sign of the gain")
    return doubts
