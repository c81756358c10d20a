"""What `confirm` counts against a gain: the arms' prices, and the utility and the budgets that a router was given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.inference.estimate import Estimate
from ope.log.outcomes import Outcome
from ope.policy import Policy
from ope.prices import Cost
from policies.learning.tuning import LEARNING
from policies.routers.router import Router
from policies.utility import REVIEWS


@dataclass(frozen=True)
class Accounting:
    """The `cost` of `confirm`, with a router's signed weights and its limits on cost columns. Both are by column."""

    cost: Cost
    utility: Mapping[str, float] = field(default_factory=dict)
    budget: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: Policy, cost: Cost, outcome: str) -> "Accounting":
        """A router's utility applies only if it is tested on its own outcome."""
        if not isinstance(policy, Router):
            return cls(cost)
        limits = policy.budget if isinstance(policy.budget, dict) else {}
        budget = {name: limit for name, limit in limits.items() if name != REVIEWS}
        utility = policy.utility if outcome == policy.outcome else None
        return cls(cost, utility or {}, budget)

    @property
    def columns(self) -> list[str]:
        """The outcome and cost columns that it needs."""
        return [name for name in dict.fromkeys([*self.utility, *self.budget]) if name != REVIEWS]

    def deduction(self, outcome: Outcome, totals: Callable[[str], Floats]) -> Floats | float:
        """Return by how much each episode's utility falls short of its outcome. `totals` gives a column's totals."""
        if not self.utility:
            return 0.0
        return outcome.sign * totals(outcome.name) - sum(weight * totals(name) for name, weight in self.utility.items())

    def over_budget(self, mean: Callable[[str], Estimate]) -> list[Diagnostic]:
        """Return a diagnostic for each budget that the policy's `mean` of a column is shown to exceed."""
        found = []
        for name, limit in self.budget.items():
            if (spent := mean(name)).interval()[0] > limit * (1 + LEARNING.budget_tolerance):
                message = f"its mean {name} is {spent.value:.3g}, which is over its budget of {limit:g}"
                found.append(Diagnostic(Code.OVER_BUDGET, message, remedy="train it again on a recent log"))
        return found

    def notes(self, outcome: Outcome) -> list[str]:
        """Return the sentence that says what the net gain is, if it is not simply the gain less the prices."""
        formula = ", ".join(f"{outcome.sign * weight:+g} for {name}" for name, weight in self.utility.items())
        return [f"net_gain is the gain in the router's utility, with the weights {formula}."] if formula else []
