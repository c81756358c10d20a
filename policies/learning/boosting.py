"""Boosted trees, with the settings that all the learners share."""

import numpy as np

from ope.arrays import Floats, Ints
from ope.models.boosting import BoostedTrees
from policies.learning.tuning import LEARNING


def boost(
    inputs: Floats, target: Floats, weight: Floats, rounds: int, rate: float = LEARNING.learning_rate
) -> BoostedTrees:
    """Fit a weighted regression of `target`, shape [rows], on `inputs`, shape [rows, columns]."""
    rows = sample_rows(weight)
    return BoostedTrees.fit(
        inputs[rows],
        target[rows],
        rounds,
        weight[rows],
        learning_rate=rate,
        num_leaves=int(np.clip(np.sqrt(len(rows)) / 12, *LEARNING.leaves)),
        min_data_in_leaf=LEARNING.min_rows_per_leaf,
        lambda_l2=LEARNING.leaf_penalty,
        max_bin=LEARNING.histogram_bins,
    )


def sample_rows(weight: Floats) -> Ints:
    """Return the indexes of the rows with positive weight, or of a random sample if there are very many."""
    rows, limit = np.flatnonzero(weight > 0), LEARNING.max_boosting_rows
    return rows if len(rows) <= limit else np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))


def quick_fit(inputs: Floats, target: np.ndarray, weight: np.ndarray) -> Floats:
    """Return fitted values for every row, shape [rows]. It has no validation, so the target must have little noise."""
    known = target[weight > 0]
    if not len(known) or np.ptp(known) == 0:
        return np.full(len(target), known[0] if len(known) else 0.0)
    model = boost(inputs, (target - known.mean()) / known.std(), weight, LEARNING.quick_rounds, LEARNING.quick_rate)
    return known.mean() + known.std() * model.predict(inputs)
