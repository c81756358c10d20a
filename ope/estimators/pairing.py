"""Keep the benefit of blocking by task, when episodes are pooled by mixture weights.

Two regimes meet the same tasks, so the tasks' effects cancel from the plain difference of their means. Pooling adds
episodes from whichever tasks happen to agree with each regime, and those effects no longer cancel. Where tasks differ
greatly, that loses more than it gains. Both estimates of the gain are unbiased, so any weighted average of them is too.
"""

import numpy as np

from ope.arrays import Floats
from ope.estimators.interface import EstimatorInput
from ope.estimators.paths import same_regimes
from ope.estimators.weighting import dr_scores
from ope.tuning import TUNING


def blend_with_plain_difference(inputs: EstimatorInput, pooled: Floats) -> tuple[Floats, float]:
    """Move a policy's `pooled` scores so that its gain moves towards the plain difference, if that lowers the variance.

    Returns:
        The scores, shape [episodes with an outcome], and the weight of the plain difference. That is 0 unless the
        policy and the baseline are regimes of a log that is in memory and is blocked by task.
    """
    log, base = inputs.log, inputs.baseline
    is_blocked = log.regimes is not None and "task" in log.blocks and not log.randomized_by and inputs.log_size == 1
    if not is_blocked or log.branches or base is None or base.fit is not inputs.fit:
        return pooled, 0.0
    task = log.by_episode("task").cat.codes.to_numpy()[inputs.fit.observed]
    ours, theirs = _own_mean_scores(inputs), _own_mean_scores(base)
    if ours is None or theirs is None or np.count_nonzero(np.bincount(task)) < TUNING.min_tasks_for_pairing:
        return pooled, 0.0
    gain = pooled - dr_scores(base.data, base.target)
    step = ours - theirs - gain

    # The best weight is the slope of a regression over tasks. It is shrunk, so that noise seldom moves the estimate.
    error, change = (np.bincount(task, scores - scores.mean()) for scores in (gain, step))
    if (spread := float(change @ change)) <= 1e-12 * float(error @ error):
        return pooled, 0.0
    slope = -float(error @ change) / spread
    slope_se = float(np.linalg.norm((error + slope * change) * change)) / spread
    weight = min(max(slope - slope_se, 0.0), 1.0)
    return pooled + weight * step, weight


def _own_mean_scores(inputs: EstimatorInput) -> Floats | None:
    """Return scores for the mean outcome of the policy's own episodes, or None if it has too few."""
    assert inputs.log.regimes is not None
    observed = inputs.fit.observed
    own, outcome = (
        np.isin(inputs.log.regimes.of_episode[observed], same_regimes(inputs.log, inputs.probabilities)),
        inputs.fit.totals[observed],
    )
    if own.sum() < TUNING.min_tasks_for_pairing:
        return None
    return outcome[own].mean() + own * (outcome - outcome[own].mean()) / own.mean()
