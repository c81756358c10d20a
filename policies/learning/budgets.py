"""Meeting a review budget, by raising a fitted learner's cost thresholds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Floats
from ope.estimators.totals import review_scores
from ope.inference.estimate import Estimate
from ope.log.model import Log
from policies.learning.cross_fitting import CrossFitting
from policies.learning.training_set import FittedLearner, TrainingSet
from policies.learning.tuning import LEARNING
from policies.routers.models import Model, mix_arms

_BISECTIONS, _RELATIVE_TOLERANCE = 20, 0.002


@dataclass(frozen=True)
class OperatingPoint:
    """A fitted learner, with the cost thresholds that a treatment's gain must exceed.

    Each decision uses `lower_thresholds` with probability `share`, and otherwise `thresholds`.
    """

    fitted: FittedLearner
    thresholds: Floats
    lower_thresholds: Floats
    share: float = 0.0

    @cached_property
    def probabilities(self) -> Floats:
        """The probabilities of the arms on the log's eligible rows, shape [rows, arms]."""
        arms = self.fitted.arms(self.thresholds)
        generous = self.fitted.arms(self.lower_thresholds) if self.share else arms
        return mix_arms(arms, generous, self.share, len(self.thresholds) + 1)

    def rate(self, prices: Floats | float = 1.0) -> float:
        """Return the mean reviews per logged decision, counting each treatment at its relative price."""
        return float((self.probabilities[:, 1:] * prices).sum(axis=1).mean())

    def model(self) -> Model:
        return self.fitted.model(self.thresholds, self.lower_thresholds, self.share)


def limit_rate(
    fitted: FittedLearner, data: TrainingSet, costs: Floats, rate: float, prices: Floats | float = 1.0
) -> OperatingPoint:
    """Return the most generous operating point that makes at most `rate` reviews per logged decision.

    Its thresholds are `costs` plus a Lagrange multiplier times `prices`, and the multiplier is found by bisection. If
    the rate jumps past its target, as a tree's does, the result mixes the points on either side of the jump.
    """

    def at(multiplier: float) -> OperatingPoint:
        thresholds = costs + multiplier * prices
        return OperatingPoint(fitted, thresholds, thresholds)

    low, high = 0.0, 4 * (float(np.abs(data.scores).max()) or 1.0) / float(np.min(prices))
    generous, strict = at(low), at(high)
    if generous.rate(prices) <= rate:
        return generous
    for _ in range(_BISECTIONS):
        point = at(middle := (low + high) / 2)
        if point.rate(prices) > rate:
            generous, low = point, middle
        else:
            strict, high = point, middle
    shortfall, jump = rate - strict.rate(prices), generous.rate(prices) - strict.rate(prices)
    if shortfall <= _RELATIVE_TOLERANCE * rate:
        return strict
    return OperatingPoint(fitted, strict.thresholds, generous.thresholds, round(shortfall / jump, 4))


def meet_budget(
    setup: CrossFitting, fitted: FittedLearner, data: TrainingSet, costs: Floats, budget: float | None
) -> OperatingPoint:
    """Return an operating point that would make at most `budget` reviews per episode once deployed.

    A review changes which decisions follow it, so the count on logged decisions is not enough. This estimates the
    router's own reviews per episode, corrects the rate, and repeats.
    """
    point = OperatingPoint(fitted, costs, costs)
    if budget is None:
        return point
    for _ in range(LEARNING.budget_corrections):
        target = setup.log.propensity.copy()
        target[setup.log.eligible] = point.probabilities
        scores = review_scores(setup.log, setup.fit(setup.outcome.name), target)
        reviews = Estimate.from_scores(scores, np.arange(len(scores)))
        # If the log is too small to estimate the reviews well, aim below the budget.
        relative_error = np.nan_to_num(reviews.se / max(reviews.value, 1e-12))
        aim = budget * min(1.0, (1 + LEARNING.budget_tolerance) / (1 + LEARNING.budget_z * relative_error))
        count = reviews.value
        if setup.log.regimes is not None:
            # Long episodes seldom follow a new router under any regime, so the weighted count can be too low.
            count = max(count, point.probabilities[:, 1:].sum() / setup.log.n_episodes)
        if count <= 0 or abs(count - aim) <= _RELATIVE_TOLERANCE * aim:
            break
        point = limit_rate(fitted, data, costs, point.rate() * aim / count)
    return point


def approximate_thresholds(log: Log, costs: Floats, budget: float | None, gains: Floats) -> Floats:
    """Return thresholds that roughly meet the budget, shape [treatments], given `gains` of shape [rows, treatments].

    Policy iteration needs these before there is a fitted learner to pass to `meet_budget`.
    """
    if budget is None:
        return costs
    margins = (gains - costs).max(axis=1)[log.eligible]
    return costs + max(0.0, float(np.quantile(margins, max(0.0, 1 - budget * log.n_episodes / len(margins)))))
