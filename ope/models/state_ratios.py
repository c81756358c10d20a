"""How much more often a policy than the logged coin would reach each state at each position."""

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, position_of_rows
from ope.models.encoding import encode
from ope.models.outcome_model import FOLDS
from ope.models.trajectories import Trajectories

_EPISODES_PER_STATE, _MAX_STATES = 25, 64


def state_of_rows(state: pd.DataFrame, data: Trajectories, train: Bools) -> Ints:
    """Rows with equal features share a state. If that makes too many, a tree on the outcome merges them."""
    features = state.drop(columns="step")
    room = int(np.clip((len(data.offsets) - 1) // _EPISODES_PER_STATE, 2, _MAX_STATES))
    if features.columns.empty:
        return np.zeros(len(state), dtype=np.int64)
    exact = features.groupby(list(features.columns), dropna=False, observed=True).ngroup().to_numpy(np.int64)
    to_go = data.reward_to_go()
    train = train & np.isfinite(to_go)
    if exact.max() < room or not train.any():
        return exact if exact.max() < room else 0 * exact
    from sklearn.tree import DecisionTreeRegressor

    inputs = np.column_stack([np.zeros(len(state)), encode(features)])
    tree = DecisionTreeRegressor(
        max_leaf_nodes=room, min_samples_leaf=max(train.sum() // (4 * room), 1), random_state=0
    )
    return np.unique(tree.fit(inputs[train], to_go[train]).apply(inputs), return_inverse=True)[1]


def state_ratios(data: Trajectories, states: list[Ints], fold: Ints, ratio: Floats) -> Floats:
    """Per row, the mean weight with which other folds' episodes arrive in its state (Xie, Ma and Wang, 2019)."""
    position, fold = position_of_rows(data.offsets), fold[data.episode_of_row]
    order = np.argsort(position, kind="stable")
    starts = np.searchsorted(position[order], np.arange(position.max() + 2))
    weights = np.ones(len(ratio))
    for held_out in range(FOLDS):
        test = fold == held_out
        weights[test] = _flow(order, starts, states[held_out], ~test, ratio)[test]
    return weights


@compiled
def _flow(order: Ints, starts: Ints, state: Ints, train: Bools, ratio: Floats) -> Floats:
    """Position by position: average what flows into each state, and pass it on with ratios normalised there."""
    weight, leaving, states = np.ones(len(state)), np.ones(len(state)), state.max() + 1
    for position in range(len(starts) - 1):
        rows = order[starts[position] : starts[position + 1]]
        count, inflow, ratios = np.zeros(states), np.zeros(states), np.zeros(states)
        for row in rows[train[rows]]:
            count[state[row]] += 1
            inflow[state[row]] += leaving[row - 1] if position else 1.0
            ratios[state[row]] += ratio[row]
        for row in rows:
            cell = state[row]
            weight[row] = inflow[cell] / count[cell] if count[cell] else 1.0
            leaving[row] = weight[row] * (ratio[row] * count[cell] / ratios[cell] if ratios[cell] else 1.0)
    return weight
