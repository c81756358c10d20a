"""The sums of every partition to estimates, and to the reasons to doubt them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.evaluation import doubts
from ope.analysis.evaluation.comparison import widened_by_approvals
from ope.analysis.partitioned.sums import ABOVE, BELOW, FIGURES, GAIN, SCORE, WEIGHT, Sums
from ope.arrays import Floats
from ope.estimators.weighting import means_by_position
from ope.inference.estimate import UNKNOWN, Estimate, from_cluster_sums, from_influence
from ope.inference.small_sample import Event, OutcomeWeights, adjust_for_rare_events, adjust_for_sparsity
from ope.log.screening import EVIDENCE_OF_WRONG_ODDS
from ope.models.shadow import Shadow

Row = dict[str, Any]


def approval_effect(sums: Sums) -> Estimate:
    (squares, crossed, total), (_, count_squares, count), (*_, episodes) = sums.approvals
    if episodes < 2:
        return UNKNOWN
    mean = total / count
    spread = max(squares - 2 * mean * crossed + mean**2 * count_squares, 0) * episodes / (episodes - 1)
    return Estimate(float(mean), float(np.sqrt(spread) / count), int(episodes) - 1)


def approval_imbalance(sums: Sums) -> float:
    """The largest z for approvals being likelier in one arm."""
    surprise, variance, approved_surprise, approved_variance = sums.coins.T
    share = approved_variance / np.maximum(variance, 1e-12)
    return float(np.max(np.abs(approved_surprise - share * surprise) / np.sqrt(variance * share * (1 - share) + 1)))


@dataclass(frozen=True)
class Figures:
    sums: Sums
    centre: float
    shadow: Shadow
    outcome_range: tuple[float, float]

    @property
    def n_clusters(self) -> int:
        return self.sums.observed if self.sums.by_task is None else len(self.sums.by_task)

    @property
    def propensity_mismatch(self) -> bool:
        return bool((np.abs(self.sums.coins[:, 0]) > EVIDENCE_OF_WRONG_ODDS * np.sqrt(self.sums.coins[:, 1] + 1)).any())

    def rows(self, estimator: str, outcome: str, wrong_odds: bool) -> Iterator[tuple[Estimate, Estimate, Row, Row]]:
        """For each policy but the baseline: its value, its gain, its support and its caveats."""
        sums, has_base = self.sums, self.sums.unsupported is None
        for k, ours in list(sums.policies.items())[1:]:
            lean, differs = self._gain_lean(k), has_base and ours.rows_that_differ > 0
            ess = self._lean(k).effective_units
            least_ess = min(ess, self._lean(0).effective_units if has_base else np.inf)
            value = adjust_for_rare_events(self._value(k), self._event, [self._value(k).value], self._lean(k))
            gain = adjust_for_sparsity(self._gain(k), lean, self._surprise) if has_base else UNKNOWN
            gain = replace(gain, se=np.nan) if differs and 0 in (lean.size, least_ess) else gain
            gain = adjust_for_rare_events(gain, self._event, [value.value, self._value(0).value], lean)
            gain_ess, missing = lean.effective_units if has_base else np.nan, self._missing_range(k)
            support = {
                "ess": ess,
                "reviews": self._total(ours.reviews),
                "support": ours.followers / sums.observed,
                "max_weight": ours.max_weight,
                "gain_ess": gain_ess,
                "shadow": self.shadow.used,
            }
            approvals = self._total(ours.approved_reviews) - self._total(sums.policies[0].approved_reviews)
            ranges = (*widened_by_approvals(gain, self.shadow.approval_effect, approvals), *missing)
            found = doubts.about_support(differs, gain, least_ess, gain_ess, wrong_odds) + self.shadow.diagnostics()
            found += doubts.about_outcome(
                outcome, estimator, value.value, self.outcome_range, missing, len(sums.ends) > 1, self._event
            )
            caveats: Row = dict(zip(("shadow_low", "shadow_high", "missing_low", "missing_high"), ranges, strict=True))
            yield replace(value, se=value.se if ess else np.nan), gain, support, caveats | {"doubts": found}

    @cached_property
    def _event(self) -> Event | None:
        count = self.sums.observed
        return Event.from_counts(dict(sorted(self.sums.ends.items())), count, self.sums.powers[0] + count * self.centre)

    @property
    def _surprise(self) -> float:
        _, squares, fourths = self.sums.powers
        return float(np.sqrt(fourths / squares)) if len(self.sums.ends) > 1 else 0.0

    @cached_property
    def _tasks(self) -> tuple[Floats, Floats]:
        """Their sizes, and [policy, figure, task]."""
        assert self.sums.by_task is not None
        table = self.sums.by_task.sort_index().to_numpy().T
        return table[0], table[1:].reshape(-1, len(FIGURES), table.shape[1])

    def _mean(self, k: int, figure: int, influence: Floats) -> Estimate:
        """`influence` serves if the clusters are episodes."""
        mean = float(self.sums.policies[k].totals[figure] / self.sums.observed)
        if self.sums.by_task is None:
            # Episodes' own influences are not kept. These have their covariance, and, at such a size, no skew.
            return from_influence(mean, np.concatenate([influence, -influence]) / np.sqrt(2), self.sums.observed - 1)
        sizes, figures = self._tasks
        return from_cluster_sums(mean, figures[k, figure] - mean * sizes, sizes)

    def _variance(self, products: Floats, totals: Floats) -> Floats:
        count = self.sums.observed
        return (products - np.outer(totals, totals) / count) / max(count * (count - 1), 1)

    def _value(self, k: int) -> Estimate:
        ours = self.sums.policies[k]
        variance = self._variance(ours.squares[[SCORE]], ours.totals[[SCORE]])[0]
        estimate = self._mean(k, SCORE, np.sqrt(np.maximum(variance, 0)))
        return replace(estimate, value=estimate.value + self.centre)

    def _gain(self, k: int) -> Estimate:
        return self._mean(k, GAIN, self._gain_roots[k] * (self.sums.policies[k].squares[GAIN] > 0))

    @cached_property
    def _gain_roots(self) -> Floats:
        if self.sums.gain_products is None:
            return np.zeros((len(self.sums.policies), 0))
        totals = np.array([each.totals[GAIN] for each in self.sums.policies.values()])
        covariance = self._variance(self.sums.gain_products, totals)
        # As correlations, so that one wild policy cannot drown the digits of the others.
        errors = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
        variances, axes = np.linalg.eigh(covariance / errors / errors[:, None])
        return errors[:, None] * axes * np.sqrt(np.maximum(variances, 0))

    def _lean(self, k: int) -> OutcomeWeights:
        return self._leaning(k, None, WEIGHT)

    def _gain_lean(self, k: int) -> OutcomeWeights:
        return self._leaning(k, BELOW, ABOVE)

    def _leaning(self, k: int, down: int | None, up: int) -> OutcomeWeights:
        ours, sides, kept = self.sums.policies[k], [down or up, up], np.array([down is not None, True])
        totals, squares = ours.totals[sides] * kept, ours.squares[sides] * kept
        if self.sums.by_task is None:
            return OutcomeWeights(self.sums.observed, squares.sum(), totals, np.append(squares, squares.sum()))
        return OutcomeWeights.from_sums(self.sums.observed, squares.sum(), *(self._tasks[1][k, sides] * kept[:, None]))

    def _total(self, by_position: Floats) -> float:
        return float(means_by_position(by_position, self.sums.observed)[0].sum())

    def _missing_range(self, k: int) -> tuple[float, float]:
        if self.sums.observed == self.sums.episodes or self.sums.unsupported:
            return np.nan, np.nan
        ours, (worst, best) = self.sums.policies[k], self.outcome_range
        at_zero, below, above = ours.totals[GAIN] + ours.missing[GAIN], ours.missing[BELOW], ours.missing[ABOVE]
        low, high = (at_zero + above * a - below * b for a, b in ((worst, best), (best, worst)))
        return low / self.sums.episodes, high / self.sums.episodes
