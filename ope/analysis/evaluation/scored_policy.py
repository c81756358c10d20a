"""One policy on one partition: its scores, and their reduction to a `PolicySummary`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ope.analysis.evaluation.bounds import distance_scores
from ope.analysis.evaluation.rescue import first_disagreements, paired_changes, summarize_rescue
from ope.analysis.evaluation.summaries import ContrastSummary, PolicySummary
from ope.arrays import Floats, Range
from ope.estimators import totals
from ope.estimators.interface import EstimatorInput, Scorer, Scores
from ope.estimators.overlap import Overlap, follow_probabilities
from ope.estimators.paths import path_estimate
from ope.estimators.snmm import correction_weights
from ope.inference.clusters import Clusters
from ope.inference.estimate import effective_sample_size
from ope.inference.small_sample import OutcomeWeights
from ope.inference.sums import ScoreSums
from ope.models.fit import Fit
from ope.tuning import TUNING


@dataclass(frozen=True)
class ScoredPolicy:
    """One policy on one partition, with the functions that score it there.

    Attributes:
        inputs: What the estimator is given.
        scorer: Scores the policy's value.
        total_scorers: Score each of its `amounts`, by name, with models that were fitted on the training sample.
            On the sample itself this is None, and the models are fitted as they are needed.
    """

    inputs: EstimatorInput
    scorer: Scorer
    total_scorers: Mapping[str, totals.TotalScorer] | None = None

    def summarize(self, clusters: Clusters, costs: Mapping[str, Floats], bounds_range: Range | None) -> PolicySummary:
        """Return the policy's summary, without a contrast.

        Args:
            clusters: The cluster of every episode, with or without an outcome.
            costs: The cost columns, by name.
            bounds_range: The outcome's range if finite-sample bounds were asked for, and otherwise None.
        """
        inputs, scores, observed = self.inputs, self.scores, self.inputs.fit.observed
        cluster, weights = clusters.of_episode[observed], inputs.weights[1]
        branches = inputs.log.branches
        total_sums, nothing = {}, ScoreSums.of(np.zeros(len(cluster)), cluster)
        for name, amount, trace in self.amounts(costs):
            if self.total_scorers is None and not amount.any():  # of many arms, a policy takes only a few
                total_sums[name] = nothing
            elif self.total_scorers is None:
                total_sums[name] = ScoreSums.of(totals.total_scores(inputs, amount, trace), cluster)
            else:
                total_sums[name] = ScoreSums.of(self.total_scorers[name](inputs, amount), cluster)
        return PolicySummary(
            method=scores.method,
            arms=inputs.log.arms,
            uses_shadow=inputs.fit.shadow.used or bool(branches and branches.shares_arms(inputs.log.arm)),
            totals_by_model=self.totals_trace is not None,
            value=ScoreSums.of(scores.values, cluster, scores.error_scores),
            misfits=tuple(ScoreSums.of(each, cluster) for each in scores.misfits),
            totals=total_sums,
            overlap=Overlap.of(self.follow_probabilities[observed]),
            hidden_ratios=self._hidden_ratios(),
            importance_weights=OutcomeWeights.of(self._once_per_path(inputs.all_weights[1])[observed], None),
            n_following=int(np.count_nonzero(weights)),
            max_weight=float(weights.max(initial=0)),
            outcome_weights=_with_outcomes(self.outcome_weights, inputs.fit, clusters),
            distances=bounds_range and distance_scores(inputs, bounds_range, clusters),
        )

    def _once_per_path(self, weights: Floats) -> Floats:
        return branches.by_path(weights) if (branches := self.inputs.log.branches) else weights

    def _hidden_ratios(self) -> Floats:
        data = self.inputs.fit.trajectories
        if data.logged.shape[1] == 2 or not (hidden := np.isnan(data.logged.sum(axis=1))).any():
            return np.zeros(3)
        ratios = data.ratios(self.inputs.merged)[hidden]
        return np.array([len(ratios), ratios.sum(), ratios @ ratios])

    @cached_property
    def scores(self) -> Scores:
        """The estimator's result."""
        return self.scorer(self.inputs)

    @cached_property
    def follow_probabilities(self) -> Floats:
        """How likely each episode was to follow the policy, shape [episodes]."""
        return follow_probabilities(self.inputs)

    def amounts(self, costs: Mapping[str, Floats]) -> Iterator[tuple[str, Floats, float | None]]:
        """Yield (name, amount on each row, `trace` to total it with) for each of `PolicySummary.totals`."""
        yield "approvals", totals.approval_amount(self.inputs), None
        for arm, amount in enumerate(totals.arm_amounts(self.inputs)):
            yield f"arm_{arm}", amount, self.totals_trace
        for name, column in costs.items():
            yield name, totals.cost_amount(self.inputs, column), self.totals_trace

    @cached_property
    def totals_trace(self) -> float | None:
        """The lambda at which the blip model estimates reviews and costs, or None if importance weights do."""
        has_support = effective_sample_size(self.inputs.weights[1]) >= TUNING.min_ess
        trace = self.scores.method.trace
        return None if trace is None or has_support or self.inputs.why_no_blips else trace

    @cached_property
    def outcome_weights(self) -> Floats:
        """The approximate weight of each episode's outcome in the value, even a missing one, shape [episodes]."""
        if (regime := self.inputs.regime) is not None:
            return self._once_per_path(path_estimate(self.inputs.log, regime, self.inputs.fit.totals)[1])
        if (trace := self.scores.method.trace) is None:
            return self._once_per_path(self.inputs.all_weights[1])
        data = self.inputs.fit.trajectories
        ratios = data.decisions.ratios(self.inputs.merged[data.randomized])
        return 1 + data.decisions.by_episode(correction_weights(ratios, data.decisions.offsets, trace))

    def imputed_sum(self, outcomes: Floats) -> float:
        """Return the sum of its scores over all episodes, if the missing outcomes had been these."""
        if self.inputs.fit.observed.all():
            return float(self.scores.values.sum())
        imputed = replace(self.inputs, fit=self.inputs.fit.impute(self.inputs.log, outcomes))
        return float(self.scorer(imputed).values.sum())


def summarize_contrast(ours: ScoredPolicy, base: ScoredPolicy, clusters: Clusters, span: Range) -> ContrastSummary:
    """Compare a policy with the baseline on one partition. `span` is the outcome's range."""
    fitted, weights = ours.inputs.fit, ours.outcome_weights - base.outcome_weights
    data, (low, high) = fitted.trajectories, span
    # The missing outcomes at their worst for the gain, and then at their best.
    favours = weights[branches.first_on_path] > 0 if (branches := ours.inputs.log.branches) else weights > 0
    imputations = np.where(favours, low, high), np.where(favours, high, low)
    if branches:  # Rounding must not make a shared path count as evidence.
        weights = np.where(np.abs(weights) > 1e-9, weights, 0.0)
    has_model = ours.scores.method.trace is not None or base.scores.method.trace is not None
    if has_model and fitted is base.inputs.fit:
        # Two blip models weight every episode a little differently, but only an episode in which the policies
        # disagree about a drawn arm is evidence about their difference.
        disagree = (data.drawn(ours.inputs.merged) != data.drawn(base.inputs.merged))[data.randomized]
        weights = np.where(data.decisions.by_episode(1.0 * disagree) > 0, weights, 0.0)
    observed = clusters.select(fitted.observed)
    mine, theirs = ours.inputs.probabilities, base.inputs.probabilities
    # An episode in which the two would act alike says nothing about the gain, so it needs no overlap.
    follows = np.ones(len(fitted.observed))
    differ = data.episode_of_row[first_disagreements(ours.inputs.intended, base.inputs.intended, data.offsets)]
    follows[differ] = np.minimum(ours.follow_probabilities, base.follow_probabilities)[differ]
    return ContrastSummary(
        overlap=Overlap.of(follows[fitted.observed]),
        differs=ours.inputs.regime != base.inputs.regime
        or not np.array_equal(mine, theirs, equal_nan=bool(np.isnan(theirs.sum()))),  # equal_nan is slow
        outcome_weights=_with_outcomes(weights, fitted, clusters),
        extreme_gains=np.array([ours.imputed_sum(each) - base.imputed_sum(each) for each in imputations]),
        rescue=summarize_rescue(ours.inputs, base.inputs, observed),
        paired=paired_changes(ours.inputs, base.inputs, clusters),
    )


def _with_outcomes(weights: Floats, fitted: Fit, clusters: Clusters) -> OutcomeWeights:
    """Summarize the weights, shape [episodes], of the episodes that have an outcome."""
    known = fitted.observed
    return OutcomeWeights.of(weights[known], clusters.select(known).shared, fitted.totals[known], fitted.outcome_range)
