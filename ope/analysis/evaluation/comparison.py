"""From merged summaries to one policy's estimates and diagnostics."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ope.analysis.evaluation.summaries import LogSummary, PolicySummary
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.estimators.blend import MISFIT
from ope.inference.clusters import cluster_diagnostics, describe_clusters
from ope.inference.estimate import UNKNOWN, Estimate
from ope.inference.small_sample import adjust_for_rare_events, adjust_for_sparsity
from ope.inference.sums import ScoreSums
from ope.log.outcomes import Outcome
from ope.models.shadow import shadow_notes
from ope.tuning import TUNING

_NO_RANGE = (np.nan, np.nan)
_FEW_FOLLOW = f"fewer than {TUNING.min_ess} effective episodes follow the policy or the baseline"


def compare_policies(summary: LogSummary, outcome: Outcome) -> dict[str, "Comparison"]:
    """Return each policy's comparison with the baseline, by name."""
    return {name: Comparison(summary, outcome, policy, summary.baseline) for name, policy in summary.policies.items()}


@dataclass(frozen=True)
class Comparison:
    """One policy against the baseline, on one outcome.

    Attributes:
        summary: The summary of the whole log.
        outcome: The outcome, with its direction.
        policy: The policy's summary.
        base: The baseline's, or None if there is none to compare with.
    """

    summary: LogSummary
    outcome: Outcome
    policy: PolicySummary
    base: PolicySummary | None

    @property
    def sides(self) -> list[PolicySummary]:
        """The policy and, if there is one, the baseline."""
        return [self.policy] if self.base is None else [self.policy, self.base]

    @property
    def differs(self) -> bool:
        """Whether there is a baseline, and the policy differs from it on some row."""
        return self.policy.contrast is not None and self.policy.contrast.differs

    @cached_property
    def value(self) -> Estimate:
        """The policy's mean outcome."""
        return self.value_of(self.policy)

    def value_of(self, side: PolicySummary) -> Estimate:
        """Return the mean outcome of the policy or of the baseline."""
        estimate = _with_interval(side.value.estimate(), _has_weight(side))
        return adjust_for_rare_events(estimate, self.summary.outcome.event, [estimate.value], side.outcome_weights)

    @cached_property
    def gain(self) -> Estimate:
        """The policy's value minus the baseline's."""
        return self.net_gain(None)

    def net_gain(self, prices: Floats | None) -> Estimate:
        """Return the gain, worsened by the cost of the extra reviews at a price for each treatment."""
        contrast, outcome = self.policy.contrast, self.summary.outcome
        if self.base is None or contrast is None:
            return UNKNOWN
        scores, weights = self.policy.value - self.base.value, contrast.outcome_weights
        if prices is not None and prices.any():
            scores -= (self.policy.spending(prices) - self.base.spending(prices)) * self.outcome.sign
        estimate = adjust_for_sparsity(scores.estimate(), weights, outcome.residual_scale)
        has_evidence = not contrast.differs or (weights.size > 0 and all(map(_has_weight, self.sides)))
        values = [side.value.value for side in self.sides]
        return adjust_for_rare_events(_with_interval(estimate, has_evidence), outcome.event, values, weights)

    def value_and_gain(self, result: str) -> tuple[Estimate, Estimate]:
        """Return the policy's mean of the outcome, of a cost or of "reviews", and that mean minus the baseline's."""
        if result == self.outcome.name:
            return self.value, self.gain

        def scores(side: PolicySummary) -> ScoreSums:
            return side.reviews if result == "reviews" else side.totals[result]

        # Every review counts towards these, even one that approves, so no allowance for a sparse contrast is needed.
        own = _with_interval(scores(self.policy).estimate(), _has_weight(self.policy))
        if self.base is None:
            return own, UNKNOWN
        excess = (scores(self.policy) - scores(self.base)).estimate()
        return own, excess if all(map(_has_weight, self.sides)) else Estimate(excess.value, np.nan, 0)

    @property
    def gain_ess(self) -> float:
        """The effective number of episodes that tell the policy from the baseline."""
        return np.nan if self.policy.contrast is None else self.policy.contrast.outcome_weights.effective_units

    @property
    def has_support(self) -> bool:
        """Whether enough episodes follow both policies for importance weights to be relied on."""
        return all(side.ess >= TUNING.min_ess for side in self.sides)

    @property
    def model_unchecked(self) -> bool:
        """Whether a model was used for a policy that few episodes follow, so that the weights cannot check it."""
        return any(not side.needs_weights and side.ess < TUNING.min_ess for side in self.sides)

    @property
    def model_based(self) -> bool:
        """Whether the estimate relies on a model."""
        return self.model_unchecked or any(side.method.model_based for side in self.sides)

    @cached_property
    def fit_p(self) -> float:
        """The p-value of the test of the blip model: would importance weights move the gain by more than chance?"""
        misfits = self.policy.misfits
        if self.base is not None and self.differs:
            misfits = tuple(ours - theirs for ours, theirs in zip(misfits, self.base.misfits, strict=False))
        rounding_error = 1e-9 * max(map(abs, self.summary.outcome.extremes))
        tests = [scores.estimate() for scores in misfits]
        p_values = [test.p_value if test.se > rounding_error else 1.0 for test in tests]
        return min(1.0, len(p_values) * min(p_values)) if p_values else np.nan

    @property
    def shadow_range(self) -> tuple[float, float]:
        """The gain's interval, widened by the largest effect of approvals that the log cannot rule out."""
        test = self.summary.approval_test
        if self.base is None or test is None or not any(side.uses_shadow for side in self.sides):
            return _NO_RANGE
        extra_approvals = self.policy.totals["approvals"].value - self.base.totals["approvals"].value
        shifts, (low, high) = np.multiply(test.effect.interval(), extra_approvals), self.gain.interval()
        return low + float(np.minimum(shifts.min(), 0)), high + float(np.maximum(shifts.max(), 0))

    @property
    def missing_range(self) -> tuple[float, float]:
        """The least and the greatest gain that the missing outcomes could give."""
        outcome = self.summary.outcome
        if self.policy.contrast is None or not outcome.n_missing:
            return _NO_RANGE
        gains = self.policy.contrast.extreme_gains / (outcome.n_observed + outcome.n_missing)
        return float(gains.min()), float(gains.max())

    def support_diagnostics(self) -> list[Diagnostic]:
        """Return the diagnostics about the data behind this policy. They apply to its costs as well as its outcome."""
        if any(side.overlap.n_unsupported for side in self.sides):
            return [Diagnostic(Code.POLICY_UNSUPPORTED, "no regime could have followed the policy or the baseline")]
        found = []
        if self.differs and np.isnan(self.gain.se):
            message = "too few episodes tell the policy from the baseline to give an interval"
            found.append(Diagnostic(Code.NO_INTERVAL, message))
        elif any(side.needs_weights and side.ess < TUNING.min_ess for side in self.sides):
            found.append(Diagnostic(Code.LOW_ESS, f"{_FEW_FOLLOW}, so the interval may be too narrow"))
        elif self.differs and self.gain_ess < TUNING.min_gain_ess:
            reason = f"fewer than {TUNING.min_gain_ess} effective episodes tell the policy from the baseline"
            found.append(Diagnostic(Code.LOW_GAIN_ESS, f"{reason}, so the interval may be too narrow"))
        if self.model_unchecked:
            message = f"the estimate relies on a model that cannot be checked, because {_FEW_FOLLOW}"
            found.append(Diagnostic(Code.MODEL_BASED, message))
        if (test := self.summary.approval_test) and any(side.uses_shadow for side in self.sides):
            found += test.diagnostics()
        found += self.summary.design_diagnostics()
        return found + cluster_diagnostics(self.summary.outcome.cluster_by, self.summary.outcome.n_clusters)

    def diagnostics(self) -> list[Diagnostic]:
        """Return all the diagnostics of the value and the gain."""
        found = self.support_diagnostics() + [each for side in self.sides for each in side.method.diagnostics]
        uncorrected = any((side.method.trace or 0) < TUNING.safe_trace for side in self.sides)
        if self.fit_p < TUNING.misfit_level and uncorrected:
            found.append(MISFIT)

        outcome, name = self.summary.outcome, self.outcome.name
        (least, most), (missing_low, missing_high) = outcome.range, self.missing_range
        slack = 1e-9 * max(abs(least), abs(most))
        if self.value.value < least - slack or self.value.value > most + slack:
            message = f"the value lies outside the range of the outcome ({least:g} to {most:g}), and is not clipped"
            found.append(Diagnostic(Code.VALUE_OUT_OF_RANGE, message))
        if not outcome.varies and outcome.event:
            found.append(Diagnostic(Code.NO_EVENTS, f"{name} never varies, so the interval only bounds a rare event"))
        elif not outcome.varies:
            found.append(Diagnostic(Code.CONSTANT_OUTCOME, f"{name} never varies, so the interval says nothing"))
        if missing_low <= slack and missing_high >= -slack and missing_high > missing_low:
            message = "the missing outcomes could change the sign of the gain"
            found.append(Diagnostic(Code.MISSING_OUTCOME_BIAS, message))
        return found

    def assumption_notes(self, scope: str = "") -> list[str]:
        """Return the notes on what the intervals assume about clusters and shadow verdicts."""
        outcome, test = self.summary.outcome, self.summary.approval_test
        uses_shadow = any(side.uses_shadow for side in (*self.summary.policies.values(), *self.sides))
        return [
            describe_clusters(outcome.cluster_by, outcome.n_clusters),
            *shadow_notes(uses_shadow, test, scope),
        ]


def _has_weight(side: PolicySummary) -> bool:
    """Return False if the estimate needs episodes that follow the policy, and there are none."""
    return not side.needs_weights or side.ess != 0


def _with_interval(estimate: Estimate, has_interval: bool) -> Estimate:
    return estimate if has_interval else replace(estimate, se=np.nan)
