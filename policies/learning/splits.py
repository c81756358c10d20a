"""The candidate splits of the "tree" learner."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.models.encoding import Field
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.rules.conditions import Condition, Feature, OneOf, Order, negation


class Split(NamedTuple):
    """The two sides of a split.

    A category or a missing value that training never saw satisfies neither, so the tree keeps the baseline there.
    """

    yes: Condition
    no: Condition


def candidate_splits(data: TrainingSet, limit: int) -> list[Split]:
    """Return at most `limit` splits. It first uses fewer cuts per number, and then keeps only the strongest splits."""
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
