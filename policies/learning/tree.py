"""The "tree" learner: an exhaustive search for the shallow policy tree with the greatest net gain."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.models.encoding import Field
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.routers.models import TreeModel
from policies.rules.branching import either
from policies.rules.conditions import Condition, Constant, Feature, OneOf, Order, negation
from policies.rules.rule import Rule

_CHUNK_ROWS = 20_000


class Split(NamedTuple):
    """The two sides of a split.

    A category or a missing value that training never saw satisfies neither, so the tree keeps the baseline there.
    """

    yes: Condition
    no: Condition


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
        # Two trees can act alike with their splits in either order. Take the first, so that rounding does not decide.
        values = self._value_by_split(nodes, nodes.ndim - 1)
        best = int(np.argmax(values >= values.max() - 1e-9 * abs(values.max())))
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


def candidate_splits(data: TrainingSet, limit: int) -> list[Split]:
    """Return at most `limit` splits.

    If there are too many, each numeric feature gets fewer cuts. If that is not enough, only the strongest are kept.
    """
    rows = data.weight > 0
    frame, gains = data.features[rows], data.smoothed[rows]
    for cuts in LEARNING.cuts:
        splits = [split for field in data.encoder.fields for split in _splits(field, frame[field.name], gains, cuts)]
        if len(splits) <= limit:
            return splits
    centred, sides = gains - gains.mean(axis=0), (split.yes.holds(frame) for split in splits)
    strength = [np.abs(side @ centred).max() / np.sqrt(side.var() + 1e-12) for side in sides]
    return [splits[k] for k in np.sort(np.argsort(strength, kind="stable")[-limit:])]


def _splits(field: Field, column: pd.Series, gains: Floats, cuts: int) -> list[Split]:
    splits = _text_splits(field, column, gains) if field.levels else _number_splits(field, column, cuts)
    if field.has_gaps and column.isna().any():
        missing = OneOf(Feature(field.name), (None,))
        splits.append(Split(missing, negation(missing)))
    return splits


def _text_splits(field: Field, column: pd.Series, gains: Floats) -> list[Split]:
    """Return a split for each category alone, and for the top k categories by each treatment's mean gain."""
    feature, levels = Feature(field.name), field.levels or ()
    means = pd.DataFrame(gains, column.index).groupby(column, observed=True).mean().reindex(levels).fillna(0)
    rankings = [means[arm].sort_values(ascending=False, kind="stable").index for arm in means]
    sets = [(level,) for level in levels] + [tuple(sorted(r[:k])) for r in rankings for k in range(2, len(r) + 1)]
    splits = []
    for values in dict.fromkeys(sets):
        rest = tuple(level for level in levels if level not in values)
        if field.has_gaps or rest:
            yes = OneOf(feature, values)
            splits.append(Split(yes, negation(yes) if field.has_gaps else OneOf(feature, rest)))
    return splits


def _number_splits(field: Field, column: pd.Series, count: int) -> list[Split]:
    """Return splits at up to `count` evenly spaced quantiles."""
    feature, known = Feature(field.name), column[np.isfinite(column)].to_numpy(dtype=float)
    distinct = np.unique(known)
    if not field.has_gaps and set(distinct) == {0.0, 1.0}:
        return [Split(OneOf(feature, (1.0,)), OneOf(feature, (0.0,)))]
    if len(distinct) > count + 1:
        # Each cut is the number with the fewest digits near its quantile, so that rules read well.
        quantiles, slack = np.linspace(0, 1, count + 2)[1:-1], 0.5 / (count + 1)
        edges = np.quantile(known, [quantiles - slack, quantiles + slack], method="nearest")
        cuts = sorted({_shortest_between(low, high) for low, high in edges.T})
    else:
        cuts = distinct[1:].tolist()
    above = [Order(feature, ">=", cut) for cut in cuts]
    return [Split(yes, negation(yes) if field.has_gaps else Order(feature, "<", yes.bound)) for yes in above]


def _shortest_between(low: float, high: float) -> float:
    """Return their midpoint, rounded to the fewest significant digits that keep it between them."""
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((value for value in candidates if low <= value <= high), float(high))
