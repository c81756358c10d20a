"""One policy against the baseline: the figures of its row, and the reasons to doubt them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.evaluation import doubts
from ope.analysis.evaluation.scoring import Scorer
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate
from ope.inference.limits import LEAST_ESS, MISFIT_DOUBT, MISFIT_LEVEL, SAFE_CARRY
from ope.inference.small_sample import OutcomeWeights, adjust_for_rare_events, adjust_for_sparsity

_NO_RANGE = (np.nan, np.nan)


@dataclass(frozen=True)
class Comparison:
    policy: Scorer
    base: Scorer | None  # None if the log does not support it
    clusters: Clusters

    @cached_property
    def value(self) -> Estimate:
        estimate = self.mean_of(self.policy.scores)
        lean = OutcomeWeights.of(self.policy.lean[self.policy.fit.observed], self.clusters.numbers)
        return adjust_for_rare_events(estimate, self.policy.fit.event, [estimate.value], lean)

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
        return adjust_for_rare_events(estimate, ours.fit.event, means, self._lean)

    def mean_of(self, scores: Floats) -> Estimate:
        """Of any scores under the policy. If they need episodes that follow it and none does, there is no interval."""
        estimate = self.clusters.estimate(scores)
        return replace(estimate, se=np.nan) if self.policy.needs_followers and self.policy.ess == 0 else estimate

    def difference_of(self, scores: Floats) -> Estimate:
        """Of the policy's scores less the baseline's. With no episode to tell the two apart, there is no interval."""
        estimate = adjust_for_sparsity(self.clusters.estimate(scores), self._lean, self.policy.fit.surprise)
        unseen = self._differs and (self.gain_ess == 0 or self._least_ess == 0)
        return replace(estimate, se=np.nan) if unseen else estimate

    @cached_property
    def gain_ess(self) -> float:
        """The effective number of episodes that tell the policy from the baseline."""
        return np.nan if self.base is None else self._lean.effective_units

    @cached_property
    def _lean(self) -> OutcomeWeights:
        """How much more each episode counts for the policy than for the baseline."""
        assert self.base is not None
        ours, theirs = self.policy, self.base
        lean = ours.lean - theirs.lean
        if ours.fit is theirs.fit and not (ours.needs_followers and theirs.needs_followers):
            # Two blip models lean a little differently everywhere, but only a decision where they part is evidence.
            data = ours.fit.trajectories
            parted = (data.drawn(ours.pooled) != data.drawn(theirs.pooled))[data.randomized]
            lean = np.where(data.decisions.by_episode(1.0 * parted) > 0, lean, 0.0)
        return OutcomeWeights.of(lean[ours.fit.observed], self.clusters.numbers)

    @cached_property
    def _differs(self) -> bool:
        return self.base is not None and not np.array_equal(self.policy.choice, self.base.choice, equal_nan=True)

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
        effect = next(filter(None, (side.fit.shadow.approval_effect for side in self.sides)), None)
        if self.base is None or effect is None:
            return _NO_RANGE
        return widened_by_approvals(self.gain, effect, self.policy.approved_reviews - self.base.approved_reviews)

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
        wrong_odds = self.policy.log.propensity_mismatch
        found = doubts.about_support(self._differs, self.gain, self._least_ess, self.gain_ess, wrong_odds)
        return found + self.policy.fit.shadow.diagnostics()

    def doubts(self, estimator: str) -> list[str]:
        fit = self.policy.fit
        found = self.doubts_about_support() + list(dict.fromkeys(d for s in self.sides for d in s.scored.doubts))
        if self.fit_p < MISFIT_LEVEL and any((side.scored.carry or 0) < SAFE_CARRY for side in self.sides):
            found.append(MISFIT_DOUBT)
        if self.model_based and not self.has_followers:
            found.append(
                Diagnostic(
                    Code.MODEL_BASED,
                    "too few episodes follow the policy or the baseline to check the model that stands in for them",
                )
            )
        varies = bool(np.ptp(fit.totals[fit.observed]) > 0)
        return found + doubts.about_outcome(
            fit.outcome, estimator, self.value.value, fit.outcome_range, self._missing_range, varies, fit.event
        )


def widened_by_approvals(gain: Estimate, effect: Estimate | None, extra_approvals: float) -> tuple[float, float]:
    """The gain's interval, widened by what approvals might do without failing their test."""
    if effect is None:
        return _NO_RANGE
    shifts, (low, high) = np.multiply(effect.interval(), extra_approvals), gain.interval()
    return low + float(np.minimum(shifts.min(), 0)), high + float(np.maximum(shifts.max(), 0))
