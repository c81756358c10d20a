"""What a router is trained to maximise."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

import ope
from ope.arrays import Floats
from ope.inference.estimate import weighted_sum
from ope.log.outcomes import Outcome
from ope.prices import Cost, price_by_arm
from policies.utility import REVIEWS, utility_weights


@dataclass(frozen=True)
class Objective:
    """A weighted sum of outcomes and of logged costs, minus the prices of the arms that are taken.

    Attributes:
        outcome: The outcome whose gain is reported.
        prices: The user's `cost`, shape [arms].
        utility: The user's signed weights by column, or None for `outcome` alone, in its own direction.
    """

    outcome: Outcome
    prices: Floats
    utility: dict[str, float] | None = None

    @classmethod
    def of(
        cls, log: ope.Log, outcome: str | None, cost: Cost, utility: Mapping[str, float] | None = None
    ) -> "Objective":
        """Resolve these arguments of `train`. With a utility, the reported outcome is by default its first."""
        weights = None if utility is None else utility_weights(log, utility)
        weighted = [name for name in weights or () if name in log.outcome_names and weights and weights[name]]
        name = log.outcome_name(outcome or next(iter(weighted), None))
        reported = Outcome(name, weights[name] < 0) if weights and name in weighted else Outcome.of(log, name)
        return cls(reported, price_by_arm(cost, log.arms), weights)

    def outcome_weights(self, log: ope.Log) -> dict[str, float]:
        """Return the weight of each outcome, signed so that a higher sum is better."""
        weights = self.utility or {self.outcome.name: self.outcome.sign}
        weighted = {name: weight for name, weight in weights.items() if name in log.outcome_names and weight}
        return weighted or {self.outcome.name: 0.0}

    def cost_weights(self, log: ope.Log) -> dict[str, float]:
        """Return what one unit of each cost column, or one review, takes away from the objective."""
        return {name: -weight for name, weight in (self.utility or {}).items() if name not in log.outcome_names}

    @property
    def columns(self) -> list[str]:
        """The outcome and cost columns that `net_gain` needs to have been evaluated, with `outcome` first."""
        return list(dict.fromkeys([self.outcome.name, *(name for name in self.utility or () if name != REVIEWS)]))

    def net_gain(self, result: ope.Evaluation, policy: str) -> ope.Estimate:
        """Return a policy's gain in the objective. Without a utility, it keeps the outcome's own sign."""
        if self.utility is None:
            return result.net_gain(policy, self.prices.tolist())
        gains = [*(result.gain(policy, name) for name in self.utility), result._extra_spending(policy, self.prices)]
        return weighted_sum(gains, [*self.utility.values(), -1.0])

    def as_stored(self, log: ope.Log) -> float | tuple[float, ...] | dict[str, float]:
        """Return the prices in the shortest form that `cost` takes."""
        if self.prices[0] == 0 and np.ptp(self.prices[1:]) == 0:
            return float(self.prices[1])
        if log.arms.named:
            return dict(zip(map(str, log.arms), self.prices.tolist(), strict=True))
        return tuple(self.prices[0 if self.prices[0] else 1 :].tolist())
