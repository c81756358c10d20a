"""Contrasts from a confirmation log, which is either a randomized trial or an A/B test of whole episodes."""

from collections.abc import Sequence

import numpy as np

import ope
from ope.arrays import Bools, Floats, episode_sums
from ope.errors import LogError, listed, shown
from ope.files.names import find_name
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate
from ope.log.outcomes import Outcome
from ope.policy import Policy, target_probabilities
from ope.prices import cost_by_treatment
from policies.confirming.contrast import Contrast, check_size, estimate_mean

Cost = float | Sequence[float]


def randomized_contrast(
    log: ope.Log, policy: Policy, rival: Policy, cost: Cost, outcomes: list[Outcome], cluster: str, shadow: str | bool
) -> Contrast:
    """Compare the policies by the doubly robust estimator, which is unbiased even if its model is wrong.

    `outcomes` has the main outcome first, and then the guards.
    """
    name = "the policy"
    result = ope.evaluate(
        log,
        {name: policy},
        baseline=rival,
        estimator="dr",
        cluster=cluster,
        shadow=shadow,
        outcomes=[each.name for each in outcomes],
        lower_is_better=[each.name for each in outcomes if each.lower_is_better],
    )
    row = result.table.iloc[0]
    return Contrast(
        outcome=outcomes[0],
        episodes=log.n_episodes,
        value=row["value"],
        rival_value=row["value"] - row["gain"],
        reviews=row["reviews"],
        extra_reviews=result.gain(name, "reviews").value,
        gain=result.gain(name),
        net_gain=result.net_gain(name, cost),
        guards={guard: result.gain(name, guard.name) for guard in outcomes[1:]},
        diagnostics=result._diagnostics(name),
    )


def ab_contrast(
    log: ope.Log, policy: Policy, rival: Policy, cost: Cost, outcomes: list[Outcome], clusters: Clusters
) -> Contrast:
    """Compare the policies by a difference of means. Clustering by task pairs the tasks that ran under both.

    `outcomes` has the main outcome first, and then the guards.
    """
    ours = _episodes_of_policy(log, policy, rival)
    weight = np.where(ours, 1 / ours.mean(), -1 / (1 - ours.mean()))

    def difference(outcome: Outcome, spent: Floats | float = 0.0) -> Estimate:
        results = log.outcomes(outcome.name)
        values = results - outcome.sign * spent
        means = values[ours].mean(), values[~ours].mean()
        scores = means[0] - means[1] + weight * (values - np.where(ours, *means))
        return estimate_mean(scores, clusters.of_episode, results * np.abs(weight).max(), early=True)

    outcome, *guards = outcomes
    results, reviews = log.outcomes(outcome.name), episode_sums((log.arm > 0).astype(float), log.offsets)
    spent = episode_sums(np.append(0.0, cost_by_treatment(cost, log.n_arms))[log.arm], log.offsets)
    return Contrast(
        outcome=outcome,
        episodes=log.n_episodes,
        value=results[ours].mean(),
        rival_value=results[~ours].mean(),
        reviews=reviews[ours].mean(),
        extra_reviews=reviews[ours].mean() - reviews[~ours].mean(),
        gain=difference(outcome),
        net_gain=difference(outcome, spent),
        guards={guard: difference(guard) for guard in guards},
        diagnostics=check_size(min(ours.sum(), (~ours).sum()), clusters),
    )


def _episodes_of_policy(log: ope.Log, policy: Policy, rival: Policy) -> Bools:
    """Mark the episodes of an A/B test that ran under `policy`, shape [episodes].

    The `policy` column may use any two labels. The logged arms show which label is which policy, and also that
    neither policy changed during the test.
    """
    if (column := find_name("policy", log.rows.columns)) is None:
        raise LogError(
            f"{log.source}: has no randomized decisions, and no 'policy' column to say which policy ran each episode. "
            "Run both policies, picking one at random for each episode, and name that column with --map THEIRS=policy."
        )
    labels = log.by_episode(column)
    if labels.nunique() != 2 or labels.isna().any():
        raise LogError(
            f"{log.source}: {shown(column)} has the values {listed(labels.unique())}. Give every episode one of two "
            "values: one for the policy, and one for the baseline."
        )

    def contradicts(candidate: Policy) -> Bools:
        """Mark the episodes with an arm that the candidate could not have taken."""
        probability = target_probabilities(str(candidate), candidate, log)[np.arange(len(log.arm)), log.arm]
        return episode_sums((probability == 0).astype(float), log.offsets) > 0

    first, contradictions = (labels == labels.iloc[0]).to_numpy(), (contradicts(policy), contradicts(rival))
    # The episodes that would be impossible if the first label meant the policy, and if it meant the rival.
    if_policy, if_rival = np.where(first, *contradictions), np.where(~first, *contradictions)
    if if_policy.any() and if_rival.any():
        episodes = log.by_episode("episode")[min(if_policy, if_rival, key=np.sum)]
        raise LogError(
            f"{log.source}: in {len(episodes):,} episodes ({listed(episodes, 3)}), the arms are not those that the "
            "policy or the baseline gives. Check that these are the two that ran, and that neither changed."
        )
    if not if_policy.any() and not if_rival.any():
        raise LogError(f"{log.source}: the two policies have not yet acted differently. Log more episodes.")
    return ~first if if_policy.any() else first
