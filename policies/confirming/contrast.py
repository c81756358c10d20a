"""Comparing a policy with one rival in each design: a randomized log, a bare A/B log, or paired rollouts.

A randomized log has a draw at each call, or regimes. A bare A/B log has only a column that labels its two policies.

In every function here, `outcomes` has the main outcome first, and then the guards, which must not get worse.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd

import ope
from ope.arrays import Bools, Floats, Ints, at_arm, episode_sums
from ope.diagnostics import Code, Diagnostic, is_trusted
from ope.errors import LogError, listed, shown, warn
from ope.files.names import find_name
from ope.inference.clusters import Clusters, cluster_diagnostics
from ope.inference.estimate import Estimate, weighted_sum
from ope.inference.small_sample import OutcomeWeights, allow_for_unseen_event, tail_diagnostics
from ope.log.dependence import find_dependence
from ope.log.outcomes import Outcome, cost_names, read_costs
from ope.log.regimes import Regimes, shares_of
from ope.log.targets import target_probabilities
from ope.policy import Policy
from ope.prices import price_by_arm
from policies.confirming.accounting import Accounting
from policies.learning.objective import Objective
from policies.utility import REVIEWS, result_column

_MIN_EPISODES = 20  # for each policy, when policies are run directly


@dataclass(frozen=True)
class Contrast:
    """A policy's estimated differences from one rival. Every gain keeps the sign of its own outcome."""

    value: float
    rival_value: float
    reviews: float
    extra_reviews: float
    gains: list[tuple[Outcome, Estimate]]  # the main outcome first, and then the guards
    net_gain: Estimate  # the main gain, made worse by the cost of the extra reviews
    diagnostics: list[Diagnostic]
    assumptions: tuple[str, ...] = ()  # sentences on what the intervals rest on

    def decide(self, level: float, least_gain: float) -> tuple[str, str]:
        """Return the verdict and the reason to stop, which is "" if there is none. Intervals are taken at `level`."""

        def improvement(outcome: Outcome, gain: Estimate) -> list[float]:
            """Return the gain's interval, signed so that higher is better."""
            return sorted(outcome.sign * end for end in gain.interval(level))

        is_worse, *guards_are_worse = (improvement(*each)[1] < 0 for each in self.gains)
        low, high = improvement(self.gains[0][0], self.net_gain)
        if not is_trusted(self.diagnostics):
            return "undecided", ""
        if any(guards_are_worse):
            return "refuted", "harm"
        if low > 0:
            return "confirmed", "success"
        if high < 0:
            return "refuted", "harm" if is_worse else "futility"
        return "undecided", "futility" if high < least_gain else ""

    def row(self, episodes: int, level: float, least_gain: float) -> dict[str, Any]:
        """Return its row of a `Confirmation`."""
        (outcome, gain), *guards = self.gains
        row: dict[str, Any] = {"value": self.value, "rival_value": self.rival_value}
        row |= gain.columns("gain", "", level) | {"reviews": self.reviews, "extra_reviews": self.extra_reviews}
        row |= self.net_gain.columns("net_gain", "net_", level)
        for guard, change in guards:
            row |= change.columns(f"{guard.name}_gain", f"{guard.name}_", level)
        row["verdict"], row["stop"] = self.decide(level, least_gain)
        return row | {"episodes": episodes, "better": outcome.better, "diagnostics": self.diagnostics}


def randomized_contrast(
    log: ope.Log,
    policy: Policy,
    rival: Policy,
    accounting: Accounting,
    outcomes: list[Outcome],
    cluster: str,
    shadow: str | bool,
) -> Contrast:
    """Compare the policies by the doubly robust estimator, which is unbiased even if its model is wrong."""
    name = "the policy"
    result = ope.evaluate(
        log,
        {name: policy},
        baseline=rival,
        estimator="dr" if log.regimes is None else "auto",  # with regimes, auto is dr that keeps the pairing by task
        cluster=cluster,
        shadow=shadow,
        outcomes=[*(each.name for each in outcomes), *accounting.columns],
        lower_is_better=[each.name for each in outcomes if each.lower_is_better],
    )
    row, main = result.table.iloc[0], outcomes[0]
    objective = Objective(main, price_by_arm(accounting.cost, log.arms), dict(accounting.utility) or None)
    net_gain = objective.net_gain(result, name)
    net_gain = weighted_sum([net_gain], [main.sign]) if accounting.utility else net_gain
    diagnostics = result._diagnostics(name) + accounting.over_budget(lambda column: result.value(name, column))

    def gain(outcome: Outcome, estimate: Estimate) -> Estimate:
        """Allow for a rare loss, as in any A/B test. `evaluate` does so only if most outcomes are the same."""
        if log.regimes is None or any(estimate._unseen):
            return estimate
        weight = max(side.max_weight for side in result._comparisons[name].sides)
        return allow_for_rare_loss(estimate, weight * log.outcomes(outcome.name), log.n_episodes)

    return Contrast(
        value=row["value"],
        rival_value=row["value"] - row["gain"],
        reviews=row["reviews"],
        extra_reviews=result.gain(name, "reviews").value,
        gains=[(each, gain(each, result.gain(name, each.name))) for each in outcomes],
        net_gain=gain(main, net_gain),
        # Drift asks for fresh episodes, and these are fresh. Both policies met the same trend.
        diagnostics=[each for each in diagnostics if each.code is not Code.DRIFT],
        assumptions=result._assumptions,
    )


def ab_contrast(
    log: ope.Log, policy: Policy, rival: Policy, accounting: Accounting, outcomes: list[Outcome], clusters: Clusters
) -> Contrast:
    """Compare the policies by a difference of means. Clustering by task pairs the tasks that ran under both."""
    ours = _episodes_of_policy(log, policy, rival)
    weight = np.where(ours, 1 / ours.mean(), -1 / (1 - ours.mean()))

    def difference(outcome: Outcome, spent: Floats | float = 0.0) -> Estimate:
        """Return the gain in this outcome, after paying what each episode `spent` on reviews."""
        results = log.outcomes(outcome.name)
        values = results - outcome.sign * spent
        means = values[ours].mean(), values[~ours].mean()
        scores = means[0] - means[1] + weight * (values - np.where(ours, *means))
        return estimate_mean(scores, clusters.of_episode, results * np.abs(weight).max(), early=True)

    results, reviews = log.outcomes(outcomes[0].name), episode_sums((log.arm > 0).astype(float), log.offsets)

    def totals(name: str) -> Floats:
        column = result_column(log, name)
        if column in cost_names(log):
            return episode_sums(read_costs(log, column), log.offsets)
        return reviews if column == REVIEWS else log.outcomes(column)

    spent = episode_sums(price_by_arm(accounting.cost, log.arms)[log.arm] * log.eligible, log.offsets)
    spent = spent + accounting.deduction(outcomes[0], totals)
    over_budget = accounting.over_budget(
        lambda name: Estimate.from_scores(totals(name)[ours], clusters.of_episode[ours])
    )
    return Contrast(
        value=results[ours].mean(),
        rival_value=results[~ours].mean(),
        reviews=reviews[ours].mean(),
        extra_reviews=reviews[ours].mean() - reviews[~ours].mean(),
        gains=[(each, difference(each)) for each in outcomes],
        net_gain=difference(outcomes[0], spent),
        diagnostics=_check_size(min(ours.sum(), (~ours).sum()), clusters)
        + _check_split(log, [rival, policy], ours, clusters)
        + over_budget,
        assumptions=(clusters.announce(),),
    )


def _check_split(log: ope.Log, policies: list[Policy], ours: Bools, clusters: Clusters) -> list[Diagnostic]:
    """Return the diagnostics of the split, which is tested as one between two regimes. `ours` marks the second's.

    Shares that change only get a warning, because such a log is often two runs that were numbered one after the other.
    """
    table = np.stack([target_probabilities(str(each), each, log) for each in policies], axis=1)
    of_episode = ours.astype(np.int64)
    regimes = Regimes(("rival", "policy"), shares_of(of_episode, 2), of_episode, np.arange(len(table)), table, ())
    tested = find_dependence(replace(log, regimes=regimes, faults=()))
    for fault in tested.faults:
        warn(fault.code, f"{log.source}: with its two policies as regimes, {fault}.")
    return clusters.design_diagnostics(replace(tested, faults=log.faults))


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
            "values: one for the policy, and one for the baseline. If more policies ran, use --map policy=regime, and "
            "give each with --regime NAME=POLICY."
        )

    def contradicts(candidate: Policy) -> Bools:
        """Mark the episodes with an arm that the candidate could not have taken."""
        probability = at_arm(target_probabilities(str(candidate), candidate, log), log.arm)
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


def paired_contrast(
    ours: pd.DataFrame,
    theirs: pd.DataFrame,
    clusters: Clusters,
    accounting: Accounting,
    outcomes: list[Outcome],
    early: bool,
) -> Contrast:
    """Compare two policies' episodes row by row."""

    def change(column: str) -> Floats:
        return ours[column].to_numpy(dtype=float) - theirs[column].to_numpy(dtype=float)

    def difference(outcome: Outcome, spent: Floats | float = 0.0) -> Estimate:
        """Return the gain in this outcome, after paying what each episode `spent` on reviews."""
        results = np.concatenate([ours[outcome.name], theirs[outcome.name]]).astype(float)
        return estimate_mean(change(outcome.name) - outcome.sign * spent, clusters.of_episode, results, early)

    gains = [(each, difference(each)) for each in outcomes]
    spent = cast(float, accounting.cost) * change("cost_review" if "cost_review" in ours else "reviews")
    over_budget = accounting.over_budget(
        lambda name: Estimate.from_scores(ours[name].to_numpy(float), clusters.of_episode)
    )
    # An early look already allows for a loss that has not been seen, and a binary outcome has no tail.
    has_tail = not early and pd.concat([ours, theirs])[outcomes[0].name].nunique() > 2
    return Contrast(
        value=ours[outcomes[0].name].mean(),
        rival_value=theirs[outcomes[0].name].mean(),
        reviews=ours["reviews"].mean(),
        extra_reviews=change("reviews").mean(),
        gains=gains,
        net_gain=difference(outcomes[0], spent + accounting.deduction(outcomes[0], change)),
        diagnostics=_check_size(len(ours), clusters)
        + (tail_diagnostics([gains[0][1]]) if has_tail else [])
        + over_budget,
    )


def _check_size(episodes: int, clusters: Clusters) -> list[Diagnostic]:
    """Return diagnostics if a policy that was run directly has too few episodes, or too few clusters, to be trusted."""
    message = f"a policy has run fewer than {_MIN_EPISODES} episodes"
    found = [Diagnostic(Code.FEW_EPISODES, message)] if episodes < _MIN_EPISODES else []
    return found + cluster_diagnostics(clusters.by, clusters.count)


def estimate_mean(scores: Floats, cluster: Ints, outcomes: Floats, early: bool) -> Estimate:
    """Return the mean of the scores, with its cluster-robust error.

    At an `early` look, a rare loss may not have occurred yet. The interval then allows for one as large as the range
    of `outcomes`.
    """
    estimate = Estimate.from_scores(scores, cluster)
    return allow_for_rare_loss(estimate, outcomes, len(scores)) if early else estimate


def allow_for_rare_loss(estimate: Estimate, outcomes: Floats, episodes: int) -> Estimate:
    """Widen the interval of a mean over episodes, by what one loss as large as the range of `outcomes` would add."""
    jump = (np.nanmax(outcomes) - np.nanmin(outcomes) or 1.0) / episodes
    return allow_for_unseen_event(estimate, OutcomeWeights.of(np.array([1.0, -1.0]), None), 2 * jump)
