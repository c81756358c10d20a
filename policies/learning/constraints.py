"""Fitting a router that keeps its constraints: budgets, caps on outcomes, and a limit on harm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

import ope
from ope.errors import LogError
from ope.workers import in_parallel
from policies.learning.budgets import Budgets, OperatingPoint
from policies.learning.cross_fitting import CrossFitting
from policies.learning.preparation import Preparation
from policies.learning.training_set import Learner, TrainingSet
from policies.learning.tuning import LEARNING
from policies.limits import Limit
from policies.utility import REVIEWS

# The two policies of a cross-fitted evaluation: the folds' routers combined, and the one trained on the whole log.
ROUTER, SAVED = "the router", "as saved"


@dataclass(frozen=True)
class Constraints:
    """The `budget` of `train` by column, its `at_least` and `at_most` as `caps`, and its `most_harm`."""

    budget: Mapping[str, float] = field(default_factory=dict)
    caps: Sequence[Limit] = ()
    most_harm: float | None = None

    @property
    def columns(self) -> list[str]:
        """The outcome and cost columns that have a limit."""
        return [*(cap.quantity for cap in self.caps), *(name for name in self.budget if name != REVIEWS)]

    def fit(
        self, setup: CrossFitting, learn: Learner, iterations: int, cross_fit: bool
    ) -> tuple[TrainingSet, OperatingPoint, ope.Evaluation | None]:
        """Fit routers until the cross-fitted one keeps every constraint.

        After a broken cap, the next attempt raises that outcome's Lagrange multiplier. After too much harm, it cuts
        the reviews.

        Returns:
            The whole log's training set, its operating point, and the cross-fitted evaluation. The evaluation is None
            if `cross_fit` is false and no constraint needs it.
        """
        log, caps, limits = setup.log, self.caps, dict(self.budget)
        with_folds = cross_fit or bool(caps) or self.most_harm is not None
        prepared = Preparation(setup, with_folds, [*limits, REVIEWS], [cap.quantity for cap in caps])
        plain, budget_multipliers = self._within_budget(prepared, iterations)
        # A cap's `side` gives its direction, so its scores keep the outcome's own sign.
        capped = {cap: prepared.capped_sets(cap.quantity) for cap in caps}
        multipliers, refit = dict.fromkeys(caps, 0.0), True
        for attempt in range(LEARNING.cap_attempts):
            if refit:
                sets = plain
                for cap, others in capped.items():
                    factor = cap.side * multipliers[cap]
                    sets = [own.plus(other, factor) for own, other in zip(sets, others, strict=True)]
                fitted, data = in_parallel(learn, sets), sets[0]
            points = [OperatingPoint(each, prepared.costs, prepared.costs) for each in fitted]
            if limits:
                budgets = Budgets(prepared.spending, limits)
                start = dict.fromkeys(limits, 0.0) if self.most_harm is not None else budget_multipliers
                points = budgets.meet(
                    setup.fit(setup.objective.outcome.name), points, budgets.direction(start, data.smoothed)
                )
            if not with_folds:
                return data, points[0], None

            saved, *by_fold = in_parallel(lambda point: point.probabilities, points)
            result = setup.evaluate_out_of_fold({ROUTER: by_fold, SAVED: [saved] * len(by_fold)}, self.columns)
            broken = {cap: why for cap in caps if (why := cap.breach(*result.value(ROUTER, cap.quantity).interval()))}
            harm = self._harm_breach(log, result)
            if not broken and not harm:
                return data, points[0], result
            refit = bool(broken)
            for cap in broken:
                # The ratio of their ranges puts the capped outcome in units of the objective.
                weights = setup.objective.outcome_weights(log)
                main = sum(
                    abs(weight) * (np.ptp(setup.fit(name).outcome_range) or 1) for name, weight in weights.items()
                )
                main = main or np.ptp(np.r_[0, prepared.costs]) or 1
                first = LEARNING.first_multiplier * float(main / (np.ptp(setup.fit(cap.quantity).outcome_range) or 1))
                multipliers[cap] = LEARNING.multiplier_growth * multipliers[cap] or first
            if harm:  # The last attempt makes only the mandatory reviews.
                reviews = result.value(ROUTER, REVIEWS).value
                reviews *= LEARNING.harm_budget_factor if attempt < LEARNING.cap_attempts - 2 else 0.0
                limits[REVIEWS] = max(reviews, prepared.spending[REVIEWS].least)
        raise LogError(
            f"{log.source}: no router is shown to keep the limits. For the last one tried, "
            f"{' and '.join(filter(None, [*broken.values(), harm]))}. Loosen the limits, or log more episodes."
        )

    def _within_budget(self, prepared: Preparation, iterations: int) -> tuple[list[TrainingSet], dict[str, float]]:
        """Return the training sets, and the budgets' approximate multipliers.

        A learner's thresholds can charge only for an arm's mean cost. So the part of a cost that varies from call to
        call is taken off the scores, at those multipliers.
        """
        if not self.budget:
            return prepared.training_sets(iterations)[0], {}
        budgets, costs = Budgets(prepared.spending, self.budget), prepared.costs
        budgets.check()
        sets, gains = prepared.training_sets(
            iterations, lambda gains: costs + budgets.thresholds(budgets.multipliers(gains - costs))
        )
        multipliers = budgets.multipliers(gains() - costs)
        variation = prepared.on_eligible(
            sum(each * prepared.spending[name].variation for name, each in multipliers.items())
        )
        return [each.less(variation) for each in sets], multipliers

    def _harm_breach(self, log: ope.Log, result: ope.Evaluation) -> str | None:
        """Return None if the router's upper bound on harm is within `most_harm`, and otherwise a description."""
        if self.most_harm is None:
            return None
        row = result.table.iloc[0]
        if math.isnan(row["harm_high"]) and not math.isnan(row["se"]):
            raise LogError(
                f"{log.source}: harm can be bounded only for a final outcome that is 0 or 1, and {row['outcome']} is "
                "not. Pick such an outcome with --outcome, or use --at-least or --at-most."
            )
        return None if row["harm_high"] <= self.most_harm else f"it may harm {row['harm_high']:.3g} of episodes"
