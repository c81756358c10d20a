"""Predicting the error, the reviews and the support that each design would give, from one pilot or from base rates."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import ope
from ope.arrays import Floats
from ope.estimators.registry import resolve_estimator
from ope.models.fit import Fit, fit
from ope.models.shadow import wants_shadow
from ope.policy import Logged, Policy
from ope.tuning import TUNING
from policies.planning.agreement import UNSUPPORTED, Agreement, Named, usable_verdicts
from policies.planning.design import Design, count_arms, design, design_for, split_test
from policies.planning.per_call import BaseRates, Measurement, between_clusters, from_rates
from policies.planning.plan import Plan
from policies.planning.redrawing import approvals, as_per_call

PER_CALL, REGIMES, SPLIT_TEST, BRANCHES = "per-call", "regimes", "split test", "branches"
SE_EPISODES = 1000  # standard errors are given for a trial of this size

_MAX_COMPARED = 200  # candidates; the work grows with the square of their number
_MARGIN = 1.25  # a realised effective sample size may fall short of the expected one
_TYPICAL = 0.95  # the quantile at which weights are capped, as a realised effective sample size misses the rarest


@dataclass(frozen=True)
class Forecast:
    """What a trial would give under one design.

    Attributes:
        name: `PER_CALL`, `REGIMES`, `SPLIT_TEST` or `BRANCHES`. For branches, an episode means as many fresh steps
            as one episode has.
        shadow: Whether the trial collects shadow verdicts.
        design: Its regimes, or None for per-call randomization.
        variances: The variance of each gain, times the number of episodes, shape [candidates]. NaN if it is unknown.
        reviews: Per episode.
        shadow_reviews: Per episode.
        episodes_to_trust: The size of trial at which every candidate and the baseline would have enough support.
        measured_se: Each gain's standard error in simulated trials of `SE_EPISODES`, if any were run.
    """

    name: str
    shadow: bool
    design: Design | None
    variances: Floats
    reviews: float
    shadow_reviews: float
    episodes_to_trust: float
    measured_se: Floats | None = None

    @property
    def se(self) -> Floats:
        """Each gain's standard error in a trial of `SE_EPISODES`, shape [candidates]."""
        return np.sqrt(self.variances / SE_EPISODES) if self.measured_se is None else self.measured_se

    @classmethod
    def of(cls, name: str, shadow: bool, regimes: Design | None, agreement: Agreement, residuals: Floats) -> "Forecast":
        """Predict the doubly robust estimator's error under mixture weights.

        In the `agreement`, the policies after the targets must be the regimes, or else the one logging policy.
        `residuals` has the outcome model's squared residual for each episode, shape [pilot's episodes].
        """
        own_shares = [1.0] if regimes is None else [regimes.shares[each] for each in regimes.regimes]
        shares = np.r_[np.zeros(len(agreement.ratios)), own_shares]
        weights, reviews = agreement.weights(shares), float(agreement.reviews @ shares)
        variances = np.nanmean(agreement.squared_contrasts(shares) * residuals[agreement.episodes], axis=1)
        if (unsupported := weights.max(axis=1) >= UNSUPPORTED / 2).any():
            variances[unsupported[1:] | unsupported[0]], to_trust = np.nan, np.inf
        else:
            to_trust = max(map(_episodes_to_trust, weights))
        shadow_reviews = agreement.possible_reviews - reviews if shadow else 0.0
        return cls(name, shadow, regimes, variances, reviews, shadow_reviews, to_trust)

    @classmethod
    def of_branches(cls, shadow: bool, agreement: Agreement, residuals: Floats) -> "Forecast":
        """Predict the error of paired differences, which are 0 until two paths part and independent from then on."""
        episodes, reviews = agreement.per_root
        variances = 2 * episodes * np.nanmean(agreement.parting * residuals[agreement.episodes], axis=1)
        return cls(
            BRANCHES, shadow, None, variances, reviews / episodes, 0.0, episodes * _episodes_to_trust(np.ones(1))
        )

    def as_measured(self, measured: Measurement) -> "Forecast":
        """Return the forecast with the variances and reviews that the plan's own estimator gave."""
        return replace(self, variances=measured.variances, reviews=measured.reviews)

    def as_plain_means(self, variance: float) -> "Forecast":
        """Return a split test's forecast if each policy is measured on its own episodes alone."""
        assert self.design is not None
        n_policies = len(self.design.regimes)
        variances = np.where(self.variances > 0, 2 * n_policies * variance, self.variances)
        return replace(self, variances=variances, episodes_to_trust=_episodes_to_trust(np.array([n_policies])))


def _episodes_to_trust(weights: Floats) -> float:
    """Predict the size of trial at which a policy has support, from the weight of its path in each episode.

    That needs a large enough effective sample size. Also, the share of episodes among which none is likely to follow
    the policy must be too small to move its value by a standard error, which is about 1 / sqrt(episodes) of the range.
    """
    weights = np.sort(weights)[::-1]
    typical = np.minimum(weights, np.quantile(weights, _TYPICAL)).mean()
    for_ess = _MARGIN * min(TUNING.min_ess * typical, TUNING.min_bounded_ess * weights[0])
    # Take the episodes with the k largest weights, for each k. None of them is expected to follow in a trial smaller
    # than `unseen_until`, and they can move the value by a standard error in a trial larger than `matters_from`.
    share = np.arange(1, len(weights) + 1) / len(weights)
    unseen_until = TUNING.unseen_followers * len(weights) / np.cumsum(1 / weights)
    matters_from = 1 / share**2
    return float(unseen_until[unseen_until > matters_from].max(initial=for_ess))


def why_not_compared(plan: Plan) -> str | None:
    """Return the reason why only per-call randomization can be sized for this plan, or None if there is none."""
    if plan.design is not None:
        return None
    if resolve_estimator(plan.terms.estimator) not in ("auto", "dr"):
        return "the errors of regimes are predicted only for the estimators auto and dr"
    if any(isinstance(policy, Logged) for _, policy in _targets(plan)):
        return "'logged' cannot be a regime"
    return f"there are over {_MAX_COMPARED} candidates" if len(plan.candidates) > _MAX_COMPARED else None


def forecasts_from_rates(rates: BaseRates, plan: Plan) -> list[Forecast]:
    """Predict each design for "always" against "never". A share of objections below 1 means shadow verdicts."""
    found, variance = [], rates.success * (1 - rates.success)
    designs = {PER_CALL: None, REGIMES: design(plan.candidates), SPLIT_TEST: split_test(plan.candidates, plan.baseline)}
    for objections in sorted({rates.objections, 1.0}):
        for name, regimes in designs.items():
            review_rates = [rates.propensity] if regimes is None else list(map(_review_rate, regimes.regimes.values()))
            agreement = Agreement.of_rates(rates.decisions, objections, np.array(review_rates))
            forecast = Forecast.of(name, objections < 1, regimes, agreement, np.full(len(agreement.episodes), variance))
            if name == PER_CALL:
                forecast = forecast.as_measured(from_rates(replace(rates, objections=objections), plan, None))
            found.append(forecast.as_plain_means(variance) if name == SPLIT_TEST and objections == 1 else forecast)
        found.append(Forecast.of_branches(objections < 1, agreement, np.full(len(agreement.episodes), variance)))
    return found


def _review_rate(policy: Policy) -> float:
    return float(policy.probabilities(pd.DataFrame(index=[0]))[0, 1])


class PilotForecasts:
    """Predicts each design from a pilot, which may have used any of them."""

    def __init__(self, pilot: ope.Log, plan: Plan) -> None:
        self.pilot, self.plan, self.targets = pilot, plan, _targets(plan)
        self.has_verdicts = wants_shadow(plan.terms.shadow) and self._fit(True).shadow.used
        self.spread = between_clusters(pilot, plan)

    def of(self, shadow: bool, per_call: Measurement) -> list[Forecast]:
        """Predict the designs that are possible with shadow verdicts, or those without."""
        pilot, plan, residuals = self.pilot, self.plan, _squared_residuals(self._fit(shadow))
        like_control = approvals(pilot) if shadow else None

        def forecast(name: str, regimes: Design | None, log: ope.Log, policies: Named) -> Forecast:
            n_arms = count_arms((policy for _, policy in policies), log)
            agreement = Agreement.of(log, self.targets, policies, like_control, n_arms)
            return Forecast.of(name, shadow, regimes, agreement, residuals)

        logging_policy = [("the logging policy", plan.coin or Logged())]
        found = [forecast(PER_CALL, None, as_per_call(pilot), logging_policy).as_measured(per_call)]
        designs = {
            REGIMES: plan.design or design_for(plan.candidates, plan.baseline, pilot, shadow=shadow),
            SPLIT_TEST: split_test(plan.candidates, plan.baseline),
        }
        for name, regimes in designs.items():
            if shadow and usable_verdicts(pilot, list(regimes.regimes.items())) is None:
                continue
            each = forecast(name, regimes, pilot, list(regimes.regimes.items()))
            if name == SPLIT_TEST and not shadow:
                each = each.as_plain_means(_blocked_variance(pilot, len(regimes.regimes)))
            found.append(replace(each, variances=each.variances + self.spread))
        if not shadow or usable_verdicts(pilot, self.targets) is not None:
            agreement = Agreement.of(
                pilot, self.targets, [], like_control, count_arms(dict(self.targets).values(), pilot)
            )
            branches = Forecast.of_branches(shadow, agreement, residuals)
            found.append(replace(branches, variances=branches.variances + self.spread))
        return found

    def _fit(self, shadow: bool) -> Fit:
        return fit(self.pilot, self.pilot.outcome_name(), self.pilot.features, shadow)


def _targets(plan: Plan) -> Named:
    return [("the baseline", plan.baseline), *plan.candidates.items()]


def _squared_residuals(fitted: Fit) -> Floats:
    """Return the square of what the outcome model leaves unexplained at each episode's first decision.

    Most of an episode's regime shows in its first few decisions, and later predictions then cancel out of its score.
    The result has shape [episodes], and is NaN where the outcome is missing.
    """
    data = fitted.trajectories.decisions
    residuals = data.totals - np.nanmean(data.totals)
    residuals[data.episode[data.first]] = (data.to_go - data.drawn(data.q))[data.first]
    return residuals**2 / fitted.observed.mean()  # an episode with no outcome is paid for, and tells nothing


def _blocked_variance(pilot: ope.Log, n_policies: int) -> float:
    """Return the outcome's variance in a split test that is blocked by task, at the pilot's runs per task."""
    outcomes = pd.Series(pilot.outcomes(pilot.outcome_name()))
    variance = outcomes.var()
    if "task" in pilot.rows:
        by_task = outcomes.groupby(pilot.by_episode("task"), observed=True)
        if (freedom := (by_task.count() - 1).clip(lower=0)).sum() >= TUNING.few_clusters:
            # A task with fewer runs than there are policies is an incomplete block, which is less efficient.
            efficiency = freedom.sum() / outcomes.count() / (1 - 1 / max(n_policies, 2))
            variance = min(variance, (by_task.var() * freedom).sum() / freedom.sum() / min(efficiency, 1))
    return float(variance / outcomes.notna().mean())
