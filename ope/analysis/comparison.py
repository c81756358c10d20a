"""One policy against the baseline: the figures of its row, and the reasons to doubt them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.scoring import Scorer
from ope.arrays import Floats
from ope.estimators.weighting import effective_sample_size
from ope.inference import UNKNOWN, Clusters, Estimate

# Below these, measured coverage falls short of 95%; see docs/benchmarks.md.
LEAST_ESS, LEAST_GAIN_ESS = 100, 30
_NO_RANGE = (np.nan, np.nan)


@dataclass(frozen=True)
class Comparison:
    policy: Scorer
    base: Scorer | None  # None if the log does not support it
    clusters: Clusters

    @cached_property
    def value(self) -> Estimate:
        estimate = self.clusters.estimate(self.policy.scores)
        return estimate if self.policy.model_based or self.policy.ess > 0 else replace(estimate, se=np.nan)

    def gain(self, cost: float = 0.0) -> Estimate:
        """Less `cost` per extra review. With no episode to tell the two policies apart, there is no interval."""
        if self.base is None:
            return UNKNOWN
        ours, theirs = self.policy, self.base
        estimate = self.clusters.estimate(ours.scores - theirs.scores - cost * (ours.reviews - theirs.reviews))
        unseen = self._differs and (self.gain_ess == 0 or self._least_ess == 0)
        return replace(estimate, se=np.nan) if unseen else estimate

    @cached_property
    def gain_ess(self) -> float:
        """The effective number of episodes that tell the policy from the baseline."""
        return np.nan if self.base is None else effective_sample_size(np.abs(self._lean[self.policy.fit.observed]))

    @cached_property
    def _lean(self) -> Floats:
        """Per episode, how much more it counts for the policy than for the baseline."""
        assert self.base is not None
        if not self.policy.model_based:
            return self.policy.all_weights - self.base.all_weights
        data = self.policy.fit.trajectories
        per_row = data.drawn(self.policy.pooled - self.base.pooled) / data.chance_drawn
        return np.bincount(data.episode_of_row, per_row).astype(float)

    @cached_property
    def _differs(self) -> bool:
        return self.base is not None and not np.array_equal(self.policy.target, self.base.target, equal_nan=True)

    @cached_property
    def _least_ess(self) -> float:
        sides = [side for side in (self.policy, self.base) if side is not None and not side.model_based]
        return min((side.ess for side in sides), default=np.inf)

    def _shadow_range(self) -> tuple[float, float]:
        """The gain's interval, widened by what approvals might do without failing their test."""
        if self.base is None:
            return _NO_RANGE
        effect = self.policy.fit.shadow.approval_effect or self.base.fit.shadow.approval_effect
        if effect is None:
            return _NO_RANGE
        shifts = np.multiply(effect.interval(), self.policy.approved_reviews - self.base.approved_reviews)
        low, high = self.gain().interval()
        return low + float(np.minimum(shifts.min(), 0)), high + float(np.maximum(shifts.max(), 0))

    @cached_property
    def _missing_range(self) -> tuple[float, float]:
        if self.base is None or self.policy.fit.observed.all():
            return _NO_RANGE
        worst, best = self.policy.fit.outcome_range
        endings = [np.where(self._lean > 0, worst, best), np.where(self._lean > 0, best, worst)]
        gains = [self.policy.value_if(ending) - self.base.value_if(ending) for ending in endings]
        return min(gains), max(gains)

    def figures(self) -> dict[str, Any]:
        return {
            **self.value.columns("value", "value_"),
            **self.gain().columns("gain"),
            "ess": self.policy.ess,
            "reviews": float(self.policy.reviews.mean()),
            "max_weight": float(self.policy.weights.max()),
            "gain_ess": self.gain_ess,
            "shadow": self.policy.fit.shadow.used,
            **dict(zip(("shadow_low", "shadow_high"), self._shadow_range(), strict=True)),
            **dict(zip(("missing_low", "missing_high"), self._missing_range, strict=True)),
        }

    def doubts(self) -> list[str]:
        (worst, best), (low, high) = self.policy.fit.outcome_range, self._missing_range
        slack, doubts = 1e-9 * max(abs(worst), abs(best)), []
        if self._differs and np.isnan(self.gain().se):
            doubts.append("too few episodes tell the policy from the baseline to give an interval")
        elif self._least_ess < LEAST_ESS:
            doubts.append(
                f"fewer than {LEAST_ESS} effective episodes follow the policy or the baseline, "
                "so the interval may be too narrow (snmm needs no such episodes)"
            )
        elif self._differs and self.gain_ess < LEAST_GAIN_ESS:
            doubts.append(
                f"fewer than {LEAST_GAIN_ESS} effective episodes tell the policy from the baseline, "
                "so the interval may be too narrow"
            )
        if self.value.value < worst - slack or self.value.value > best + slack:
            doubts.append(
                f"the {self.policy.estimator} value lies outside the range of the outcome ({worst:g} to {best:g}) "
                "and is not clipped"
            )
        if np.ptp(self.policy.fit.totals[self.policy.fit.observed]) == 0:
            doubts.append("the data show no variation in the outcome, so the interval says nothing")
        if self.policy.log.defies_its_odds:
            doubts.append("the draws do not follow the logged propensities, so the estimate may be biased")
        if low <= slack and high >= -slack and high > low:
            doubts.append("the missing outcomes could change the sign of the gain")
        return doubts
