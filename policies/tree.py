"""The shallow tree that earns the most from per-row scores, found by exhaustive search."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.fitting.outcome_model import assign_folds
from policies.rules.conditions import Condition, Constant, Feature, OneOf, Order, joined, negation
from policies.rules.rule import Rule

_QUANTILES = np.linspace(0, 1, 21)[1:-1]
_MAX_LEVELS = 24
_LEAST_LEAF_SHARE, _LEAST_LEAF_ROWS = 0.01, 20
_FOLDS = 5
_CHUNK_ROWS = 20_000


@dataclass(frozen=True)
class _Split:
    yes: Condition
    no: Condition


@dataclass(frozen=True)
class _Tree:
    earns: float
    treats: tuple[Condition, ...]  # where each treatment arm is taken; no two hold together

    @property
    def rule(self) -> Rule:
        return Rule.of((condition, arm) for arm, condition in enumerate(self.treats, start=1))


def fit_tree(features: pd.DataFrame, scores: Floats, cluster: Ints, depth: int) -> Rule:
    """Which arm to take where, so that the sum of `scores`, [row, treatment], is greatest. Control scores 0.

    Deeper trees always earn more on their own rows, so the depth, up to `depth`, is chosen by
    cross-validation over whole clusters.
    """
    folds = assign_folds(np.zeros(cluster.max() + 1, dtype=np.int64), _FOLDS)[cluster]
    by_arm, held_out = np.pad(scores, [(0, 0), (1, 0)]), np.zeros(depth + 1)
    for fold in range(_FOLDS):
        test = folds == fold
        if test.any() and not test.all():
            trees = best_trees(features[~test], scores[~test], depth)
            held_out += [by_arm[np.flatnonzero(test), tree.arms(features[test])].sum() for tree in trees]
    chosen = int(np.argmax(held_out >= held_out.max() - 1e-9))
    return best_trees(features, scores, chosen)[chosen]


def best_trees(features: pd.DataFrame, scores: Floats, depth: int) -> list[Rule]:
    """The best tree of each depth from 0 to `depth` (at most 2), over the candidate splits."""
    least = max(_LEAST_LEAF_ROWS, _LEAST_LEAF_SHARE * len(scores))
    splits = [split for name, column in features.items() for split in _splits(Feature(str(name)), column, scores)]
    total, count = scores.sum(axis=0), len(scores)
    best = [_leaf(total)]
    if not splits or depth == 0:
        return [best[0].rule] * (depth + 1)
    sums, counts = _pair_totals(np.column_stack([split.yes.holds(features) for split in splits]), scores)
    yes_sums, yes_counts = sums.diagonal().T, counts.diagonal()

    def stump(total: Floats, count: float, sums: Floats, counts: Floats) -> _Tree:
        """The best leaf or single split of a node, given its totals under each split."""
        earns = sums.max(axis=1, initial=0) + (total - sums).max(axis=1, initial=0)
        earns[(counts < least) | (count - counts < least)] = -np.inf
        k = int(np.argmax(earns))
        return _better(_leaf(total), _branch(splits[k], _leaf(sums[k]), _leaf(total - sums[k]), earns[k]))

    best.append(stump(total, count, yes_sums, yes_counts))
    if depth >= 2:
        best.append(best[1])
        for k in np.flatnonzero((yes_counts >= least) & (count - yes_counts >= least)):
            yes = stump(yes_sums[k], yes_counts[k], sums[k], counts[k])
            no = stump(total - yes_sums[k], count - yes_counts[k], yes_sums - sums[k], yes_counts - counts[k])
            best[2] = _better(best[2], _branch(splits[k], yes, no, yes.earns + no.earns))
    return [tree.rule for tree in best]


def _pair_totals(holds: Bools, scores: Floats) -> tuple[Floats, Floats]:
    """For each pair of splits, each treatment's sum of scores and the number of rows where both hold."""
    splits, treatments = holds.shape[1], scores.shape[1]
    sums, counts = np.zeros((splits, splits, treatments)), np.zeros((splits, splits))
    for start in range(0, len(scores), _CHUNK_ROWS):
        chunk = holds[start : start + _CHUNK_ROWS].astype(float)
        for k in range(treatments):
            sums[:, :, k] += (chunk.T * scores[start : start + _CHUNK_ROWS, k]) @ chunk
        counts += chunk.T @ chunk
    return sums, counts


def _leaf(totals: Floats) -> _Tree:
    taken = np.argmax([0.0, *totals]) - 1
    return _Tree(float(totals.max(initial=0)), tuple(Constant(bool(k == taken)) for k in range(len(totals))))


def _better(simpler: _Tree, other: _Tree) -> _Tree:
    return other if other.earns > simpler.earns + 1e-9 * (1 + abs(simpler.earns)) else simpler


def _branch(split: _Split, yes: _Tree, no: _Tree, earns: float) -> _Tree:
    return _Tree(earns, tuple(either(split.yes, split.no, *sides) for sides in zip(yes.treats, no.treats, strict=True)))


def either(test: Condition, opposite: Condition, yes: Condition, no: Condition) -> Condition:
    """`yes` where the test holds and `no` elsewhere, in few words."""
    if yes == no:
        return yes
    if yes == Constant(True):
        return joined("or", test, no)
    if no == Constant(True):
        return joined("or", opposite, yes)
    return joined("or", joined("and", test, yes), joined("and", opposite, no))


def _splits(feature: Feature, column: pd.Series, scores: Floats) -> list[_Split]:
    if "`" in feature.name:  # a rule could not name it
        return []
    if isinstance(column.dtype, pd.CategoricalDtype):
        splits = list(dict.fromkeys(split for by_arm in scores.T for split in _text_splits(feature, column, by_arm)))
    else:
        splits = _number_splits(feature, column)
    missing = OneOf(feature, (None,))
    return splits + [_Split(missing, negation(missing))] * bool(column.isna().any())


def _text_splits(feature: Feature, column: pd.Series, scores: Floats) -> list[_Split]:
    """Each common value alone, and the best one, two, ... values by mean score."""
    by_value = pd.Series(scores, column.index).groupby(column, observed=True).agg(["mean", "size"])
    common = by_value[by_value["size"] >= _LEAST_LEAF_ROWS].nlargest(_MAX_LEVELS, "size")
    ranked = common.sort_values("mean", ascending=False, kind="stable").index.tolist()
    sets = [(value,) for value in ranked] + [tuple(sorted(ranked[:k])) for k in range(2, len(ranked) + 1)]
    return [_Split(OneOf(feature, values), negation(OneOf(feature, values))) for values in sets]


def _number_splits(feature: Feature, column: pd.Series) -> list[_Split]:
    known = np.sort(column[np.isfinite(column)].to_numpy(dtype=float))
    distinct = np.unique(known)
    complete = bool(column.notna().all())
    if complete and set(distinct) == {0.0, 1.0}:
        return [_Split(OneOf(feature, (1.0,)), OneOf(feature, (0.0,)))]
    if len(distinct) > len(_QUANTILES) + 1:
        # Each cut is the shortest number near its quantile, so that rules read well.
        edges = np.quantile(known, [_QUANTILES - 0.01, _QUANTILES + 0.01], method="nearest")
        cuts = sorted({_shortest_between(low, high) for low, high in edges.T})
    else:
        cuts = distinct[1:].tolist()
    above = [Order(feature, ">=", cut) for cut in cuts]
    return [_Split(yes, Order(feature, "<", yes.bound) if complete else negation(yes)) for yes in above]


def _shortest_between(low: float, high: float) -> float:
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((value for value in candidates if low <= value <= high), float(high))
