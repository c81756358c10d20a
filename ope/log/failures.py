"""The diagnostic of reviews that failed, so that the trial's fallback verdict was used in their place."""

from collections import Counter

import numpy as np
import pandas as pd

from ope.arms import Arms
from ope.diagnostics import Code, Diagnostic
from ope.log.model import Log
from ope.tuning import TUNING

STATUS = "post_review"  # the column in which a live trial logs how each review ended
TRIGGER_FAILED = "trigger failed"  # in the column `post_reason`
_SHADOWS = "post_shadow_failures"
_FAILURES = {"error": "raised an error", "timeout": "timed out", "cancelled": "were cancelled"}


def failed_reviews(log: Log) -> list[Diagnostic]:
    """Return the diagnostics of the reviews, the shadow reviews and the triggers that failed."""
    found = review_failures(_statuses(log), log.arms)
    if shadows := int(log.rows.get(_SHADOWS, pd.Series()).astype(float).sum()):
        found.append(Diagnostic(Code.FAILED_REVIEWS, f"{shadows:,} shadow reviews failed, and count as their fallback"))
    if triggers := int((log.rows["post_reason"] == TRIGGER_FAILED).sum()) if "post_reason" in log.rows else 0:
        message = f"the trigger failed on {triggers:,} calls, which no policy could then review"
        found.append(Diagnostic(Code.FAILED_REVIEWS, message))
    return found


def _statuses(log: Log) -> Counter[tuple[int, str]]:
    if STATUS not in log.rows:
        return Counter()
    reviews = pd.DataFrame({"arm": log.arm, "status": log.rows[STATUS].to_numpy()})
    if log.branches:  # Policies that share a call share its review.
        reviews = reviews[~reviews.assign(call=log.branches.first_of_call).duplicated()]
    return Counter(reviews.value_counts().to_dict())


def review_failures(counts: Counter[tuple[int, str]], arms: Arms) -> list[Diagnostic]:
    """Return a diagnostic if any review failed. `counts` has their number, by arm and status.

    A failed review stays in its arm, so estimates remain those of assigning a review. But if many failed, they describe
    the fallback more than the reviewer.
    """
    by_status = {status: np.array([counts[arm, status] for arm in range(len(arms))]) for status in _FAILURES}
    if not (failed := np.sum(list(by_status.values()), axis=0)).any():
        return []
    ended = failed + [counts[arm, "reviewed"] for arm in range(len(arms))]
    by_arm = failed / np.maximum(ended, 1)
    kinds = ", ".join(f"{count:,} {text}" for kind, text in _FAILURES.items() if (count := by_status[kind].sum()))
    message = f"{failed.sum():,} of {ended.sum():,} reviews failed ({kinds})"
    if by_arm.max() <= TUNING.max_failed_reviews:
        return [Diagnostic(Code.FAILED_REVIEWS, f"{message}, and estimates include their fallback verdicts")]
    if len(arms) > 2:
        message += f", as did {by_arm.max():.0%} of those in {arms.label(int(by_arm.argmax()))}"
    message += ", so estimates describe the fallback verdict as well as the reviewer"
    return [
        Diagnostic(Code.MANY_FAILED_REVIEWS, message, remedy="fix the reviewer or its timeout, and log a new phase")
    ]
