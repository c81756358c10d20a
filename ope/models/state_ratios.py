"""State ratios: how much more often a target policy reaches each state than the logging policy does."""

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, position_of_rows
from ope.models.crossfit import Folds
from ope.models.encoding import encode
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING


def discrete_states(features: pd.DataFrame, data: Trajectories, train: Bools) -> Ints:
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

    inputs = np.column_stack([np.zeros(len(features)), encode(features)])  # a tree needs at least one column
    min_leaf = max(train.sum() // (4 * max_states), 1)
    tree = DecisionTreeRegressor(max_leaf_nodes=max_states, min_samples_leaf=min_leaf, random_state=0)
    return np.unique(tree.fit(inputs[train], to_go[train]).apply(inputs), return_inverse=True)[1]


def state_ratios(data: Trajectories, states: list[Ints], folds: Folds, ratio: Floats) -> Floats:
    """Return the state ratio of each row (Xie, Ma and Wang, 2019), shape [rows].

    It is the mean importance weight with which the episodes of other folds arrive in the row's state at its position.
    `states` has each fold's `discrete_states`, `folds` the fold of each row, and `ratio` its importance ratio.
    """
    position = position_of_rows(data.offsets)
    order = np.argsort(position, kind="stable")
    starts = np.searchsorted(position[order], np.arange(position.max() + 2))
    by_fold = folds.cross_fit(lambda fold, train: _propagate(order, starts, states[fold], train, ratio))
    return folds.out_of_fold(by_fold, np.take)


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
