"""Regression for a target that is mostly noise."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ope.arrays import Floats, Ints
from policies.learning.boosting import boosted, sampled

FOLDS = 4
_EVIDENCE_ROUNDS = 8
_BOOSTING_ROUNDS, _MANY_ROWS = np.array([0, 3, 6, 10, 15, 22, 30]), 50_000
_MOST_PRODUCTS, _CLEAR_Z, _PRODUCT_SIZE = 6, 4.2, 0.1

Kind = tuple[float, list[Floats]]  # the size expected of a coefficient, in deviations of the target; groups of columns


@dataclass(frozen=True)
class Smoothed:
    fitted: Floats
    out_of_fold: Floats


def smooth(kinds: list[Kind], inputs: Floats, target: Floats, weight: Floats, fold: Ints) -> Smoothed:
    """A Bayesian linear model on the columns of `kinds`, and boosted trees on `inputs` for what it leaves."""
    if len(np.unique(fold)) < FOLDS or np.ptp(target) == 0:
        flat = np.full(len(target), np.average(target, weights=weight) if len(target) else 0.0)
        return Smoothed(flat, flat)
    weight = weight / weight.mean()
    level, unit = np.average(target, weights=weight), np.sqrt(np.cov(target, aweights=weight))
    target = (target - level) / unit
    products = _clear_products(inputs, target * weight)
    lines = _lines([*kinds, (_PRODUCT_SIZE, products)], target, weight, fold)
    trees = _trees(np.hstack([inputs, *products]), target - lines[:FOLDS], weight, fold)
    fits = lines[-1] + trees.mean(axis=0), (lines[:FOLDS] + trees)[fold, np.arange(len(fold))]
    return Smoothed(*(level + unit * each for each in fits))


def _clear_products(inputs: Floats, signal: Floats) -> list[Floats]:
    """Of two inputs. Greedy trees can miss an effect that neither shows alone."""
    factors = (inputs - inputs.mean(axis=0)) / np.maximum(inputs.std(axis=0), 1e-9)
    signal = signal - factors @ np.linalg.lstsq(factors.T @ factors, factors.T @ signal, rcond=1e-9)[0]
    weighted = factors * signal[:, None]
    z = np.triu(np.abs(weighted.T @ factors) / np.sqrt((weighted**2).T @ factors**2 + 1e-9), 1)
    pairs = zip(*np.unravel_index(np.argsort(-z, axis=None, kind="stable")[:_MOST_PRODUCTS], z.shape), strict=True)
    return [factors[:, [a]] * factors[:, [b]] for a, b in pairs if z[a, b] > _CLEAR_Z]


def _lines(kinds: list[Kind], target: Floats, weight: Floats, fold: Ints) -> Floats:
    """[fold left out, row], and last with none left out."""
    kinds = [(1.0, [np.ones((len(target), 1))]), *kinds]
    blocks = [block for _, groups in kinds for block in groups]
    group = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    kind = np.repeat(np.arange(len(kinds)), [len(groups) for _, groups in kinds])
    expected, design = np.array([size for size, _ in kinds]) ** 2, np.hstack(blocks)
    design[:, 1:] -= weight @ design[:, 1:] / weight.sum()
    parts = [(design[rows] * weight[rows, None], rows) for rows in (fold == k for k in range(FOLDS))]
    grams = np.array([weighted.T @ design[rows] for weighted, rows in parts])
    moments = np.array([weighted.T @ target[rows] for weighted, rows in parts])

    def slopes(gram: Floats, moment: Floats) -> Floats:
        """Each group's prior variance is learned from the evidence (MacKay, 1992), and drawn towards its kind's."""
        variance = expected[kind]
        for _ in range(_EVIDENCE_ROUNDS):
            covariance = np.linalg.inv(gram + np.diag(1 / variance[group]))
            found = covariance @ moment
            squares = np.bincount(group, found**2, len(blocks))
            settled = np.bincount(group, 1 - covariance.diagonal() / variance[group], len(blocks))
            typical = (np.bincount(kind, squares, len(kinds)) + expected) / (np.bincount(kind, settled, len(kinds)) + 1)
            variance = (squares + typical[kind]) / (settled + 1)
        return found

    gram, moment = grams.sum(axis=0), moments.sum(axis=0)
    return np.array([*map(slopes, gram - grams, moment - moments), slopes(gram, moment)]) @ design.T


def _trees(inputs: Floats, residuals: Floats, weight: Floats, fold: Ints) -> Floats:
    """[fold left out, row]. The number of rounds is averaged by likelihood, which is steadier than picking one."""
    steps = _BOOSTING_ROUNDS * (4 if len(fold) > _MANY_ROWS else 1)
    boosters = [boosted(inputs, residuals[k], weight * (fold != k), int(steps[-1])) for k in range(FOLDS)]
    errors = np.zeros(len(steps))
    for k, booster in enumerate(boosters):
        rows = sampled(weight * (fold == k))
        added = np.zeros((len(steps), len(rows)))
        for place, (start, stop) in enumerate(pairwise(steps), start=1):
            if start < booster.num_trees():
                added[place] = booster.predict(inputs[rows], start, stop - start, num_threads=1)
        errors += (added.cumsum(axis=0) - residuals[k, rows]) ** 2 @ weight[rows]
    rounds = round(np.average(steps, weights=np.exp((errors.min() - errors) / 2)))
    if not rounds:
        return 0 * residuals
    return np.array([booster.predict(inputs, num_iteration=rounds, num_threads=1) for booster in boosters])
