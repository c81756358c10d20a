"""One policy against the baseline: the figures of its row, and the reasons to doubt them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.gains.scoring import Scorer
from ope.arrays import Floats
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate, carried_by, effective_count, large_surprise
from ope.inference.limits import LEAST_ESS, LEAST_GAIN_ESS, MISFIT_DOUBT, MISFIT_LEVEL, SAFE_CARRY
from ope.inference.rare import guarded

_NO_RANGE = (np.nan, np.nan)


@dataclass(frozen=True)
class Comparison:
    policy: Scorer
    base: Scorer | None  # None if the log does not support it
    clusters: Clusters

    @cached_property
    def value(self) -> Estimate:
        estimate = self.mean_of(self.policy.scores)
        lean = self.policy.lean[self.policy.fit.observed]
        return guarded(estimate, self.policy.fit.event, [estimate.value], lean, self.clusters.of_episode)

    @cached_property
    def gain(self) -> Estimate:
        return self.net_gain(0.0)

    def net_gain(self, cost: float | Sequence[float]) -> Estimate:
        """Less `cost` per extra review."""
        if self.base is None:
            return UNKNOWN
        ours, theirs = self.policy, self.base
        estimate = self.difference_of(ours.scores - theirs.scores - (ours.spent(cost) - theirs.spent(cost)))
        means = [float(side.scores.mean()) for side in (ours, theirs)]
        return guarded(estimate, ours.fit.event, means, self._lean[ours.fit.observed], self.clusters.of_episode)

    def mean_of(self, scores: Floats) -> Estimate:
        """Of any scores under the policy. If they need episodes that follow it and none does, there is no interval."""
        estimate = self.clusters.estimate(scores)
        return replace(estimate, se=np.nan) if self.policy.needs_followers and self.policy.ess == 0 else estimate

    def difference_of(self, scores: Floats) -> Estimate:
        """Of the policy's scores less the baseline's. With no episode to tell the two apart, there is no interval."""
        fit, estimate = self.policy.fit, self.clusters.estimate(scores)
        surprise = large_surprise(fit.totals[fit.observed])
        estimate = carried_by(estimate, self._lean[fit.observed], self.clusters.of_episode, surprise)
        unseen = self._differs and (self.gain_ess == 0 or self._least_ess == 0)
        return replace(estimate, se=np.nan) if unseen else estimate

    @cached_property
    def gain_ess(self) -> float:
        """The effective number of episodes that tell the policy from the baseline."""
        return np.nan if self.base is None else effective_count(np.abs(self._lean[self.policy.fit.observed]))

    @cached_property
    def _lean(self) -> Floats:
        """Per episode, how much more it counts for the policy than for the baseline."""
        assert self.base is not None
        ours, theirs = self.policy, self.base
        if ours.fit is not theirs.fit:
            return ours.lean - theirs.lean
        # Two blip models lean a little differently everywhere, but only a decision where they part is evidence.
        data = ours.fit.trajectories
        parts = data.decisions.by_episode(1.0 * (data.drawn(ours.pooled - theirs.pooled) != 0)[data.randomized]) > 0
        return np.where(parts, ours.lean - theirs.lean, 0.0)

    @cached_property
    def _differs(self) -> bool:
        return self.base is not None and not np.array_equal(self.policy.target, self.base.target, equal_nan=True)

    @property
    def sides(self) -> list[Scorer]:
        return [side for side in (self.policy, self.base) if side is not None]

    @cached_property
    def _least_ess(self) -> float:
        return min((side.ess for side in self.sides if side.needs_followers), default=np.inf)

    @property
    def has_followers(self) -> bool:
        return all(side.ess >= LEAST_ESS for side in self.sides)

    @property
    def model_based(self) -> bool:
        return any(side.scored.model_based for side in self.sides)

    @cached_property
    def fit_p(self) -> float:
        """The goodness of fit of the blips: would importance weights move this gain by more than chance?"""
        misfits = self.policy.scored.misfits
        if self.base is not None and self._differs:
            misfits = tuple(ours - theirs for ours, theirs in zip(misfits, self.base.scored.misfits, strict=False))
        noise = 1e-9 * float(np.abs(self.policy.scores).max())
        tests = [self.clusters.estimate(scores) for scores in misfits]
        p_values = [test.p_value if test.se > noise else 1.0 for test in tests]
        return min(1.0, len(p_values) * min(p_values)) if p_values else np.nan

    def _shadow_range(self) -> tuple[float, float]:
        """The gain's interval, widened by what approvals might do without failing their test."""
        if self.base is None:
            return _NO_RANGE
        effect = self.policy.fit.shadow.approval_effect or self.base.fit.shadow.approval_effect
        if effect is None:
            return _NO_RANGE
        shifts = np.multiply(effect.interval(), self.policy.approved_reviews - self.base.approved_reviews)
        low, high = self.gain.interval()
        return low + float(np.minimum(shifts.min(), 0)), high + float(np.maximum(shifts.max(), 0))

    @cached_property
    def _missing_range(self) -> tuple[float, float]:
        if self.base is None or self.policy.fit.observed.all():
            return _NO_RANGE
        worst, best = self.policy.fit.outcome_range
        favours = self.policy.lean > self.base.lean
        endings = [np.where(favours, worst, best), np.where(favours, best, worst)]
        gains = [self.policy.value_if(ending) - self.base.value_if(ending) for ending in endings]
        return min(gains), max(gains)

    def support(self) -> dict[str, Any]:
        """What the log holds about the policy, whatever result is asked for."""
        return {
            "ess": self.policy.ess,
            "reviews": float(self.policy.reviews.mean()),
            "support": float((self.policy.weights > 0).mean()),
            "max_weight": float(self.policy.weights.max()),
            "gain_ess": self.gain_ess,
            "shadow": self.policy.fit.shadow.used,
        }

    def caveats(self) -> dict[str, Any]:
        return {
            **dict(zip(("shadow_low", "shadow_high"), self._shadow_range(), strict=True)),
            **dict(zip(("missing_low", "missing_high"), self._missing_range, strict=True)),
            "fit_p": self.fit_p,
            "model_based": self.model_based,
            "method": "model-based: " * self.model_based + self.policy.scored.method,
        }

    def doubts_about_support(self) -> list[str]:
        doubts = []
        if self._differs and np.isnan(self.gain.se):
            doubts.append("too few episodes tell the policy from the baseline to give an interval")
        elif self._least_ess < LEAST_ESS:
            doubts.append(
                f"fewer than {LEAST_ESS} effective episodes follow the policy or the baseline, "
                "so the interval may be too narrow (auto and snmm need no such episodes)"
            )
        elif self._differs and self.gain_ess < LEAST_GAIN_ESS:
            doubts.append(
                f"fewer than {LEAST_GAIN_ESS} effective episodes tell the policy from the baseline, "
                "so the interval may be too narrow"
            )
        if self.policy.log.defies_its_odds:
            doubts.append("the draws do not follow the logged propensities, so the estimate may be biased")
        return doubts + self.policy.fit.shadow.doubts()

    def doubts(self, estimator: str) -> list[str]:
        fit, value = self.policy.fit, self.value.value
        (worst, best), (low, high) = fit.outcome_range, self._missing_range
        slack = 1e-9 * max(abs(worst), abs(best))
        doubts = self.doubts_about_support() + list(dict.fromkeys(d for s in self.sides for d in s.scored.doubts))
        if self.fit_p < MISFIT_LEVEL and any((side.scored.carry or 0) < SAFE_CARRY for side in self.sides):
            doubts.append(MISFIT_DOUBT)
        if value < worst - slack or value > best + slack:
            doubts.append(
                f"the {estimator} value lies outside the range of the outcome ({worst:g} to {best:g}) "
                "and is not clipped"
            )
        if np.ptp(fit.totals[fit.observed]) == 0:
            meaning = "only bounds a rare event" if fit.event else "says nothing"
            doubts.append(f"the data show no variation in {fit.outcome}, so the interval {meaning}")
        if low <= slack and high >= -slack and high > low:
            doubts.append("the missing outcomes could change the sign of the gain")
        return doubts
