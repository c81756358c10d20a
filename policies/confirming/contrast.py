"""A policy against one rival, and what that shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ope.arrays import Floats, Ints
from ope.inference.estimate import Estimate
from ope.inference.small_sample import OutcomeWeights, allow_for_unseen_event


@dataclass(frozen=True)
class Contrast:
    episodes: int
    value: float
    rival_value: float
    reviews: float
    extra_reviews: float
    gain: Estimate
    net_gain: Estimate
    guards: Mapping[str, Estimate]  # gains in outcomes that must not fall
    doubt: str = ""  # a reason not to trust the intervals

    def judged(self, level: float, least_gain: float) -> tuple[str, str]:
        """The verdict, and the reason to stop, if there is one."""
        low, high = self.net_gain.interval(level)
        if self.doubt:
            return "undecided", ""
        if any(guard.interval(level)[1] < 0 for guard in self.guards.values()):
            return "refuted", "harm"
        if low > 0:
            return "confirmed", "success"
        if high < 0:
            return "refuted", "harm" if self.gain.interval(level)[1] < 0 else "futility"
        return "undecided", "futility" if high < least_gain else ""

    def row(self, level: float, least_gain: float) -> dict[str, Any]:
        row = {"value": self.value, "rival_value": self.rival_value, **self.gain.columns("gain", "", level)}
        row |= {"reviews": self.reviews, "extra_reviews": self.extra_reviews}
        row |= self.net_gain.columns("net_gain", "net_", level)
        for name, guard in self.guards.items():
            row |= guard.columns(f"{name}_gain", f"{name}_", level)
        verdict, stop = self.judged(level, least_gain)
        return row | {"episodes": self.episodes, "verdict": verdict, "stop": stop, "note": self.doubt}


def mean_difference(scores: Floats, cluster: Ints, outcomes: Floats, early: bool) -> Estimate:
    """At an `early` look, a rare loss may not have come up yet, so the interval allows for one of full size."""
    estimate = Estimate.from_scores(scores, cluster)
    jump = (np.ptp(outcomes) or 1.0) / len(scores)
    return (
        allow_for_unseen_event(estimate, OutcomeWeights.of(np.array([1.0, -1.0]), None), 2 * jump)
        if early
        else estimate
    )
