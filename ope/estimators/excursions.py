"""Effects of the review on a single row."""

import numpy as np

from ope.arrays import Bools, Floats
from ope.models.trajectories import Trajectories


def aipw_scores(data: Trajectories, result: Floats, arm: int) -> Floats:
    """Per row, an unbiased score for the effect of `arm` against control on `result`.

    It is exactly 0 where the pooled coin leaves no choice between the two, as on approved rows.
    """
    side = (data.arm == arm).astype(float) - (data.arm == 0)
    scores = data.q[:, arm] - data.q[:, 0] + side * (result - data.drawn(data.q)) / data.drawn_propensity
    return np.where(data.logged[:, arm] != 0, scores, 0.0)


def projection_scores(scores: Floats, moderators: Floats) -> Floats:
    """Per row and term, scores whose means are the least-squares coefficients of `scores` on the moderators."""
    inverse = np.linalg.inv(moderators.T @ moderators)
    coefficients = inverse @ (moderators.T @ scores)
    residual = scores - moderators @ coefficients
    return coefficients + len(scores) * (moderators * residual[:, None]) @ inverse


def arm_mean_scores(result: Floats, drew: Bools, chance: Floats) -> Floats:
    """Per row, scores for the mean result had every row drawn one arm. Unknown results take no part."""
    drew = drew & np.isfinite(result)
    weight = np.divide(1, chance, out=np.zeros(len(drew)), where=drew)
    mean = weight[drew] @ result[drew] / weight.sum()
    return mean + np.where(drew, result - mean, 0.0) * weight / weight.mean()
