"""Cross-fitted models of what is still to come."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.models.crossfit import Folds
from ope.models.regressors import unfitted
from ope.workers import cores, in_threads

FOLDS = 5
_MAX_TRAINING_ROWS, _BLOCK = 200_000, 20_000
LEAST_ROWS_TO_BOOST = 200

T = TypeVar("T")


def assign_folds(task: Ints, count: int) -> Ints:
    """A fold for each unit, dealing those of one task to different folds."""
    return Folds.assign(count, np.arange(len(task)), task).of_unit


def nested_task_means(outcome: Floats, task: Ints, fold: Ints, held_out: int) -> Floats:
    """How each episode's task fares against the average, from neither the held-out fold nor its own."""
    means = np.zeros(len(outcome))
    for own in range(FOLDS if task.any() else 0):
        source = np.isfinite(outcome) & (fold != held_out) & (fold != own)
        if source.any():
            sums = np.bincount(task[source], outcome[source] - outcome[source].mean(), task.max() + 1)
            counts = np.bincount(task[source], minlength=task.max() + 1)
            means[fold == own] = (sums / (counts + 1))[task[fold == own]]
    return means


def for_each_fold(work: Callable[[int], T]) -> list[T]:
    """Two cores get three threads, since with two, one would be idle for the fifth fold."""
    return list(in_threads(work, range(FOLDS), cores() + (cores() > 1)))


@dataclass(frozen=True)
class Regression:
    """Rows on which to regress a target, with the arm as an input. `task` and `outcome` are per episode."""

    inputs: Floats
    arm: Ints
    episode: Ints
    can_draw: Bools  # [row, arm]; where false, arm 0's prediction stands in
    task: Ints
    outcome: Floats
    model: Any = None

    @cached_property
    def fold(self) -> Ints:
        return assign_folds(self.task, FOLDS)

    def select(self, rows: Bools) -> "Regression":
        if rows.all():
            return self
        return replace(
            self, inputs=self.inputs[rows], arm=self.arm[rows], episode=self.episode[rows], can_draw=self.can_draw[rows]
        )

    def cross_fit(self, target: Floats) -> Floats:
        """Each row's target under each arm, shape [row, arm], predicted without the row's own episode."""
        q, fold = np.zeros(self.can_draw.shape), self.fold[self.episode]
        for held_out, part in enumerate(for_each_fold(lambda k: self.predict(target, k, np.flatnonzero(fold == k)))):
            q[fold == held_out] = part
        return q

    def predict(self, target: Floats, held_out: int, rows: Ints) -> Floats:
        """Fit without one fold, and predict the given rows under each arm."""
        train = np.flatnonzero((self.fold[self.episode] != held_out) & np.isfinite(target))
        q = np.zeros((len(rows), self.can_draw.shape[1]))
        if not (rows.size and train.size):
            return q
        if train.size > _MAX_TRAINING_ROWS:
            train = np.sort(np.random.default_rng(held_out).choice(train, _MAX_TRAINING_ROWS, replace=False))
        if self.model is None and len(target) < LEAST_ROWS_TO_BOOST:
            return q + target[train].mean()
        origin, unit, outcome, known = 0.0, 1.0, self.outcome, target[train]
        if self.model is None:
            # LightGBM works in single precision, where the outcome's units and offset would change its trees.
            origin, unit = known.min(), np.ptp(known) or 1.0
            known, outcome = (np.round((values - origin) / unit, 9) for values in (known, outcome))
        task_mean, arms = nested_task_means(outcome, self.task, self.fold, held_out), np.eye(q.shape[1])[:, 1:]

        def design(chosen: Ints, drawn: Ints) -> Floats:
            inputs = self.inputs.take(chosen, axis=0)
            return np.column_stack([inputs, task_mean[self.episode[chosen]], arms.take(drawn, axis=0)])

        fitted = unfitted(self.model, len(arms) - 1).fit(design(train, self.arm[train]), known)
        return origin + unit * under_each_arm(fitted, design, rows, self.can_draw)


def under_each_arm(fitted: Any, design: Callable[[Ints, Ints], Floats], rows: Ints, can_draw: Bools) -> Floats:
    """[row, arm] predictions, a block of rows at a time. Where an arm cannot be drawn, arm 0's stands in."""
    q = np.zeros((len(rows), can_draw.shape[1]))
    for start in range(0, len(rows), _BLOCK):
        block, part = rows[start : start + _BLOCK], q[start : start + _BLOCK]
        part[:] = _predicted(fitted, design(block, np.zeros_like(block)))[:, None]
        for k in range(1, q.shape[1]):
            if (open_to := can_draw[block, k]).any():
                part[open_to, k] = _predicted(fitted, design(block[open_to], np.full_like(block[open_to], k)))
    return q


def _predicted(fitted: Any, inputs: Floats) -> Floats:
    """Once for each distinct row, since features such as tools and counts take few values."""
    codes, distinct = pd.factorize(np.einsum("ij,j", inputs, np.random.default_rng(0).random(inputs.shape[1])))
    if 2 * len(distinct) < len(inputs):
        examples = np.empty((len(distinct), inputs.shape[1]))
        examples[codes] = inputs
        if np.array_equal(examples[codes], inputs):
            return np.asarray(fitted.predict(examples))[codes]
    return fitted.predict(inputs)


@dataclass(frozen=True)
class LeastSquares:
    """One regression on `controls` per arm, over the given rows of the log, with no cross-fitting (Qian, 2025)."""

    controls: Floats
    rows: Bools

    def predict(self, target: Floats, arm: Ints, can_draw: Bools, approved: Bools) -> Floats:
        """[row, arm]. Approved rows fare better than the rest of control, so they get a regression of their own."""

        def fitted(rows: Bools) -> Floats:
            train = (rows & np.isfinite(target))[self.rows]
            return self.controls @ np.linalg.lstsq(self.controls[train], target[self.rows][train])[0]

        q = np.zeros(can_draw.shape)
        q[self.rows] = np.column_stack([fitted((arm == k) & ~approved) for k in range(can_draw.shape[1])])
        q[self.rows, 0] = np.where(approved[self.rows], fitted(approved), q[self.rows, 0])
        return np.where(can_draw, q, q[:, :1])
