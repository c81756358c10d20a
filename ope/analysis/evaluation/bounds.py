"""95% bounds on a value and a gain that hold at any sample size. They use importance weights and no model."""

import numpy as np

from ope.arrays import Range
from ope.estimators.interface import EstimatorInput
from ope.inference.bounds import LIMITS
from ope.inference.clusters import Clusters
from ope.inference.sums import ScoreSums

_ALPHA_PER_END = 0.025

Distances = tuple[ScoreSums, ScoreSums]


def distance_scores(inputs: EstimatorInput, outcome_range: Range, clusters: Clusters) -> Distances:
    """Return non-negative scores for how far the value lies above the least outcome, and below the greatest.

    A missing outcome scores 0 in both, which is the worst case for each bound.
    """
    (low, high), outcomes, weights = outcome_range, inputs.fit.totals, inputs.all_weights[1]
    above, below = (weights * np.nan_to_num(distance) for distance in (outcomes - low, high - outcomes))
    return ScoreSums.of(above, clusters.of_episode), ScoreSums.of(below, clusters.of_episode)


def bound_columns(kind: str, policy: Distances, baseline: Distances | None, outcome_range: Range) -> dict[str, float]:
    """Return the columns with the bounds on a policy's value and on its gain."""
    (low, high), (above, below) = outcome_range, policy
    width = high - low

    def lower_limit(scores: ScoreSums, top: float) -> float:
        return LIMITS[kind](*scores.cluster_totals(), top, _ALPHA_PER_END)

    columns = {"value_bound_low": low + lower_limit(above, width), "value_bound_high": high - lower_limit(below, width)}
    if baseline is None:
        return columns | {"bound_low": np.nan, "bound_high": np.nan}
    base_above, base_below = baseline
    return columns | {
        "bound_low": lower_limit(above + base_below, 2 * width) - width,
        "bound_high": width - lower_limit(below + base_above, 2 * width),
    }
