"""The questions that a tree may ask."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats
from policies.learning.lesson import Lesson
from policies.routers.schema import Field
from policies.rules.conditions import Condition, Feature, OneOf, Order, negation

_CUTS = (39, 19, 9, 4)  # per number; the most that keeps the search within its limit


@dataclass(frozen=True)
class Split:
    """A kind of value that the log lacked is on neither side, so the tree keeps the baseline there."""

    yes: Condition
    no: Condition


def candidate_splits(lesson: Lesson, limit: int) -> list[Split]:
    rows = lesson.weight > 0
    frame, gains = lesson.features[rows], lesson.smoothed[rows]
    for cuts in _CUTS:
        splits = [split for field in lesson.schema.fields for split in _splits(field, frame[field.name], gains, cuts)]
        if len(splits) <= limit:
            return splits
    centred, sides = gains - gains.mean(axis=0), (split.yes.holds(frame) for split in splits)
    strength = [np.abs(side @ centred).max() / np.sqrt(side.var() + 1e-12) for side in sides]
    return [splits[k] for k in np.sort(np.argsort(strength, kind="stable")[-limit:])]


def _splits(field: Field, column: pd.Series, gains: Floats, cuts: int) -> list[Split]:
    feature = Feature(field.name)
    splits = _text_splits(field, column, gains) if field.levels else _number_splits(field, column, cuts)
    missing = OneOf(feature, (None,))
    return splits + [Split(missing, negation(missing))] * bool(field.has_gaps and column.isna().any())


def _text_splits(field: Field, column: pd.Series, gains: Floats) -> list[Split]:
    """Each common value alone, and the best one, two, ... values by each treatment's mean gain."""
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
    feature, known = Feature(field.name), column[np.isfinite(column)].to_numpy(dtype=float)
    distinct = np.unique(known)
    if not field.has_gaps and set(distinct) == {0.0, 1.0}:
        return [Split(OneOf(feature, (1.0,)), OneOf(feature, (0.0,)))]
    if len(distinct) > count + 1:
        # Each cut is the shortest number near its quantile, so that rules read well.
        quantiles, slack = np.linspace(0, 1, count + 2)[1:-1], 0.5 / (count + 1)
        edges = np.quantile(known, [quantiles - slack, quantiles + slack], method="nearest")
        cuts = sorted({_shortest_between(low, high) for low, high in edges.T})
    else:
        cuts = distinct[1:].tolist()
    above = [Order(feature, ">=", cut) for cut in cuts]
    return [Split(yes, negation(yes) if field.has_gaps else Order(feature, "<", yes.bound)) for yes in above]


def _shortest_between(low: float, high: float) -> float:
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((value for value in candidates if low <= value <= high), float(high))
