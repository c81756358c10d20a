"""Nuisance models that only some estimators need. Each is fitted at its first use, and then shared."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, position_of_rows, sum_after
from ope.models.blips import Basis, BasisModel
from ope.models.encoding import Encoder
from ope.models.outcome_model import Regression
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING

_MAX_POLICIES_KEPT = 32


@dataclass(frozen=True)
class OnDemandModels:
    """The blip model's basis, and each target policy's Q and state ratios.

    They cover every episode, with or without an outcome. A `target` has shape [rows, arms], with arms merged.

    Attributes:
        data: The trajectories that the models are fitted on.
        known: The step, features and verdicts of every row.
        features: The names of the features among those.
        regression: The outcome model's training rows, cut down to the decisions.
    """

    data: Trajectories
    known: pd.DataFrame
    features: tuple[str, ...]
    regression: Regression
    _q_by_target: dict[bytes, Floats] = field(default_factory=dict)

    @cached_property
    def basis_model(self) -> BasisModel:
        """The learned basis of the blip model."""
        has_verdicts = len(self.known.columns) > 1 + len(self.features)
        known = self.known[self.data.randomized]
        return BasisModel.learn(self.data.decisions, known, self.regression.folds, has_verdicts)

    @cached_property
    def basis(self) -> Basis:
        """That basis at each decision, out of fold."""
        return self.basis_model.basis(self.data.decisions, self.known[self.data.randomized], self.regression.folds)

    def target_q(self, target: Floats) -> Floats:
        """Return the out-of-fold reward to go if the target policy makes all later decisions, shape [decisions, arms].

        Each round regresses the logged reward to go, minus the fitted advantage of every later draw over the target's
        choice. The target's Q is the fixed point. Unlike a one-step Bellman backup, this needs no Markov state.
        """
        key = hashlib.sha256(target.tobytes()).digest()
        if key not in self._q_by_target:
            if len(self._q_by_target) == _MAX_POLICIES_KEPT:
                del self._q_by_target[next(iter(self._q_by_target))]
            self._q_by_target[key] = self._fit_target_q(np.nan_to_num(target[self.data.randomized]))
        return self._q_by_target[key]

    def _fit_target_q(self, target: Floats) -> Floats:
        data, folds, logging_q = self.data.decisions, self.regression.folds, self._logging_q_by_fold

        def iterate(held_out: int, _: Bools) -> Floats:
            q = logging_q[held_out]
            for _round in range(TUNING.fitted_q_rounds):
                advantage = data.drawn(q) - (target * q).sum(axis=1)
                q = self._regress(data.to_go - sum_after(advantage, data.offsets), held_out)
            return q

        return folds.out_of_fold(folds.cross_fit(iterate), lambda q, rows: q[rows])

    @cached_property
    def _logging_q_by_fold(self) -> list[Floats]:
        to_go = self.data.decisions.to_go
        return self.regression.folds.cross_fit(lambda held_out, _: self._regress(to_go, held_out))

    def _regress(self, response: Floats, held_out: int) -> Floats:
        """Fit without one fold, and return the predictions for every decision, shape [decisions, arms]."""
        return self.regression.predict(self.regression.fit(response, held_out), np.arange(len(response)))

    def state_ratios(self, target: Floats) -> Floats:
        """Return how much more often the target reaches each row's state than the logging policy does, shape [rows].

        That is the mean importance weight with which the episodes of other folds arrive in the row's state, at the
        row's position in its episode (Xie, Ma and Wang, 2019).
        """
        data, states = self.data, self._states_by_fold
        folds = self.regression.episode_folds.take(data.episode_of_row)
        position, ratio = position_of_rows(data.offsets), data.ratios(target)
        order = np.argsort(position, kind="stable")
        starts = np.searchsorted(position[order], np.arange(position.max() + 2))
        by_fold = folds.cross_fit(lambda fold, train: _propagate(order, starts, states[fold], train, ratio))
        return folds.out_of_fold(by_fold, np.take)

    @cached_property
    def _states_by_fold(self) -> list[Ints]:
        folds = self.regression.episode_folds.take(self.data.episode_of_row)
        features = self.known[list(self.features)]
        return folds.cross_fit(lambda _, train: _discrete_states(features, self.data, train), parallel=False)


def _discrete_states(features: pd.DataFrame, data: Trajectories, train: Bools) -> Ints:
    """Return a state number for each row. Rows with equal features share a state.

    If that gives too many states, a regression tree for the reward to go, fitted on the `train` rows, merges them.
    """
    max_states = int(np.clip((len(data.offsets) - 1) // TUNING.episodes_per_state, 2, TUNING.max_states))
    if features.columns.empty:
        return np.zeros(len(features), dtype=np.int64)
    exact = features.groupby(list(features.columns), dropna=False, observed=True).ngroup().to_numpy(np.int64)
    if exact.max() < max_states:
        return exact
    to_go = data.reward_to_go()
    if not (train := train & np.isfinite(to_go)).any():
        return np.zeros_like(exact)
    from sklearn.tree import DecisionTreeRegressor

    # A tree needs at least one column, and the encoder may give none.
    inputs = np.column_stack([np.zeros(len(features)), Encoder.fit(features).transform(features)])
    min_leaf = max(train.sum() // (4 * max_states), 1)
    tree = DecisionTreeRegressor(max_leaf_nodes=max_states, min_samples_leaf=min_leaf, random_state=0)
    return np.unique(tree.fit(inputs[train], to_go[train]).apply(inputs), return_inverse=True)[1]


@compiled
def _propagate(order: Ints, starts: Ints, state: Ints, train: Bools, ratio: Floats) -> Floats:
    """At each position in turn, average the weight that enters each state, and pass it on with normalized ratios."""
    weight, leaving, n_states = np.ones(len(state)), np.ones(len(state)), state.max() + 1
    for position in range(len(starts) - 1):
        rows = order[starts[position] : starts[position + 1]]
        count, inflow, ratios = np.zeros(n_states), np.zeros(n_states), np.zeros(n_states)
        for row in rows[train[rows]]:
            count[state[row]] += 1
            inflow[state[row]] += leaving[row - 1] if position else 1.0
            ratios[state[row]] += ratio[row]
        for row in rows:
            own = state[row]
            weight[row] = inflow[own] / count[own] if count[own] else 1.0
            leaving[row] = weight[row] * (ratio[row] * count[own] / ratios[own] if ratios[own] else 1.0)
    return weight
