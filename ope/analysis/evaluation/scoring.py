"""From one partition to its `LogSummary`.

The training sample is scored first, and that is where every model is fitted. If the log has other partitions, the
fitted models become a `PartitionScorer`, which scores each of those with the same code and fits nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.evaluation.bounds import distance_scores
from ope.analysis.evaluation.rescue import summarize_rescue
from ope.analysis.evaluation.sampling import PartitionedLog
from ope.analysis.evaluation.summaries import ContrastSummary, LogSummary, OutcomeSummary, PolicySummary
from ope.analysis.formulas import design_matrix
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import gathered_warnings, listed, shown, warn
from ope.estimators import totals
from ope.estimators.blend import why_no_blips
from ope.estimators.interface import EstimatorInput, Scorer, Scores
from ope.estimators.registry import ESTIMATORS
from ope.estimators.snmm import correction_weights
from ope.inference.clusters import Clusters
from ope.inference.small_sample import OutcomeWeights
from ope.inference.sums import ScoreSums
from ope.log.model import Log
from ope.log.outcomes import read_costs
from ope.log.randomization import Draws
from ope.models.blips import Basis
from ope.models.fit import Fit, Nuisances, fit
from ope.policy import Policy, columns_read
from ope.support import baseline_target, supported_target
from ope.tuning import TUNING

Range = tuple[float, float]


@dataclass(frozen=True)
class Request:
    """What to score for one outcome. Most attributes are `evaluate`'s arguments, after they have been checked.

    Attributes:
        baseline: None asks for values alone.
        costs: The cost columns to total beside the outcome.
        seen_range: The range of the outcome over the whole log, if a first pass found it wider than the sample's.
    """

    policies: Mapping[str, Policy]
    baseline: Policy | None
    estimator: str
    outcome: str
    features: tuple[str, ...]
    shadow: bool
    costs: Sequence[str] = ()
    model: Any = None
    basis: str | None = None
    bounds: str | None = None
    declared_range: Range | None = None
    seen_range: Range | None = None


@dataclass(frozen=True)
class ScoredPolicy:
    """One policy on one partition, with the functions that score it there.

    Attributes:
        inputs: What the estimator is given.
        scorer: Scores its value.
        total_scorers: Those fitted on the sample for its totals, by key. None on the sample itself.
    """

    inputs: EstimatorInput
    scorer: Scorer
    total_scorers: Mapping[int | str, totals.TotalScorer] | None = None

    @cached_property
    def scores(self) -> Scores:
        """The estimator's result."""
        return self.scorer(self.inputs)

    @cached_property
    def outcome_weights(self) -> Floats:
        """About how much each episode's outcome counts in the value, even if it is missing, shape [episodes]."""
        if (trace := self.scores.method.trace) is None:
            return self.inputs.all_weights[1]
        data = self.inputs.fit.trajectories
        ratios = data.decisions.ratios(self.inputs.merged[data.randomized])
        return 1 + data.decisions.by_episode(correction_weights(ratios, data.decisions.offsets, trace))

    @cached_property
    def totals_trace(self) -> float | None:
        """The lambda at which the blip model gives its reviews and costs, or None if the weights can give them."""
        has_support = OutcomeWeights.of(self.inputs.weights[1], None).effective_units >= TUNING.min_ess
        trace = self.scores.method.trace
        return None if trace is None or has_support or why_no_blips(self.inputs.data.decisions) else trace

    def amounts(self, costs: Mapping[str, Floats]) -> dict[int | str, tuple[Floats, float | None]]:
        """Return what it accumulates on each row, with the `trace` to total it by, under the keys of its totals."""
        amounts: dict[int | str, Floats] = dict(enumerate(totals.review_amounts(self.inputs), start=1))
        amounts |= {name: totals.cost_amount(self.inputs, column) for name, column in costs.items()}
        by_key = {key: (amount, self.totals_trace) for key, amount in amounts.items()}
        return by_key | {"approvals": (totals.approval_amount(self.inputs), None)}

    def summarize(self, clusters: Clusters, costs: Mapping[str, Floats], bounds_range: Range | None) -> PolicySummary:
        """Return its summary. `clusters` are those of every episode, and `costs` has cost columns by name."""
        inputs, scores, observed = self.inputs, self.scores, self.inputs.fit.observed
        cluster, weights = clusters.of_episode[observed], inputs.weights[1]
        total_scores = {
            key: self.total_scorers[key](inputs, amount)
            if self.total_scorers
            else totals.total_scores(inputs, amount, trace)
            for key, (amount, trace) in self.amounts(costs).items()
        }
        return PolicySummary(
            method=scores.method,
            uses_shadow=inputs.fit.shadow.used,
            totals_by_model=self.totals_trace is not None,
            value=ScoreSums.of(scores.values, cluster, scores.error_scores),
            misfits=tuple(ScoreSums.of(each, cluster) for each in scores.misfits),
            totals={key: ScoreSums.of(each, cluster) for key, each in total_scores.items()},
            importance_weights=OutcomeWeights.of(weights, None),
            n_following=int(np.count_nonzero(weights)),
            max_weight=float(weights.max(initial=0)),
            outcome_weights=OutcomeWeights.of(self.outcome_weights[observed], clusters.select(observed).shared),
            distances=bounds_range and distance_scores(inputs, bounds_range, clusters),
        )

    def imputed_sum(self, outcomes: Floats) -> float:
        """Return the sum of its scores over all episodes, if the missing outcomes had been these."""
        if self.inputs.fit.observed.all():
            return float(self.scores.values.sum())
        imputed = replace(self.inputs, fit=self.inputs.fit.impute(self.inputs.log, outcomes))
        return float(self.scorer(imputed).values.sum())


def summarize_contrast(ours: ScoredPolicy, base: ScoredPolicy, clusters: Clusters, span: Range) -> ContrastSummary:
    """Compare a policy with the baseline on one partition. `span` is the outcome's range."""
    fitted, weights = ours.inputs.fit, ours.outcome_weights - base.outcome_weights
    low, high = span
    imputations = np.where(weights > 0, low, high), np.where(weights > 0, high, low)
    has_model = ours.scores.method.trace is not None or base.scores.method.trace is not None
    if has_model and fitted is base.inputs.fit:
        # Two blip models weight every episode a little differently, but only an episode in which the policies
        # disagree about a drawn arm is evidence about their difference.
        data = fitted.trajectories
        disagree = (data.drawn(ours.inputs.merged) != data.drawn(base.inputs.merged))[data.randomized]
        weights = np.where(data.decisions.by_episode(1.0 * disagree) > 0, weights, 0.0)
    observed, mine, theirs = clusters.select(fitted.observed), ours.inputs.probabilities, base.inputs.probabilities
    return ContrastSummary(
        differs=bool(((mine != theirs) & ~(np.isnan(mine) & np.isnan(theirs))).any()),
        outcome_weights=OutcomeWeights.of(weights[fitted.observed], observed.shared),
        extreme_gains=np.array([ours.imputed_sum(each) - base.imputed_sum(each) for each in imputations]),
        rescue=summarize_rescue(ours.inputs, base.inputs, observed),
    )


# Takes a policy's name (None for the baseline) and its probabilities.
Prepare = Callable[[str | None, Floats], ScoredPolicy]


def _summarize_partition(
    request: Request, log: Log, clusters: Clusters, fitted: Fit, prepare: Prepare, centre: float, span: Range
) -> LogSummary:
    """Score the baseline and then each policy in turn, so that only two policies' arrays are in memory at once."""
    costs, bounds_range = {name: read_costs(log, name) for name in request.costs}, span if request.bounds else None
    base_probabilities = None if request.baseline is None else baseline_target(request.baseline, log)
    base = None if base_probabilities is None else prepare(None, base_probabilities)
    policies, contrasts = {}, {}
    for name, policy in request.policies.items():
        scored = prepare(name, supported_target(name, policy, log))
        policies[name] = scored.summarize(clusters, costs, bounds_range)
        if base is not None:
            contrasts[name] = summarize_contrast(scored, base, clusters, span)
    draws = [Draws.of(log, arm) for arm in range(1, log.n_arms)]
    return LogSummary(
        outcome=OutcomeSummary.of(log, fitted.totals, clusters, centre, request.declared_range or request.seen_range),
        policies=policies,
        baseline=base and base.summarize(clusters, costs, bounds_range),
        contrasts=base and contrasts,
        approval_test=fitted.approval_test,
        failed_screening=log.propensity_mismatch,
        draws=np.array([[each.centred.sum(), each.variance.sum()] for each in draws]),
        features_note=fitted.nuisances.features_note(),
        warnings=[],
    )


class _SampleFits:
    """The training sample's fits: one with shadow verdicts, and one without if some policy cannot use them."""

    def __init__(self, request: Request, parts: PartitionedLog) -> None:
        self.request, self.parts = request, parts
        self.by_shadow: dict[bool, tuple[Fit, Basis | None]] = {}

    def fit(self, shadow: bool) -> tuple[Fit, Basis | None]:
        """Return the fit, and the user's blip basis at its decisions."""
        if shadow not in self.by_shadow:
            request, log = self.request, self.parts.sample
            fitted = fit(log, request.outcome, request.features, shadow, request.model)
            rows = fitted.trajectories.randomized
            has_basis = request.basis is not None and rows.any()
            basis = Basis(design_matrix(request.basis, log, rows).to_numpy()) if has_basis else None
            self.by_shadow[shadow] = fitted, basis
        return self.by_shadow[shadow]

    def prepare(self, name: str | None, probabilities: Floats) -> ScoredPolicy:
        """Pair a policy with the fit that it can use."""
        request, log = self.request, self.parts.sample
        policy = request.baseline if name is None else request.policies[name]
        assert policy is not None
        if changed := columns_read(policy, log) & self.fit(request.shadow)[0].shadow.changed_by_approval:
            warn(
                Code.SHADOW_NOT_USED,
                f"Policy {shown(policy if name is None else name)} reads {listed(sorted(changed))}, which an approval "
                "changes, so it is scored with full importance weights and not with shadow verdicts.",
            )
        fitted, basis = self.fit(request.shadow and not changed)
        inputs = EstimatorInput(log, fitted, probabilities, basis, self.parts.size_in_samples)
        return ScoredPolicy(inputs, ESTIMATORS[request.estimator].score)


@dataclass(frozen=True)
class _FittedPolicy:
    nuisances: Nuisances
    scorer: Scorer
    total_scorers: dict[int | str, totals.TotalScorer]


@dataclass(frozen=True)
class PartitionScorer:
    """Scores any partition with the models that were fitted on the training sample. It is what runs on a worker."""

    request: Request
    nuisances: Nuisances
    policies: dict[str | None, _FittedPolicy]
    centre: float
    span: Range

    def __call__(self, log: Log, clusters: Clusters) -> LogSummary:
        """Return the partition's summary."""
        fits = {self.nuisances.uses_shadow: self.nuisances.predict(log)}

        def prepare(name: str | None, probabilities: Floats) -> ScoredPolicy:
            policy = self.policies[name]
            if (shadow := policy.nuisances.uses_shadow) not in fits:
                fits[shadow] = policy.nuisances.predict(log)
            return ScoredPolicy(EstimatorInput(log, fits[shadow], probabilities), policy.scorer, policy.total_scorers)

        with gathered_warnings(pass_on=False) as warnings:
            fitted = fits[self.nuisances.uses_shadow]
            summary = _summarize_partition(self.request, log, clusters, fitted, prepare, self.centre, self.span)
        return replace(summary, warnings=[*log.concerns, *warnings])


def score_sample(request: Request, parts: PartitionedLog) -> tuple[LogSummary, PartitionScorer]:
    """Fit every model on the training sample. Returns the sample's summary, and the scorer for other partitions."""
    fits, log = _SampleFits(request, parts), parts.sample
    for_partitions = ESTIMATORS[request.estimator].for_partitions
    policies: dict[str | None, _FittedPolicy] = {}

    def prepare(name: str | None, probabilities: Floats) -> ScoredPolicy:
        scored = fits.prepare(name, probabilities)
        if for_partitions and parts.has_other_partitions:
            amounts = scored.amounts({cost: read_costs(log, cost) for cost in request.costs})
            total_scorers = {key: totals.total_scorer(scored.inputs, *each) for key, each in amounts.items()}
            policies[name] = _FittedPolicy(scored.inputs.fit.nuisances, for_partitions(scored.inputs), total_scorers)
        return scored

    with gathered_warnings(pass_on=False) as warnings:
        fitted, _ = fits.fit(request.shadow)
        centre = float(np.nanmean(fitted.totals))
        span = request.declared_range or request.seen_range or fitted.outcome_range
        summary = _summarize_partition(request, log, parts.sample_clusters, fitted, prepare, centre, span)
    request = request if summary.baseline else replace(request, baseline=None)
    return replace(summary, warnings=warnings), PartitionScorer(request, fitted.nuisances, policies, centre, span)


def contrast_policies(parts: PartitionedLog, request: Request, policy: str, rival: str) -> ContrastSummary:
    """Compare two of the request's policies with each other. The log must be in memory."""
    fits, log = _SampleFits(request, parts), parts.sample
    with gathered_warnings(pass_on=False):  # `evaluate` has given them all
        ours, theirs = (
            fits.prepare(name, supported_target(name, request.policies[name], log)) for name in (policy, rival)
        )
        return summarize_contrast(ours, theirs, parts.sample_clusters, ours.inputs.fit.outcome_range)
