"""The "tree" learner: an exhaustive search for the shallow policy tree with the greatest net gain."""

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.text.matrix import selector
from ope.tuning import TUNING
from policies.learning.splits import candidate_splits
from policies.learning.training_set import TrainingSet
from policies.learning.tree_rules import Tree, as_rule
from policies.learning.tuning import LEARNING
from policies.routers.models import TreeModel
from policies.rules.rule import Rule

_CHUNK_ROWS, _SAMPLE_ROWS = 20_000, 2000


class TreeSearch:
    """A `FittedLearner` that sums the gains over every conjunction of `depth` splits, once.

    The best tree for any cost thresholds then follows from those sums, without another pass over the rows. In the
    methods below, `nodes` holds such sums. Its first axis has each treatment's net gain and then a count of rows,
    and it has one more axis for each split in the conjunction. Split 0 holds on every row: it means "do not split".

    That count is of the informative rows, on which a treatment could have changed the outcome. A leaf needs a few to
    take a treatment, however small a share of the log it is.
    """

    def __init__(self, data: TrainingSet, depth: int) -> None:
        self._data, self._depth = data, depth
        self._splits = candidate_splits(data, LEARNING.max_splits[depth - 1])
        rows = data.weight > 0
        holds = np.array([np.ones(rows.sum(), dtype=bool), *(split.holds for split in self._splits)])
        # Only the merged rows are needed from here on, so each split's own mask is released.
        self._splits = [split._replace(holds=np.zeros(0, dtype=bool)) for split in self._splits]
        self._holds, kind = _merge_equal_rows(holds)
        exposure = data.weight[rows, None] * data.allowed[rows, 1:]
        # On the merged rows: each treatment's gain, and the weight of the rows on which it is allowed.
        self._gain, self._exposure = (_sum_by(kind, each) for each in (exposure * data.smoothed[rows], exposure))
        self._totals_by_amount: dict[bytes, Floats] = {}
        self._n_informative = self._totals(np.bincount(kind, data.informative[rows]).astype(float))
        self._penalties = np.array([0.0, *(split.size for split in self._splits)]) * LEARNING.split_penalty
        self._penalties *= np.abs(data.smoothed[rows]).max(axis=1) @ data.weight[rows] + 1e-300
        self._rules: dict[bytes, Rule] = {}  # by thresholds
        self._arms: dict[Rule, Ints] = {}

    def arms(self, thresholds: Floats) -> Ints:
        if (rule := self._rule(thresholds)) not in self._arms:
            self._arms[rule] = rule.choose(self._data.features)
        return self._arms[rule]

    def model(self, thresholds: Floats, lower_thresholds: Floats, share: float) -> TreeModel:
        generous = self._rule(lower_thresholds if share else thresholds)
        return TreeModel(self._rule(thresholds), generous, share, self._data.arms)

    def _totals(self, amount: Floats) -> Floats:
        """Return the amount's sum over each conjunction, shape [splits, ..., splits]. Arms often share an amount."""
        if (key := amount.tobytes()) not in self._totals_by_amount:
            self._totals_by_amount[key] = _totals(self._holds, amount, self._depth)
        return self._totals_by_amount[key]

    def _rule(self, thresholds: Floats) -> Rule:
        """Return the best tree for these thresholds, as a rule."""
        if (key := thresholds.tobytes()) not in self._rules:
            overall = self._gain.sum(axis=0) - thresholds * self._exposure.sum(axis=0)
            shortlist = self._shortlist(thresholds, int(overall.argmax()))
            # On a row that rules out control, the treatments rank as they do on average elsewhere.
            ranking = np.argsort(-overall / np.maximum(self._exposure.sum(axis=0), 1e-9), kind="stable") + 1
            net = [
                self._totals(self._gain[:, k]) - thresholds[k] * self._totals(self._exposure[:, k]) for k in shortlist
            ]
            tree = self._grow(np.array([*net, self._n_informative]), [0, *(k + 1 for k in shortlist)])
            self._rules[key] = as_rule(tree, self._data.mask, self._data.arms.named, ranking.tolist())
        return self._rules[key]

    def _shortlist(self, thresholds: Floats, best_overall: int) -> list[int]:
        """Return the treatments to search among. Of many, they are the best one, and those that add most to it."""
        if len(thresholds) <= TUNING.few_treatments:
            return list(range(len(thresholds)))
        sample = slice(None, None, max(1, len(self._gain) // _SAMPLE_ROWS))
        net, chosen = self._gain[sample] - thresholds * self._exposure[sample], [best_overall]
        best = np.maximum(net[:, chosen[0]], 0)
        while len(chosen) < TUNING.few_treatments and (added := np.maximum(net - best[:, None], 0).sum(axis=0)).any():
            chosen.append(int(added.argmax()))
            best = np.maximum(best, net[:, chosen[-1]])
        return sorted(chosen)

    def _grow(self, nodes: Floats, arms: list[int]) -> Tree:
        """Return the best subtree. `arms` has the control, and then the treatment on each row of `nodes`."""
        if nodes.ndim == 1:
            return arms[np.argmax([0.0, *nodes[:-1]])] if nodes[-1] >= LEARNING.min_informative_rows else 0
        # Two trees can act alike with their splits in either order. Take the first, so that rounding does not decide.
        values = self._value_by_split(nodes, nodes.ndim - 1)
        best = int(np.argmax(values >= values.max() - 1e-9 * abs(values.max())))
        if best == 0:
            return self._grow(nodes.reshape(len(nodes), -1)[:, 0], arms)
        return self._splits[best - 1], self._grow(nodes[:, best], arms), self._grow(nodes[:, 0] - nodes[:, best], arms)

    def _value_by_split(self, nodes: Floats, depth: int) -> Floats:
        """Return the net gain of the best subtree that starts with each split, shape [..., splits].

        The subtree has `depth` levels, which are the last `depth` axes of `nodes`.
        """
        whole = nodes.take([0], axis=-depth)
        values = self._best_value(nodes, depth - 1) + self._best_value(whole - nodes, depth - 1) - self._penalties
        values[..., 0] = self._best_value(whole.reshape(*whole.shape[:-depth], -1)[..., 0], 0)
        return values

    def _best_value(self, nodes: Floats, depth: int) -> Floats:
        """Return the net gain of the best subtree of `depth` levels. A leaf with too few such rows keeps control."""
        if depth:
            return self._value_by_split(nodes, depth).max(axis=-1)
        return np.where(nodes[-1] >= LEARNING.min_informative_rows, nodes[:-1].max(axis=0, initial=0), 0.0)


def _merge_equal_rows(holds: Bools) -> tuple[Bools, Ints]:
    """Merge the rows that fall on the same side of every split. `holds` has shape [splits, rows].

    Returns:
        The sides of each merged row, shape [merged rows, splits], and each row's merged row, shape [rows].
    """
    kind = np.zeros(holds.shape[1], dtype=np.int64)
    for start in range(0, len(holds), 32):
        for side in holds[start : start + 32]:
            kind <<= 1
            kind |= side
        kind = pd.factorize(kind)[0]
    example = np.empty(kind.max() + 1, dtype=np.int64)
    example[kind] = np.arange(len(kind))
    return holds.take(example, axis=1).T.copy(), kind


def _sum_by(kind: Ints, amounts: Floats) -> Floats:
    """Add up the rows of each kind: from shape [rows, columns] to [kinds, columns]."""
    return selector(kind, kind.max() + 1).T @ amounts


def _totals(holds: Bools, amount: Floats, depth: int) -> Floats:
    """Sum an amount over the rows where all of `depth` splits hold. Returns shape [splits, ..., splits]."""
    if depth == 3:
        return np.stack([_totals(holds[rows], amount[rows], 2) for rows in holds.T])
    totals, rows = np.zeros([holds.shape[1]] * depth), np.flatnonzero(amount)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk, part = holds[rows[start : start + _CHUNK_ROWS]].astype(float), amount[rows[start : start + _CHUNK_ROWS]]
        totals += part @ chunk if depth == 1 else (chunk.T * part) @ chunk
    return totals
