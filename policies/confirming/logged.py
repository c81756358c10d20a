"""Contrasts from a confirmation log: an A/B test of whole episodes, or a randomized trial."""

from collections.abc import Sequence

import numpy as np

import ope
from ope.arrays import Bools, Floats, episode_sums
from ope.diagnostics import unreliable
from ope.errors import LogError, listed, shown
from ope.files.names import find_name
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate
from ope.policy import Policy, target_probabilities
from ope.prices import cost_by_treatment
from policies.confirming.contrast import Contrast, mean_difference

GROUP = "policy"
_LEAST_IN_A_GROUP = 20

Cost = float | Sequence[float]


def group_column(log: ope.Log) -> str | None:
    """The column that says which policy ran each episode, if no coin was flipped within episodes."""
    return None if log.randomized.any() else find_name(GROUP, log.rows.columns)


def randomized_contrast(
    log: ope.Log,
    policy: Policy,
    rival: Policy,
    cost: Cost,
    outcomes: list[str],
    cluster: str | None,
    shadow: str | bool,
) -> Contrast:
    """By dr, since a confirmation should not lean on a model."""
    if not log.randomized.any():
        raise LogError(
            f"{log.source}: has no coins, and no {shown(GROUP)} column to say which policy ran each episode. Run both "
            f"policies, picking one at random for each episode, and name that column with --map THEIRS={GROUP}."
        )
    named = {"the policy": policy}
    result = ope.evaluate(log, named, baseline=rival, estimator="dr", cluster=cluster, shadow=shadow, outcomes=outcomes)
    row, (name,) = result.to_frame().iloc[0], named
    return Contrast(
        episodes=log.n_episodes,
        value=row["value"],
        rival_value=row["value"] - row["gain"],
        reviews=row["reviews"],
        extra_reviews=result.gain(name, "reviews").value,
        gain=result.gain(name),
        net_gain=result.net_gain(name, cost),
        guards={outcome: result.gain(name, outcome) for outcome in outcomes[1:]},
        doubt="; ".join(map(str, unreliable(result._diagnostics(name)))),
    )


def split_contrast(
    log: ope.Log, column: str, policy: Policy, rival: Policy, cost: Cost, outcomes: list[str], clusters: Clusters
) -> Contrast:
    """A difference of means. Tasks that ran under both policies are paired by clustering on them."""
    ours = _episodes_of(log, column, policy, rival)
    share = np.where(ours, 1 / ours.mean(), -1 / (1 - ours.mean()))

    def difference(values: Floats, seen: Floats) -> Estimate:
        means = values[ours].mean(), values[~ours].mean()
        scores = means[0] - means[1] + share * (values - np.where(ours, *means))
        return mean_difference(scores, clusters.of_episode, seen * np.abs(share).max(), early=True)

    results, reviews = log.outcomes(outcomes[0]), episode_sums((log.arm > 0).astype(float), log.offsets)
    spent = episode_sums(np.append(0.0, cost_by_treatment(cost, log.n_arms))[log.arm], log.offsets)
    few = min(ours.sum(), (~ours).sum()) < _LEAST_IN_A_GROUP
    return Contrast(
        episodes=log.n_episodes,
        value=float(results[ours].mean()),
        rival_value=float(results[~ours].mean()),
        reviews=float(reviews[ours].mean()),
        extra_reviews=float(reviews[ours].mean() - reviews[~ours].mean()),
        gain=difference(results, results),
        net_gain=difference(results - spent, results),
        guards={name: difference(log.outcomes(name), log.outcomes(name)) for name in outcomes[1:]},
        doubt=f"one policy has run under {_LEAST_IN_A_GROUP} episodes" * bool(few),
    )


def _episodes_of(log: ope.Log, column: str, policy: Policy, rival: Policy) -> Bools:
    """Those that the policy ran. Which label is whose shows in their arms, and this checks that both were frozen."""
    labels = log.by_episode(column)
    if labels.nunique() != 2 or labels.isna().any():
        raise LogError(
            f"{log.source}: {shown(column)} has the values {listed(labels.unique())}. Give every episode one of two: "
            "one for the policy, and one for the baseline."
        )
    first = (labels == labels.iloc[0]).to_numpy()
    strays = [
        episode_sums(
            1.0 * (target_probabilities(str(each), each, log)[np.arange(len(log.arm)), log.arm] == 0), log.offsets
        )
        > 0
        for each in (policy, rival)
    ]
    wrong = [np.where(ours, *strays) for ours in (first, ~first)]
    if wrong[0].any() and wrong[1].any():
        episodes = log.by_episode("episode")[min(wrong, key=np.sum)]
        raise LogError(
            f"{log.source}: in {len(episodes):,} episodes ({listed(episodes, 3)}), the arms are not those that the "
            "policy or the baseline gives. Check that these are the two that ran, and that neither changed."
        )
    if not wrong[0].any() and not wrong[1].any():
        raise LogError(f"{log.source}: the two policies have not yet acted differently. Log more episodes.")
    return ~first if wrong[0].any() else first
