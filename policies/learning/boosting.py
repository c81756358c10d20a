"""LightGBM, set for the size of a trial."""

from typing import TYPE_CHECKING

import numpy as np

from ope.arrays import Floats, Ints

if TYPE_CHECKING:
    import lightgbm

_MOST_ROWS = 400_000


def boosted(inputs: Floats, target: Floats, weight: Floats, rounds: int, rate: float = 0.15) -> "lightgbm.Booster":
    import lightgbm

    rows = sampled(weight)
    settings = {
        "learning_rate": rate,
        "num_leaves": int(np.clip(np.sqrt(len(rows)) / 12, 6, 40)),
        "min_data_in_leaf": 40,
        "lambda_l2": 10.0,
        "max_bin": 63,
        "num_threads": 1,  # folds run side by side
        "deterministic": True,
        "force_row_wise": True,
        "verbose": -1,
    }
    return lightgbm.train(settings, lightgbm.Dataset(inputs[rows], target[rows], weight=weight[rows]), rounds)


def sampled(weight: Floats) -> Ints:
    """The rows that count, or a fair sample of a great many."""
    rows = np.flatnonzero(weight > 0)
    return rows if len(rows) <= _MOST_ROWS else np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, False))


def quick_fit(inputs: Floats, target: np.ndarray, weight: np.ndarray) -> Floats:
    """Fitted values on every row, for a target with little noise."""
    known = target[weight > 0]
    if not len(known) or np.ptp(known) == 0:
        return np.full(len(target), known[0] if len(known) else 0.0)
    booster = boosted(inputs, (target - known.mean()) / known.std(), weight, 25, 0.2)
    return known.mean() + known.std() * np.asarray(booster.predict(inputs, num_threads=1))
