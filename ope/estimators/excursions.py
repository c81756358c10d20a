"""Effects of the review on a single row."""

import numpy as np

from ope.arrays import Floats, Ints
from ope.fitting.trajectories import Trajectories
from ope.inference import Estimate

# Above this many clusters the correction is negligible; MRTAnalysis draws the line here too.
_CORRECT_UP_TO = 50


def aipw_scores(data: Trajectories, result: Floats, arm: int) -> Floats:
    """Per row, an unbiased score for the effect of `arm` against control on `result`.

    It is exactly 0 where the pooled coin leaves no choice between the two, as on approved rows.
    """
    side = (data.arm == arm).astype(float) - (data.arm == 0)
    scores = data.q[:, arm] - data.q[:, 0] + side * (result - data.drawn(data.q)) / data.chance_drawn
    return np.where(data.logged[:, arm] != 0, scores, 0.0)


def projection_scores(scores: Floats, moderators: Floats) -> Floats:
    """Per row and term, scores whose means are the least-squares coefficients of `scores` on the moderators."""
    inverse = np.linalg.inv(moderators.T @ moderators)
    coefficients = inverse @ (moderators.T @ scores)
    residual = scores - moderators @ coefficients
    return coefficients + len(scores) * (moderators * residual[:, None]) @ inverse


def wcls(design: Floats, weight: Floats, result: Floats, cluster: Ints) -> list[Estimate]:
    """Weighted least squares with a sandwich error: the solver of WCLS (Boruvka et al., 2018).

    Each cluster's score is corrected for its leverage (Mancl and DeRouen, 2001) when clusters are few.
    """
    _, cluster = np.unique(cluster, return_inverse=True)
    count, terms = int(cluster.max()) + 1, design.shape[1]
    weighted = design * weight[:, None]
    inverse = np.linalg.inv(weighted.T @ design)
    coefficients = inverse @ (weighted.T @ result)
    residual = result - design @ coefficients
    sums = np.column_stack([np.bincount(cluster, column * residual) for column in weighted.T])
    if count <= _CORRECT_UP_TO:
        for k in range(count):
            leverage = weighted[cluster == k].T @ design[cluster == k] @ inverse
            sums[k] = np.linalg.lstsq(np.eye(terms) - leverage, sums[k], rcond=1e-10)[0]
    errors = np.sqrt(((sums @ inverse) ** 2).sum(axis=0)) if count > terms else np.full(terms, np.nan)
    return [Estimate(float(v), float(se), max(count - terms, 0)) for v, se in zip(coefficients, errors, strict=True)]
