"""Fitting a router that keeps its constraints: a review budget, caps on outcomes, and a limit on harm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import ope
from ope.arrays import Floats
from ope.errors import LogError
from ope.log.outcomes import Outcome
from policies.learning.budgets import OperatingPoint, approximate_thresholds, limit_rate, meet_budget
from policies.learning.cross_fitting import CrossFitting, in_parallel
from policies.learning.training_set import Learner, TrainingSet
from policies.learning.tuning import LEARNING
from policies.limits import Limit

# The two policies of a cross-fitted evaluation: the folds' routers combined, and the one trained on the whole log.
ROUTER, SAVED = "the router", "as saved"


@dataclass(frozen=True)
class Constraints:
    """The `budget` and `most_harm` of `train`, with its `at_least` and `at_most` as `caps`."""

    budget: float | None = None
    caps: Sequence[Limit] = ()
    most_harm: float | None = None

    def fit(
        self, setup: CrossFitting, learn: Learner, costs: Floats, iterations: int, cross_fit: bool
    ) -> tuple[TrainingSet, OperatingPoint, ope.Evaluation | None]:
        """Fit routers until the cross-fitted one keeps every constraint.

        After a broken cap, the next attempt raises that outcome's Lagrange multiplier. After too much harm, it cuts
        the budget.

        Returns:
            The whole log's training set, its operating point, and the cross-fitted evaluation. The evaluation is None
            if `cross_fit` is false and no constraint needs it.
        """
        log, budget, caps = setup.log, self.budget, self.caps
        with_folds = cross_fit or bool(caps) or self.most_harm is not None
        mandatory = (~log.possible[:, 0]).sum() / log.n_episodes
        if budget is not None and mandatory > budget:
            raise LogError(
                f"{log.source}: has {mandatory:.3g} mandatory reviews per episode, which a router must keep, but the "
                f"budget is {budget:g}. Raise the budget."
            )
        thresholds = partial(approximate_thresholds, log, costs, budget)
        # In each list of training sets, the whole log comes first and the folds follow.
        plain = setup.training_sets(setup.outcome, thresholds, iterations, with_folds)
        # A cap's `side` gives its direction, so its scores keep the outcome's own sign.
        capped = {cap: setup.training_sets(Outcome(cap.quantity), thresholds, 0, with_folds) for cap in caps}
        multipliers, refit = dict.fromkeys(caps, 0.0), True
        for attempt in range(LEARNING.cap_attempts):
            if refit:
                sets = plain
                for cap, others in capped.items():
                    factor = cap.side * multipliers[cap]
                    sets = [own.plus(other, factor) for own, other in zip(sets, others, strict=True)]
                fitted, data = in_parallel(learn, sets), sets[0]
            point = meet_budget(setup, fitted[0], data, costs, budget)
            # If the budget binds, each fold's router is held to the same rate of reviews as the whole log's.
            rate = point.rate() if (point.thresholds > costs).any() else math.inf
            by_fold = [limit_rate(each, data, costs, rate).probabilities for each in fitted[1:]]
            if not with_folds:
                return data, point, None

            routers = {ROUTER: by_fold, SAVED: [point.probabilities] * len(by_fold)}
            result = setup.evaluate_out_of_fold(routers, [cap.quantity for cap in caps])
            broken = {cap: why for cap in caps if (why := cap.breach(*result.value(ROUTER, cap.quantity).interval()))}
            harm = self._harm_breach(log, result)
            if not broken and not harm:
                return data, point, result
            refit = bool(broken)
            for cap in broken:
                # The ratio of their ranges puts the capped outcome in units of the main one.
                main, own = (np.ptp(setup.fit(name).outcome_range) or 1 for name in (setup.outcome.name, cap.quantity))
                first = LEARNING.first_multiplier * float(main / own)
                multipliers[cap] = LEARNING.multiplier_growth * multipliers[cap] or first
            if harm:  # The last attempt makes no reviews at all.
                reviews = result.value(ROUTER, "reviews").value
                budget = LEARNING.harm_budget_factor * reviews if attempt < LEARNING.cap_attempts - 2 else 0.0
        raise LogError(
            f"{log.source}: no router is shown to keep the limits. For the last one tried, "
            f"{' and '.join(filter(None, [*broken.values(), harm]))}. Loosen the limits, or log more episodes."
        )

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
