"""What a policy would spend. Costs accrue on approved reviews too, so each row's own draw is always weighted."""

from collections.abc import Callable

import numpy as np

from ope.analysis.evaluation.comparison import Comparison
from ope.analysis.evaluation.scoring import Scorer
from ope.arrays import Floats
from ope.inference.estimate import UNKNOWN, Estimate


def spending(comparison: Comparison, costs: Floats) -> tuple[Estimate, Estimate]:
    """The policy's cost per episode, and its excess over the baseline's."""
    return totals(comparison, lambda scorer: _scores(scorer, costs))


def totals(comparison: Comparison, scores: Callable[[Scorer], Floats]) -> tuple[Estimate, Estimate]:
    """The same for anything that accrues with reviews, from its scores under either policy."""
    ours = scores(comparison.policy)
    if comparison.base is None:
        return comparison.mean_of(ours), UNKNOWN
    # Every review costs, whether or not its coin mattered, so all episodes carry this contrast.
    excess = comparison.clusters.estimate(ours - scores(comparison.base))
    hopeless = any(side.needs_followers and side.ess == 0 for side in (comparison.policy, comparison.base))
    return comparison.mean_of(ours), Estimate(excess.value, np.nan, 0) if hopeless else excess


def _scores(scorer: Scorer, costs: Floats) -> Floats:
    """The sum of W[t - 1] * pi / p * cost, with each arm's mean cost as a control variate."""
    log, drawn = scorer.log, (np.arange(len(costs)), scorer.log.arm)
    flipped = log.randomized
    counts = np.maximum(np.bincount(log.arm[flipped], minlength=log.n_arms), 1)
    usual = np.bincount(log.arm[flipped], costs[flipped], log.n_arms) / counts
    amount = scorer.target @ usual + scorer.target[drawn] / log.drawn_propensity * (costs - usual[log.arm])
    return scorer.total(np.where(np.isnan(amount), costs, amount))  # NaN: 'logged', knowing only pscore
