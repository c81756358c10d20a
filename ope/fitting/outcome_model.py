"""The cross-fitted model of what is still to come. It only cuts variance: no estimate relies on it."""

from typing import Any

import numpy as np

from ope.arrays import Bools, Floats, Ints

FOLDS = 5
_MAX_TRAINING_ROWS = 200_000
_LEAST_ROWS_TO_BOOST = 200


def default_model() -> Any:
    from lightgbm import LGBMRegressor

    # Small trees, since the rows of an episode share one outcome. One thread, since folds run side by side.
    return LGBMRegressor(
        n_estimators=60,
        learning_rate=0.1,
        num_leaves=8,
        min_child_samples=40,
        reg_lambda=20.0,
        max_bin=63,
        n_jobs=1,
        deterministic=True,
        force_row_wise=True,
        verbose=-1,
    )


def assign_folds(task: Ints, count: int, seed: int = 0) -> Ints:
    """A fold for each unit, dealing those of one task to different folds."""
    order = np.lexsort((np.random.default_rng(seed).random(len(task)), task))
    folds = np.empty(len(task), dtype=np.int64)
    folds[order] = np.arange(len(task)) % count
    return folds


def nested_task_means(outcome: Floats, task: Ints, fold: Ints, held_out: int) -> Floats:
    """How each episode's task fares against the average, from neither the held-out fold nor its own."""
    means = np.zeros(len(outcome))
    for own in range(FOLDS):
        source = np.isfinite(outcome) & (fold != held_out) & (fold != own)
        if source.any():
            sums = np.bincount(task[source], outcome[source] - outcome[source].mean(), task.max() + 1)
            counts = np.bincount(task[source], minlength=task.max() + 1)
            means[fold == own] = (sums / (counts + 1))[task[fold == own]]
    return means


def cross_fit(
    inputs: Floats,
    target: Floats,
    arm: Ints,
    episode: Ints,
    can_draw: Bools,
    task: Ints,
    outcome: Floats,
    model: Any = None,
) -> Floats:
    """Predict each row's target under each arm, shape [row, arm], without the row's own episode.

    `task` and `outcome` are per episode. Where `can_draw[row, arm]` is false, arm 0's prediction stands in.
    """
    from joblib import Parallel, delayed
    from sklearn.base import clone
    from sklearn.dummy import DummyRegressor

    arms = np.eye(can_draw.shape[1])[:, 1:]
    fold = assign_folds(task, FOLDS)
    q = np.zeros(can_draw.shape)
    origin, unit = 0.0, 1.0
    if model is None:
        known = target[np.isfinite(target)]
        model = default_model() if len(known) >= _LEAST_ROWS_TO_BOOST else DummyRegressor()
        # LightGBM works in single precision, where the outcome's units and offset would change its trees.
        origin, unit = (known.min(), np.ptp(known) or 1.0) if len(known) else (origin, unit)
        target, outcome = (np.round((values - origin) / unit, 9) for values in (target, outcome))

    def fill(held_out: int) -> None:
        test = np.flatnonzero(fold[episode] == held_out)
        train = np.flatnonzero((fold[episode] != held_out) & np.isfinite(target))
        if not (test.size and train.size):
            return
        if train.size > _MAX_TRAINING_ROWS:
            train = np.sort(np.random.default_rng(held_out).choice(train, _MAX_TRAINING_ROWS, replace=False))
        task_mean = nested_task_means(outcome, task, fold, held_out)

        def design(rows: Ints, drawn: Ints) -> Floats:
            return np.column_stack([inputs[rows], task_mean[episode[rows]], arms[drawn]])

        fitted = clone(model).fit(design(train, arm[train]), target[train])
        q[test] = fitted.predict(design(test, np.zeros_like(test)))[:, None]
        for k in range(1, len(arms)):
            rows = test[can_draw[test, k]]
            if rows.size:
                q[rows, k] = fitted.predict(design(rows, np.full_like(rows, k)))

    Parallel(n_jobs=-1, require="sharedmem")(delayed(fill)(held_out) for held_out in range(FOLDS))
    return origin + unit * q
