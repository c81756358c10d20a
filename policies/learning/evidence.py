"""Bayesian linear regression, with the prior of each group of columns chosen by evidence maximization."""

import numpy as np

from ope.arrays import Bools, Floats
from ope.models.crossfit import Folds
from policies.learning.tuning import LEARNING

# A prior standard deviation for coefficients, and the groups of columns that it applies to. Each group, such as the
# indicators of one feature, has shape [rows, columns].
Family = tuple[float, list[Floats]]


def fit_by_evidence(families: list[Family], target: Floats, weight: Floats, folds: Folds) -> Floats:
    """Regress a target whose noise has variance 1.

    Returns:
        The coefficients, shape [folds + 1, columns]: from the model without each fold, and last from all the rows.
    """
    blocks = [block for _, groups in families for block in groups]
    group = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])  # of each column
    family = np.repeat(np.arange(len(families)), [len(groups) for _, groups in families])  # of each group
    prior, design = np.array([size for size, _ in families]) ** 2, np.hstack(blocks)

    def sums(_: int, training: Bools) -> tuple[Floats, Floats]:
        """Return X'WX and X'Wy on the held-out rows. Subtracting them from the totals leaves that fold out."""
        root = np.sqrt(weight[~training])
        weighted = design[~training] * root[:, None]
        return weighted.T @ weighted, weighted.T @ (root * target[~training])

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
    return np.array([*map(solve, gram - grams, moment - moments), solve(gram, moment)])
