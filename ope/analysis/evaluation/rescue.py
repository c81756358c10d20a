"""Bounds on the share of episodes that a policy rescues, and on the share that it harms, for a binary outcome.

No log shows how one episode would have ended under both the policy and the baseline. But the two share a trajectory
until they first choose differently. From that row on, their two success probabilities bound how often their outcomes
differ (the Frechet bounds). Any rule for choosing between the bounds gives a valid one, so the outcome model can only
make them tighter (Kallus, 2022). Branches do run both, and so give the shares themselves.
"""

import numpy as np

from ope.analysis.evaluation.summaries import RescueSummary
from ope.arrays import Floats, Ints, compiled
from ope.estimators.interface import EstimatorInput
from ope.estimators.paths import paired_differences
from ope.estimators.weighting import dr_scores
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate
from ope.inference.small_sample import OutcomeWeights, adjust_for_skew, allow_for_unseen_event
from ope.inference.sums import ScoreSums

RESCUE_COLUMNS = ("rescue_low", "rescue_high", "harm_low", "harm_high")
_LEVEL = 1 - 0.05 / 3  # each limit is the best of up to three
_TIE = 1e-9  # paired outcomes that are this close count as equal


def summarize_rescue(policy: EstimatorInput, base: EstimatorInput, clusters: Clusters) -> RescueSummary | None:
    """Return the scores for the Frechet bounds. None if the outcome is not binary, or the two use different fits."""
    if policy.fit is not base.fit or not policy.fit.binary or (policy.regime, base.regime) != (None, None):
        return None
    data, cluster = policy.data, clusters.of_episode
    rows = first_disagreements(policy.target, base.target, data.offsets)
    weight, episode, q = policy.weights[0][rows], data.episode_of_row[rows], data.q.take(rows, axis=0)
    success = [dr_scores(data, side.target, starts=rows) for side in (policy, base)]
    predicted = [np.einsum("ij,ij->i", np.nan_to_num(side.target.take(rows, axis=0)), q) for side in (policy, base)]

    def by_episode(scores: Floats | float) -> Floats:
        return np.bincount(episode, weight * scores, len(cluster)).astype(float)

    def frechet(succeeds: int, fails: int) -> tuple[ScoreSums, ScoreSums]:
        """Bound the share of episodes in which one side succeeds and the other fails."""
        lower = (predicted[succeeds] > predicted[fails]) * (success[succeeds] - success[fails])
        upper = np.where(predicted[succeeds] < 1 - predicted[fails], success[succeeds], 1 - success[fails])
        return ScoreSums.of(by_episode(lower), cluster), ScoreSums.of(by_episode(upper), cluster)

    return RescueSummary(frechet(0, 1), frechet(1, 0), OutcomeWeights.of(by_episode(1.0), clusters.shared))


def paired_changes(
    policy: EstimatorInput, base: EstimatorInput, clusters: Clusters
) -> tuple[Estimate, Estimate] | None:
    """Return the shares of roots whose outcome is higher and lower under the policy, or None if they are not paired."""
    if policy.regime is None or base.regime is None:
        return None
    differences, _ = paired_differences(policy.log, policy.regime, base.regime, policy.fit.totals)
    if (known := np.isfinite(differences)).sum() < 2:
        return None
    cluster, weights = clusters.of_episode[known], OutcomeWeights.of(np.ones(known.sum()), clusters.of_episode[known])

    def share(changed: np.ndarray) -> Estimate:
        estimate = adjust_for_skew(Estimate.from_scores(changed.astype(float), cluster))
        return allow_for_unseen_event(estimate, weights, 1.0 if changed.mean() < 0.5 else -1.0)

    return share(differences[known] > _TIE), share(differences[known] < -_TIE)


def paired_columns(rise: Estimate, fall: Estimate, lower_is_better: bool) -> dict[str, float]:
    """Return rescue and harm as points, with their 95% intervals in the columns that otherwise hold bounds."""
    rescue, harm = (fall, rise) if lower_is_better else (rise, fall)
    ends = np.clip([*rescue.interval(), *harm.interval()], 0, 1).tolist()
    return {"rescue": rescue.value, "harm": harm.value, **dict(zip(RESCUE_COLUMNS, ends, strict=True))}


def rescue_columns(
    gain: Estimate, value: Estimate, base_value: Estimate, frechet: RescueSummary | None, lower_is_better: bool
) -> dict[str, float]:
    """Return 95% outer limits on rescue and harm. Without `frechet`, they come from the two values alone."""
    gain_low, gain_high = gain.interval(_LEVEL)
    (our_low, our_high), (base_low, base_high) = value.interval(_LEVEL), base_value.interval(_LEVEL)
    rise, fall = [gain_low, min(our_high, 1 - base_low)], [-gain_high, min(base_high, 1 - our_low)]
    if frechet is not None:
        for limits, (lower, upper) in ((rise, frechet.rise), (fall, frechet.fall)):
            limits[0] = max(limits[0], lower.estimate().interval(_LEVEL)[0])
            cautious_upper = allow_for_unseen_event(upper.estimate(), frechet.weights, 1.0)
            limits[1] = min(limits[1], cautious_upper.interval(_LEVEL)[1])
    ends = np.clip([*fall, *rise] if lower_is_better else [*rise, *fall], 0, 1)
    ends[1::2] = np.maximum(ends[1::2], ends[::2])  # noise must not put an upper limit below its lower limit
    return dict(zip(RESCUE_COLUMNS, ends.tolist(), strict=True))


@compiled
def first_disagreements(ours: Floats, theirs: Floats, offsets: Ints) -> Ints:
    """Return the first row on which the two policies differ, for each episode that has one."""
    found, count = np.empty(len(offsets), dtype=np.int64), 0
    for episode in range(len(offsets) - 1):
        for row in range(offsets[episode], offsets[episode + 1]):
            differ = False
            for arm in range(ours.shape[1]):
                differ |= abs(ours[row, arm] - theirs[row, arm]) > 1e-12
            if differ:
                found[count], count = row, count + 1
                break
    return found[:count]
