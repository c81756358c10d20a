"""Permutation importance of a router's features."""

import numpy as np

from policies.learning.training_set import TrainingSet
from policies.routers.models import Model

_SAMPLE_ROWS = 10_000


def importance(model: Model, data: TrainingSet) -> dict[str, float]:
    """Return, for each feature, the share of logged decisions that change when it is shuffled, greatest first."""
    rng = np.random.default_rng(0)
    sampled = rng.random(data.episode.max() + 1) < _SAMPLE_ROWS / len(data.episode)
    rows = data.features.assign(episode=data.episode)[sampled[data.episode]].reset_index(drop=True)
    original, shares = model.probabilities(rows), {}
    for name in model.features:
        shuffled = rows.assign(**{name: rows[name].array.take(rng.permutation(len(rows)))})
        shares[name] = round(float(np.abs(model.probabilities(shuffled) - original).sum()) / 2 / max(len(rows), 1), 4)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
