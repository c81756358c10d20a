"""The outcome model Q: a cross-fitted regression of the reward to go on a row's inputs and arm.

The inputs are the row's features and verdicts, and a summary of its episode so far.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, offsets_of, position_of_rows, sum_before
from ope.log.model import Log
from ope.log.randomization import leakage_evidence, treatment_draws
from ope.models.crossfit import Folds
from ope.models.encoding import Encoder
from ope.models.regressors import new_regressor
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING

_BLOCK_ROWS = 20_000  # predicted at a time, to bound memory


@dataclass(frozen=True)
class ModelInputs:
    """The choice of inputs. It is made on one log, and can then be applied to other partitions of that log.

    Attributes:
        encoder: For the step, the features and the verdicts.
        verdict_kinds: (column, verdict) pairs. Earlier draws are counted overall, and apart for each of these.
        proximal_means: The proximal results whose running totals are inputs, each with the mean that is subtracted.
    """

    encoder: Encoder
    verdict_kinds: tuple[tuple[str, str], ...]
    proximal_means: dict[str, float]

    @classmethod
    def choose(
        cls, log: Log, known: pd.DataFrame, data: Trajectories, rows: Bools, use_proximals: bool
    ) -> "ModelInputs":
        """Choose the inputs for the marked rows. `known` holds the step, features and verdicts of every row."""
        kinds: list[tuple[str, str]] = []
        for name, verdict in known.filter(log.family("shadow_verdict")).select_dtypes("category").items():
            commonest = verdict[data.randomized].value_counts().head(TUNING.verdict_kinds)
            kinds += [(str(name), kind) for kind in commonest.index[commonest > 0]]
        encoder = Encoder.fit(known if rows.all() else known[rows])
        return cls(encoder, tuple(kinds), _usable_proximals(log) if use_proximals else {})

    def matrix(self, log: Log, known: pd.DataFrame, data: Trajectories, rows: Bools) -> Floats:
        """Return the inputs of the marked rows, which must include every decision, shape [marked rows, columns]."""
        known, decisions, arm = known if rows.all() else known[rows], data.randomized[rows], data.arm[rows]
        offsets = offsets_of(np.bincount(data.episode_of_row[rows]))
        verdicts = known.reindex(columns=list(dict(self.verdict_kinds)))
        history: list[np.ndarray] = [position_of_rows(data.offsets)[rows]]
        for counted in (decisions, *((verdicts[name] == kind).to_numpy() for name, kind in self.verdict_kinds)):
            for drew in (arm > 0, arm == 0):
                history.append(sum_before(decisions & counted & drew, offsets).astype(np.float32))
        proximals = log.rows.reindex(columns=list(self.proximal_means))
        for name, mean in self.proximal_means.items():
            history.append(sum_before((proximals[name] - mean).fillna(0).to_numpy(), data.offsets)[rows])
        return self.encoder.transform(known, *history)


def _usable_proximals(log: Log) -> dict[str, float]:
    """Return the mean of each proximal result that shows no leakage.

    A result that is measured over a window can depend on later draws, which would bias every estimate. So even weak
    evidence of that rules it out.
    """
    draws, means = treatment_draws(log), {}
    for name in log.family("proximal"):
        if (values := log.rows[name]).nunique() > 1:
            centred = (values - values.mean()).fillna(0).to_numpy()
            if leakage_evidence(centred, draws, log.offsets, own_row=False) < TUNING.proximal_leakage_z:
                means[name] = values.mean()
    return means


@dataclass(frozen=True)
class FoldModel:
    """The regression that was fitted without one fold.

    Attributes:
        regressor: Predicts (target - origin) / unit. None predicts the constant `origin`.
        task_effects: Each task's mean outcome minus the overall mean, shape [folds, tasks]. Row k leaves out both
            fold k and the held-out fold, so that no episode's input depends on its own outcome.
    """

    regressor: Any
    origin: float
    unit: float
    task_effects: Floats

    def predict(self, inputs: Floats, rows: Ints, task_effect: Floats, possible: Bools) -> Floats:
        """Return the prediction under each arm for the given `rows` of the other arguments, shape [len(rows), arms].

        Where an arm is not `possible`, it gets arm 0's prediction.
        """
        n_arms = possible.shape[1]

        def under(arm: int, block: Ints) -> Floats:
            design = _design(inputs.take(block, axis=0), task_effect[block], np.full(len(block), arm), n_arms)
            return _predict_distinct(self.regressor, design)

        q = np.zeros((len(rows), n_arms))
        for start in range(0, len(rows) if self.regressor is not None else 0, _BLOCK_ROWS):
            block, part = rows[start : start + _BLOCK_ROWS], q[start : start + _BLOCK_ROWS]
            part[:] = under(0, block)[:, None]
            for arm in range(1, n_arms):
                if (can_draw := possible[block, arm]).any():
                    part[can_draw, arm] = under(arm, block[can_draw])
        return self.origin + self.unit * q


@dataclass(frozen=True)
class Regression:
    """The rows on which an outcome model is fitted. The same rows can be regressed on several targets.

    Attributes:
        inputs: Shape [rows, columns].
        arm: The arm drawn, shape [rows].
        episode: The index of each row's episode, shape [rows].
        possible: Whether the logging policy could draw each arm, shape [rows, arms].
        task: Each episode's task number, shape [episodes].
        block: Each episode's block, shape [episodes].
        outcome: Each episode's outcome, shape [episodes].
        model: The user's scikit-learn estimator, or None for the default.
    """

    inputs: Floats
    arm: Ints
    episode: Ints
    possible: Bools
    task: Ints
    block: Ints
    outcome: Floats
    model: Any = None

    @cached_property
    def episode_folds(self) -> Folds:
        """Folds of whole blocks. Each task's blocks are spread over the folds, so that its mean can be learned.

        Within a block, the other episodes' draws depend on this one's. A task's mean that included them would too.
        """
        task_of_block = np.zeros(self.block.max() + 1, dtype=np.int64)
        task_of_block[self.block] = self.task
        return Folds.assign(TUNING.folds, groups=self.block, strata=task_of_block)

    @cached_property
    def folds(self) -> Folds:
        """The same folds, by row."""
        return self.episode_folds.take(self.episode)

    def select(self, rows: Bools) -> "Regression":
        """Return the regression on the marked rows."""
        if rows.all():
            return self
        return replace(
            self, inputs=self.inputs[rows], arm=self.arm[rows], episode=self.episode[rows], possible=self.possible[rows]
        )

    def cross_fit(self, target: Floats) -> tuple[list[FoldModel], Floats]:
        """Return each fold's model of `target`, and the out-of-fold predictions, shape [rows, arms]."""
        models = self.folds.cross_fit(lambda fold, _: self.fit(target, fold))
        return models, self.folds.out_of_fold(models, self.predict)

    def fit(self, target: Floats, held_out: int) -> FoldModel:
        """Regress `target`, shape [rows], on the rows outside one fold. Rows where it is NaN are left out."""
        train = np.flatnonzero((self.folds.of_unit != held_out) & np.isfinite(target))
        if train.size > TUNING.max_training_rows:
            train = np.sort(np.random.default_rng(held_out).choice(train, TUNING.max_training_rows, replace=False))
        origin, unit, outcome, known = 0.0, 1.0, self.outcome, target[train]
        if not train.size or (self.model is None and len(target) < TUNING.min_rows_to_boost):
            constant = known.mean() if train.size else 0.0
            return FoldModel(None, constant, unit, np.zeros((TUNING.folds, self.task.max() + 1)))
        if self.model is None:
            # LightGBM works in single precision, so without rescaling, the outcome's units would change its trees.
            origin, unit = known.min(), np.ptp(known) or 1.0
            known, outcome = (np.round((values - origin) / unit, 9) for values in (known, outcome))
        effects, n_arms = task_effects(outcome, self.task, self.episode_folds, held_out), self.possible.shape[1]
        design = _design(self.inputs.take(train, axis=0), self._by_row(effects)[train], self.arm[train], n_arms)
        return FoldModel(new_regressor(self.model, n_arms - 1).fit(design, known), origin, unit, effects)

    def predict(self, model: FoldModel, rows: Ints) -> Floats:
        """Return the model's predictions for these rows under each arm, shape [len(rows), arms]."""
        return model.predict(self.inputs, rows, self._by_row(model.task_effects), self.possible)

    def _by_row(self, task_effects: Floats) -> Floats:
        return task_effects[self.episode_folds.of_unit, self.task][self.episode]


def task_effects(outcome: Floats, task: Ints, folds: Folds, held_out: int) -> Floats:
    """Return `FoldModel.task_effects`. Each mean is shrunk towards 0 by one extra episode."""
    effects = np.zeros((folds.count, task.max() + 1))
    for own in range(folds.count if task.any() else 0):
        source = np.isfinite(outcome) & (folds.of_unit != held_out) & (folds.of_unit != own)
        if source.any():
            sums = np.bincount(task[source], outcome[source] - outcome[source].mean(), effects.shape[1])
            effects[own] = sums / (np.bincount(task[source], minlength=effects.shape[1]) + 1)
    return effects


def _design(inputs: Floats, task_effect: Floats, arm: Ints, n_arms: int) -> Floats:
    return np.column_stack([inputs, task_effect, np.eye(n_arms)[:, 1:].take(arm, axis=0)])


def _predict_distinct(regressor: Any, design: Floats) -> Floats:
    """Predict each distinct row once. Features such as tools and counts take few values, so many rows repeat."""
    hashes = np.einsum("ij,j", design, np.random.default_rng(0).random(design.shape[1]))
    codes, distinct = pd.factorize(hashes)
    if 2 * len(distinct) < len(design):
        examples = np.empty((len(distinct), design.shape[1]))
        examples[codes] = design
        if np.array_equal(examples[codes], design):  # no two different rows share a hash
            return np.asarray(regressor.predict(examples))[codes]
    return regressor.predict(design)


@dataclass(frozen=True)
class LeastSquares:
    """An outcome model of one linear regression per arm, with no cross-fitting (Qian, 2025).

    Attributes:
        controls: The regressors, shape [marked rows, terms].
        rows: Marks the rows of the log that are used.
    """

    controls: Floats
    rows: Bools

    def predict(self, target: Floats, arm: Ints, possible: Bools, approved: Bools) -> Floats:
        """Return the fitted `target` under each arm, shape [rows, arms].

        Approved rows count as control but tend to end better than other control rows, so they are fitted apart.
        """

        def fitted_on(rows: Bools) -> Floats:
            train = (rows & np.isfinite(target))[self.rows]
            return self.controls @ np.linalg.lstsq(self.controls[train], target[self.rows][train])[0]

        q = np.zeros(possible.shape)
        q[self.rows] = np.column_stack([fitted_on((arm == k) & ~approved) for k in range(possible.shape[1])])
        q[self.rows, 0] = np.where(approved[self.rows], fitted_on(approved), q[self.rows, 0])
        return np.where(possible, q, q[:, :1])
