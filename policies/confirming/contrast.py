"""The comparison of a policy with one rival, and the verdict that follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ope.arrays import Floats, Ints
from ope.diagnostics import Code, Diagnostic, is_trusted
from ope.inference.clusters import Clusters, cluster_diagnostics
from ope.inference.estimate import Estimate
from ope.inference.small_sample import OutcomeWeights, allow_for_unseen_event
from ope.log.outcomes import Outcome

_MIN_EPISODES = 20  # for each policy, when policies are run directly


@dataclass(frozen=True)
class Contrast:
    """A policy's estimated differences from one rival. Every gain keeps the sign of its own outcome."""

    outcome: Outcome
    episodes: int
    value: float
    rival_value: float
    reviews: float
    extra_reviews: float
    gain: Estimate
    net_gain: Estimate  # the gain, moved in the outcome's bad direction by the cost of the extra reviews
    guards: Mapping[Outcome, Estimate]  # gains in the outcomes that must not get worse
    diagnostics: Sequence[Diagnostic]

    def decide(self, level: float, least_gain: float) -> tuple[str, str]:
        """Return the verdict and the reason to stop, which is "" if there is none. Intervals are taken at `level`."""

        def improvement(outcome: Outcome, gain: Estimate) -> list[float]:
            """Return the gain's interval, signed so that higher is better."""
            return sorted(outcome.sign * end for end in gain.interval(level))

        low, high = improvement(self.outcome, self.net_gain)
        if not is_trusted(self.diagnostics):
            return "undecided", ""
        if any(improvement(guard, gain)[1] < 0 for guard, gain in self.guards.items()):
            return "refuted", "harm"
        if low > 0:
            return "confirmed", "success"
        if high < 0:
            return "refuted", "harm" if improvement(self.outcome, self.gain)[1] < 0 else "futility"
        return "undecided", "futility" if high < least_gain else ""

    def row(self, level: float, least_gain: float) -> dict[str, Any]:
        """Return its row of a `Confirmation`."""
        row: dict[str, Any] = {"value": self.value, "rival_value": self.rival_value}
        row |= self.gain.columns("gain", "", level) | {"reviews": self.reviews, "extra_reviews": self.extra_reviews}
        row |= self.net_gain.columns("net_gain", "net_", level)
        for guard, gain in self.guards.items():
            row |= gain.columns(f"{guard.name}_gain", f"{guard.name}_", level)
        row["verdict"], row["stop"] = self.decide(level, least_gain)
        return row | {"episodes": self.episodes, "better": self.outcome.better, "diagnostics": self.diagnostics}


def check_size(episodes: int, clusters: Clusters) -> list[Diagnostic]:
    """Return diagnostics if a policy that was run directly has too few episodes, or too few clusters, to be trusted."""
    message = f"a policy has run fewer than {_MIN_EPISODES} episodes"
    found = [Diagnostic(Code.FEW_EPISODES, message)] if episodes < _MIN_EPISODES else []
    return found + cluster_diagnostics(clusters.by, clusters.count)


def estimate_mean(scores: Floats, cluster: Ints, outcomes: Floats, early: bool) -> Estimate:
    """Return the mean of the scores, with its cluster-robust error.

    At an `early` look, a rare loss may not have occurred yet. The interval then allows for one as large as the range
    of `outcomes`.
    """
    estimate = Estimate.from_scores(scores, cluster)
    if not early:
        return estimate
    jump = (np.ptp(outcomes) or 1.0) / len(scores)
    return allow_for_unseen_event(estimate, OutcomeWeights.of(np.array([1.0, -1.0]), None), 2 * jump)
