"""Regressors: the default, and the user's own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ope.arrays import Floats
from ope.errors import LogError, shown

_RIDGE_PENALTY = 400.0  # on standardized columns, so it weighs as much as that many rows
_MAX_ARM_INTERACTIONS = 300
_MAX_CLASSES, _BLOCK = 20, 4096


def unfitted(model: Any, arms: int) -> Any:
    """A fresh regressor, for inputs whose last `arms` columns mark the treatment drawn."""
    if model is None:
        return TreesAndLine(arms)
    from sklearn.base import clone

    if isinstance(model, type) or not all(hasattr(model, method) for method in ("fit", "predict", "get_params")):
        raise LogError(f"model is {shown(model)}, but must be a scikit-learn estimator, such as Ridge().")
    return MeanOfClasses(clone(model)) if hasattr(model, "predict_proba") else clone(model)


def ridge(design: Floats, target: Floats, penalty: Floats | float) -> Floats:
    gram = design.T @ design
    gram[np.diag_indices_from(gram)] += penalty
    return np.linalg.solve(gram, design.T @ target).astype(float)


class TreesAndLine:
    """The mean of LightGBM and a ridge regression, which predicts better than either at the size of a trial."""

    def __init__(self, arms: int) -> None:
        self.arms = arms

    def fit(self, inputs: Floats, target: Floats) -> "TreesAndLine":
        import lightgbm

        # Small trees, since the rows of an episode share one outcome. One thread, since folds run side by side.
        settings = {
            "learning_rate": 0.15,
            "num_leaves": 8,
            "min_data_in_leaf": 40,
            "lambda_l2": 20.0,
            "max_bin": 31,
            "num_threads": 1,
            "deterministic": True,
            "force_row_wise": True,
            "verbose": -1,
        }
        self._trees = lightgbm.train(settings, lightgbm.Dataset(inputs, target), num_boost_round=30)
        spread = inputs.std(axis=0)
        self._centre, self._level = inputs.mean(axis=0), target.mean()
        self._scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-9)
        gram = moments = np.zeros(1)
        for start in range(0, len(inputs), _BLOCK):  # so that the terms, twice as wide as the inputs, stay in the cache
            terms = self._terms(inputs[start : start + _BLOCK])
            gram, moments = gram + terms.T @ terms, moments + terms.T @ (target[start : start + _BLOCK] - self._level)
        self._slopes = np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(terms.shape[1]), moments)
        return self

    def predict(self, inputs: Floats) -> Floats:
        line = self._level + self._terms(inputs) @ self._slopes
        return (np.asarray(self._trees.predict(inputs, num_threads=1)) + line) / 2

    def _terms(self, inputs: Floats) -> Floats:
        standard = (inputs - self._centre) * self._scale
        if self.arms * inputs.shape[1] > _MAX_ARM_INTERACTIONS:
            return standard
        # Half scale shrinks a review's interactions harder than main effects, as they are usually smaller.
        arms = (standard[:, -k, None] / 2 for k in range(1, self.arms + 1))
        return np.hstack([standard, *(standard[:, : -self.arms] * arm for arm in arms)])


@dataclass
class MeanOfClasses:
    """A classifier as a regressor: the mean of the classes under its predicted chances."""

    classifier: Any

    def fit(self, inputs: Floats, target: Floats) -> "MeanOfClasses":
        self._values, labels = np.unique(target, return_inverse=True)
        if len(self._values) > _MAX_CLASSES:
            raise LogError(
                f"The model is a classifier, but what it must predict here takes {len(self._values):,} values. "
                "Pass a regressor."
            )
        if len(self._values) > 1:
            self.classifier.fit(inputs, labels)
        return self

    def predict(self, inputs: Floats) -> Floats:
        if len(self._values) == 1:
            return np.full(len(inputs), self._values[0])
        return self.classifier.predict_proba(inputs) @ self._values
