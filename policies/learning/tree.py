"""The "tree" learner: an exhaustive search for the shallow policy tree with the greatest net gain."""

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from policies.learning.splits import candidate_splits
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.routers.models import TreeModel
from policies.rules.branching import either
from policies.rules.conditions import Condition, Constant
from policies.rules.rule import Rule

_CHUNK_ROWS = 20_000


class TreeSearch:
    """A `FittedLearner` that sums the gains over every conjunction of `depth` splits, once.

    The best tree for any cost thresholds then follows from those sums, without another pass over the rows. In the
    methods below, `nodes` holds such sums. Its first axis has each treatment's net gain and then the count of rows,
    and it has one more axis for each split in the conjunction. Split 0 holds on every row, and means "do not split".
    """

    def __init__(self, data: TrainingSet, depth: int) -> None:
        self._data = data
        self._splits = candidate_splits(data, LEARNING.max_splits[depth - 1])
        self._rules: dict[bytes, Rule] = {}  # by thresholds
        rows = data.weight > 0
        frame, exposure = data.features[rows], data.weight[rows, None] * data.allowed[rows, 1:]
        amounts = np.column_stack([exposure * data.smoothed[rows], exposure, np.ones(len(frame))])
        holds = np.column_stack([np.ones(len(frame), dtype=bool), *(split.yes.holds(frame) for split in self._splits)])
        self._totals = _totals(*_merge_equal_rows(holds, amounts), depth)
        self._min_rows = max(LEARNING.min_leaf_rows, LEARNING.min_leaf_share * len(frame))
        self._penalties = np.r_[0.0, np.ones(len(self._splits))] * LEARNING.split_penalty
        self._penalties *= np.abs(data.smoothed[rows]).max(axis=1) @ data.weight[rows] + 1e-300

    def arms(self, thresholds: Floats) -> Ints:
        return self._rule(thresholds).arms(self._data.features)

    def model(self, thresholds: Floats, lower_thresholds: Floats, share: float) -> TreeModel:
        return TreeModel(self._rule(thresholds), self._rule(lower_thresholds if share else thresholds), share)

    def _rule(self, thresholds: Floats) -> Rule:
        """Return the best tree for these thresholds, as a rule."""
        if (key := thresholds.tobytes()) not in self._rules:
            gains, exposure = np.split(self._totals[:-1], 2)
            net = gains - thresholds.reshape(-1, *[1] * (gains.ndim - 1)) * exposure
            self._rules[key] = self._data.mask.restrict(self._grow(np.concatenate([net, self._totals[-1:]])))
        return self._rules[key]

    def _grow(self, nodes: Floats) -> list[Condition]:
        """Return, for each treatment, the condition under which the best subtree takes it."""
        if nodes.ndim == 1:
            return [Constant(bool(arm == np.argmax([0.0, *nodes[:-1]]))) for arm in range(1, len(nodes))]
        best = int(np.argmax(self._value_by_split(nodes, nodes.ndim - 1)))
        if best == 0:
            return self._grow(nodes.reshape(len(nodes), -1)[:, 0])
        sides = zip(self._grow(nodes[:, best]), self._grow(nodes[:, 0] - nodes[:, best]), strict=True)
        return [either(*self._splits[best - 1], yes, no) for yes, no in sides]

    def _value_by_split(self, nodes: Floats, depth: int) -> Floats:
        """Return the net gain of the best subtree that starts with each split, shape [..., splits].

        The subtree has `depth` levels, which are the last `depth` axes of `nodes`.
        """
        whole = nodes.take([0], axis=-depth)
        values = self._best_value(nodes, depth - 1) + self._best_value(whole - nodes, depth - 1) - self._penalties
        values[..., 0] = self._best_value(whole.reshape(*whole.shape[:-depth], -1)[..., 0], 0)
        return values

    def _best_value(self, nodes: Floats, depth: int) -> Floats:
        """Return the net gain of the best subtree of `depth` levels. A leaf with too few rows is worth -inf."""
        if depth:
            return self._value_by_split(nodes, depth).max(axis=-1)
        return np.where(nodes[-1] >= self._min_rows, nodes[:-1].max(axis=0, initial=0), -np.inf)


def _merge_equal_rows(holds: Bools, amounts: Floats) -> tuple[Bools, Floats]:
    """Merge the rows that fall on the same side of every split, and add up their amounts."""
    packed = np.ascontiguousarray(np.packbits(holds, axis=1))
    _, first, kind = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return holds[first], pd.DataFrame(amounts).groupby(kind).sum().to_numpy()


def _totals(holds: Bools, amounts: Floats, depth: int) -> Floats:
    """Sum each amount over the rows where all of `depth` splits hold. Returns shape [amounts, splits, ..., splits]."""
    if depth == 3:
        return np.stack([_totals(holds[rows], amounts[rows], 2) for rows in holds.T], axis=1)
    totals = np.zeros((amounts.shape[1], *[holds.shape[1]] * depth))
    for start in range(0, len(holds), _CHUNK_ROWS):
        chunk, part = holds[start : start + _CHUNK_ROWS].astype(float), amounts[start : start + _CHUNK_ROWS]
        totals += part.T @ chunk if depth == 1 else np.array([(chunk.T * column) @ chunk for column in part.T])
    return totals
