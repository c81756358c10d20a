"""The result of `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ope.analysis.evaluation.comparison import Comparison
from ope.analysis.evaluation.rescue import RESCUE_COLUMNS
from ope.analysis.evaluation.summaries import ContrastSummary
from ope.analysis.results import Result
from ope.diagnostics import Diagnostic
from ope.errors import LogError
from ope.inference.estimate import Estimate
from ope.prices import cost_by_treatment

ContrastPolicies = Callable[[str, str], ContrastSummary]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """One row for each policy and result. docs/results.md explains the columns.

    `se`, `low` and `high` belong to the gain over the baseline. A gain is the policy's value minus the baseline's, so
    where lower is better, a good gain is negative.
    """

    _comparisons: Mapping[str, Comparison] = field(default_factory=dict)  # by policy, on the first outcome
    _estimates: Mapping[tuple[str, str], tuple[Estimate, Estimate]] = field(default_factory=dict)  # by policy, result
    _row_diagnostics: Mapping[tuple[str, str], list[Diagnostic]] = field(default_factory=dict)
    _assumptions: tuple[str, ...] = ()  # the notes about clusters and shadow verdicts
    _contrast_policies: ContrastPolicies | None = None

    _plotted = ("policy", "gain", "Gain over the baseline")
    _headline = (
        *("policy", "value", "gain", "se", "low", "high", "bound_low", "bound_high", "missing_low", "missing_high"),
        *("reviews", "support", "ess", "max_weight"),
    )
    _details = ("band_low", "band_high", "shadow_low", "shadow_high", *RESCUE_COLUMNS, "model_based")
    _split_by = "outcome"

    def value(self, policy: str, result: str | None = None) -> Estimate:
        """Return a policy's mean result per episode.

        Args:
            policy: The policy's name.
            result: An outcome or cost that was evaluated, or "reviews". By default, the first in the table.

        Returns:
            The estimate, with its standard error.
        """
        return self._value_and_gain(policy, result)[0]

    def gain(self, policy: str, result: str | None = None) -> Estimate:
        """Return a policy's mean result minus the baseline's.

        Args:
            policy: The policy's name.
            result: As for `value`.

        Returns:
            The estimate of the paired difference.
        """
        return self._value_and_gain(policy, result)[1]

    def net_gain(self, policy: str, cost: float | Sequence[float], over: str | None = None) -> Estimate:
        """Return a policy's gain in the first outcome, after paying for its extra reviews.

        Args:
            policy: The policy's name.
            cost: The cost of a review in units of the outcome: one number, or one for each treatment.
            over: Another of the policies, to compare with in place of the baseline. The log must be in memory.

        Returns:
            The estimate. It keeps the outcome's sign: the cost is subtracted, or added where lower is better.
        """
        comparison = self._comparisons[policy]
        prices = cost_by_treatment(cost, comparison.policy.n_arms)
        if over is not None:
            if self._contrast_policies is None:
                raise LogError("`over` needs the log in memory. Evaluate again, with that policy as the baseline.")
            rival = self._comparisons[over].policy
            comparison = replace(comparison, base=rival, contrast=self._contrast_policies(policy, over))
        return comparison.net_gain(prices)

    def spent(self, policy: str, cost: float | Sequence[float]) -> float:
        """Return what a policy's reviews cost.

        Args:
            policy: The policy's name.
            cost: The cost of a review: one number, or one for each treatment.

        Returns:
            The mean cost per episode.
        """
        summary = self._comparisons[policy].policy
        return summary.spending(cost_by_treatment(cost, summary.n_arms)).value

    def _value_and_gain(self, policy: str, result: str | None) -> tuple[Estimate, Estimate]:
        if result == "reviews":
            return self._comparisons[policy].total(lambda side: side.reviews)
        return self._estimates[policy, result or self.table["outcome"].iloc[0]]

    def _diagnostics(self, policy: str) -> list[Diagnostic]:
        """Return the distinct diagnostics of all the policy's rows."""
        rows = (found for (name, _), found in self._row_diagnostics.items() if name == policy)
        return list(dict.fromkeys(each for found in rows for each in found))
