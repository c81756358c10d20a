"""What a router looks at."""

import numpy as np

from policies.learning.lesson import Lesson
from policies.routers.models import Model

_MOST_ROWS = 10_000


def importance(model: Model, lesson: Lesson) -> dict[str, float]:
    """The share of logged decisions that change when a feature is shuffled, greatest first."""
    rng = np.random.default_rng(0)
    kept = rng.random(lesson.episode.max() + 1) < _MOST_ROWS / len(lesson.episode)
    rows = lesson.features.assign(episode=lesson.episode)[kept[lesson.episode]].reset_index(drop=True)
    chances, shares = model.probabilities(rows), {}
    for name in model.features:
        shuffled = rows.assign(**{name: rows[name].array.take(rng.permutation(len(rows)))})
        shares[name] = round(float(np.abs(model.probabilities(shuffled) - chances).sum()) / 2 / max(len(rows), 1), 4)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
