"""Scores for excursion effects: the effect of drawing a treatment on one row, in place of control."""

import numpy as np

from ope.arrays import Bools, Floats
from ope.models.trajectories import Trajectories


def aipw_scores(data: Trajectories, result: Floats, arm: int) -> Floats:
    """Return unbiased augmented inverse-propensity (AIPW) scores for the effect of `arm` on `result`, shape [rows].

    The score is Q(arm) - Q(0) + s (result - Q(A)) / p(A). A is the drawn arm and p(A) is its propensity. The sign s is
    1 if A is `arm`, -1 if A is control, and otherwise 0. The score is exactly 0 where `arm` has probability 0. That
    includes approved rows, on which the arm has been merged with control.
    """
    sign = (data.arm == arm).astype(float) - (data.arm == 0)
    scores = data.q[:, arm] - data.q[:, 0] + sign * (result - data.drawn(data.q)) / data.drawn_propensity
    return np.where(data.logged[:, arm] != 0, scores, 0.0)


def projection_scores(scores: Floats, moderators: Floats) -> Floats:
    """Return scores whose column means are the least-squares coefficients of `scores` on the moderators.

    `scores` has shape [rows]. `moderators` and the result have shape [rows, terms]. With X the moderators, b the
    coefficients and e the residuals, row i is b + n (X'X)^-1 x_i e_i, so its spread gives the sandwich error of b.
    """
    inverse = np.linalg.inv(moderators.T @ moderators)
    coefficients = inverse @ (moderators.T @ scores)
    residual = scores - moderators @ coefficients
    return coefficients + len(scores) * (moderators * residual[:, None]) @ inverse


def arm_mean_scores(result: Floats, drew: Bools, propensity: Floats) -> Floats:
    """Return scores whose mean is the self-normalized inverse-propensity estimate of the mean result under one arm.

    `drew` marks the rows that drew that arm, and `propensity` is its probability. A row whose result is NaN gets no
    weight. All the arrays have shape [rows].
    """
    drew = drew & np.isfinite(result)
    weight = np.divide(1, propensity, out=np.zeros(len(drew)), where=drew)
    mean = weight[drew] @ result[drew] / weight.sum()
    return mean + np.where(drew, result - mean, 0.0) * weight / weight.mean()
