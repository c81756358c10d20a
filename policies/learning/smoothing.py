"""Regression for a target that is mostly noise, as doubly robust scores are."""

from itertools import pairwise

import numpy as np

from ope.arrays import Bools, Floats
from ope.models.crossfit import Folds
from policies.learning.boosting import boost, sample_rows
from policies.learning.tuning import LEARNING

# A prior standard deviation for coefficients, in standard deviations of the target, and the groups of columns that
# it applies to. Each group, such as the indicators of one feature, has shape [rows, columns].
Family = tuple[float, list[Floats]]


def smooth(
    families: list[Family], inputs: Floats, target: Floats, weight: Floats, folds: Folds
) -> tuple[Floats, Floats]:
    """Fit a Bayesian linear model on the columns of `families`, then boosted trees on `inputs` to its residuals.

    Returns:
        The fitted values and the out-of-fold predictions, each of shape [rows].
    """
    if len(np.unique(folds.of_unit)) < folds.count or np.ptp(target) == 0:
        constant = np.full(len(target), np.average(target, weights=weight) if len(target) else 0.0)
        return constant, constant
    weight = weight / weight.mean()
    mean, unit = np.average(target, weights=weight), np.sqrt(np.cov(target, aweights=weight))
    target = (target - mean) / unit
    products = _screen_products(inputs, target * weight)
    linear = _fit_linear([*families, (LEARNING.product_prior, products)], target, weight, folds)
    trees = _fit_trees(np.hstack([inputs, *products]), target - linear[:-1], weight, folds)
    out_of_fold = folds.out_of_fold(list(linear[:-1] + trees), lambda predictions, rows: predictions[rows])
    return mean + unit * (linear[-1] + trees.mean(axis=0)), mean + unit * out_of_fold


def _screen_products(inputs: Floats, signal: Floats) -> list[Floats]:
    """Return the products of two inputs that clearly predict the signal, each of shape [rows, 1].

    Greedy trees can miss an interaction when neither input has an effect by itself.
    """
    factors = (inputs - inputs.mean(axis=0)) / np.maximum(inputs.std(axis=0), 1e-9)
    signal = signal - factors @ np.linalg.lstsq(factors.T @ factors, factors.T @ signal, rcond=1e-9)[0]
    weighted = factors * signal[:, None]
    z = np.triu(np.abs(weighted.T @ factors) / np.sqrt((weighted**2).T @ factors**2 + 1e-9), 1)
    strongest = np.argsort(-z, axis=None, kind="stable")[: LEARNING.max_products]
    pairs = zip(*np.unravel_index(strongest, z.shape), strict=True)
    return [factors[:, [a]] * factors[:, [b]] for a, b in pairs if z[a, b] > LEARNING.product_z]


def _fit_linear(families: list[Family], target: Floats, weight: Floats, folds: Folds) -> Floats:
    """Return predictions, shape [folds + 1, rows]: from the model without each fold, and last from all the rows."""
    families = [(1.0, [np.ones((len(target), 1))]), *families]
    blocks = [block for _, groups in families for block in groups]
    group = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])  # of each column
    family = np.repeat(np.arange(len(families)), [len(groups) for _, groups in families])  # of each group
    prior, design = np.array([size for size, _ in families]) ** 2, np.hstack(blocks)
    design[:, 1:] -= weight @ design[:, 1:] / weight.sum()

    def sums(_: int, training: Bools) -> tuple[Floats, Floats]:
        """Return X'WX and X'Wy on the held-out rows. Subtracting them from the totals leaves that fold out."""
        weighted = design[~training] * weight[~training, None]
        return weighted.T @ design[~training], weighted.T @ target[~training]

    def solve(gram: Floats, moment: Floats) -> Floats:
        """Return the coefficients, shape [columns].

        Each group's prior variance is estimated by evidence maximization (MacKay, 1992), and shrunk towards the
        variance of its family.
        """
        variance = prior[family]
        for _ in range(LEARNING.evidence_rounds):
            covariance = np.linalg.inv(gram + np.diag(1 / variance[group]))
            coefficients = covariance @ moment
            squares = np.bincount(group, coefficients**2, len(blocks))
            df = np.bincount(group, 1 - covariance.diagonal() / variance[group], len(blocks))
            typical = (np.bincount(family, squares, len(prior)) + prior) / (np.bincount(family, df, len(prior)) + 1)
            variance = (squares + typical[family]) / (df + 1)
        return coefficients

    grams, moments = map(np.array, zip(*folds.cross_fit(sums), strict=True))
    gram, moment = grams.sum(axis=0), moments.sum(axis=0)
    return np.array([*map(solve, gram - grams, moment - moments), solve(gram, moment)]) @ design.T


def _fit_trees(inputs: Floats, residuals: Floats, weight: Floats, folds: Folds) -> Floats:
    """Return the predictions of the model without each fold. They and `residuals` have shape [folds, rows].

    The number of boosting rounds is an average over the candidates, weighted by held-out likelihood. An average varies
    less than the single best candidate does.
    """
    candidates = np.array(LEARNING.smoothing_rounds) * (4 if len(weight) > LEARNING.many_rows else 1)
    models = folds.cross_fit(lambda k, training: boost(inputs, residuals[k], weight * training, int(candidates[-1])))
    errors = np.zeros(len(candidates))
    for k, model in enumerate(models):
        rows = sample_rows(weight * (folds.of_unit == k))
        added = np.zeros((len(candidates), len(rows)))
        for index, (start, stop) in enumerate(pairwise(candidates), start=1):
            if start < model.n_trees:
                added[index] = model.predict(inputs[rows], start, stop - start)
        errors += (added.cumsum(axis=0) - residuals[k, rows]) ** 2 @ weight[rows]
    rounds = round(np.average(candidates, weights=np.exp((errors.min() - errors) / 2)))
    return np.array([model.predict(inputs, n_trees=rounds) for model in models]) if rounds else 0 * residuals
