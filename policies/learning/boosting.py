"""Boosted trees, with the settings that all the learners share.

Training fits dozens on the same inputs. So the inputs are rounded once, and rows that are then equal are merged.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.models.boosting import BoostedTrees
from ope.tuning import TUNING
from policies.learning.tuning import LEARNING

_SAMPLE_ROWS = 5000  # for quantiles and principal components


@dataclass(frozen=True)
class Cells:
    """Rows, grouped by their rounded inputs.

    Attributes:
        inputs: Each cell's inputs, shape [cells, columns].
        of_row: Each row's cell, shape [rows].
    """

    inputs: Floats
    of_row: Ints

    @classmethod
    def of(cls, inputs: Floats) -> "Cells":
        """Group the rows of `inputs`, shape [rows, columns]."""
        rounded = np.array([_rounded(column) for column in np.ascontiguousarray(inputs.T)])
        # A random projection gives each distinct row its own number, far faster than comparing whole rows would.
        of_row, distinct = pd.factorize(np.random.default_rng(0).random(len(rounded)) @ rounded + 0.0)
        example = np.empty(len(distinct), dtype=np.int64)
        example[of_row] = np.arange(len(of_row))
        return cls(np.ascontiguousarray(rounded[:, example].T), of_row)

    def take(self, rows: np.ndarray | slice) -> "Cells":
        """Return the cells of these rows."""
        of_row, kept = pd.factorize(self.of_row[rows])
        return Cells(self.inputs[kept], of_row)

    def boost(self, target: Floats, weight: Floats, rounds: int, rate: float, min_rows: int) -> BoostedTrees:
        """Fit a weighted regression of `target`, shape [rows]. Each leaf has a weight of `min_rows` or more."""
        totals = np.bincount(self.of_row, weight, len(self.inputs)).astype(float)
        cells = np.flatnonzero(totals > 0)
        means = np.bincount(self.of_row, weight * target)[cells] / totals[cells]
        kept, weights = _importance_sample(means, totals[cells])
        return BoostedTrees.fit(
            self.inputs[cells[kept]],
            means[kept],
            rounds,
            weights,
            learning_rate=rate,
            num_leaves=int(np.clip(np.sqrt(np.count_nonzero(weight)) / 12, *LEARNING.leaves)),
            min_data_in_leaf=0,  # LightGBM infers counts from weights, and so would undercount a cell of low weight
            min_data_in_bin=1,
            min_sum_hessian_in_leaf=min_rows,
            lambda_l2=LEARNING.leaf_penalty,
        )

    def fit(
        self, target: Floats, weight: Floats, rounds: tuple[int, int], validation: Bools | None = None
    ) -> BoostedTrees:
        """Fit a standardized target that has little noise. With many cells, it takes fewer and larger steps.

        If there are `validation` rows and the steps are many, a first fit without those rows decides when to stop.
        """
        count = int(np.clip(LEARNING.cell_rounds / len(self.inputs), *rounds))
        settings = (
            min(LEARNING.learning_rate * rounds[1] / count, LEARNING.max_learning_rate),
            LEARNING.min_rows_per_leaf,
        )
        if validation is not None and count > 2 * rounds[0] and 0 < weight[validation].sum() < weight.sum():
            trial, held = self.boost(target, weight * ~validation, count, *settings), self.take(validation)
            stops = np.geomspace(rounds[0] / 2, count, 6).round().astype(int).tolist()
            errors = [(trial.predict(held.inputs, 0, stop)[held.of_row] - target[validation]) ** 2 for stop in stops]
            count = stops[np.argmin(errors @ weight[validation])]
        return self.boost(target, weight, count, *settings)

    def quick_fit(self, target: np.ndarray, weight: np.ndarray) -> Floats:
        """Return fitted values for every row, shape [rows]. The target must have little noise."""
        known = target[weight > 0]
        if not len(known) or np.ptp(known) == 0:
            return np.full(len(target), known[0] if len(known) else 0.0)
        standard = np.where(weight > 0, target - known.mean(), 0.0) / known.std()
        fitted = self.fit(standard, weight, LEARNING.quick_rounds).predict(self.inputs)
        return (known.mean() + known.std() * fitted)[self.of_row]

    def quick_fit_columns(self, targets: Floats, weight: Floats) -> Floats:
        """Return `quick_fit` of each treatment's column of `targets`, shape [rows, treatments]."""
        components, loadings = principal_components(targets, weight)
        fitted = np.column_stack([self.quick_fit(column, weight) for column in components.T])
        return fitted if loadings is None else fitted @ loadings[:-1] + loadings[-1]


def _rounded(values: Floats) -> Floats:
    """Round to the nearest of some quantiles and of some evenly spaced points, so that a rare extreme stays apart."""
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)]
    grid = np.unique(sample)
    if len(grid) > LEARNING.histogram_bins:
        grid = np.quantile(sample, np.linspace(0, 1, LEARNING.histogram_bins // 2), method="nearest")
    elif np.isin(values, grid).all():
        return values
    grid = np.union1d(grid, np.linspace(values.min(), values.max(), LEARNING.histogram_bins // 4))
    return grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, values)]


def _importance_sample(means: Floats, weights: Floats) -> tuple[Ints | slice, Floats]:
    """Return the cells to fit, and their new weights.

    Of very many, a sample is drawn in proportion to their weight and their distance from the median, and reweighted.
    """
    if len(means) <= LEARNING.max_boosting_cells:
        return slice(None), weights
    distance = np.abs(means - np.median(means))
    importance = weights * (distance + (distance.mean() or 1.0))
    probability = np.minimum(importance * LEARNING.max_boosting_cells / importance.sum(), 1)
    kept = np.flatnonzero(np.random.default_rng(0).random(len(means)) < probability)
    return kept, weights[kept] / probability[kept]


def principal_components(targets: Floats, weight: Floats) -> tuple[Floats, Floats | None]:
    """Reduce the columns of many treatments to a few, so that fitting them takes no longer with more arms.

    Returns:
        The components, shape [rows, components], and the loadings with the means as a last row, shape [components + 1,
        treatments]. A few treatments are returned as they are, with None.
    """
    if targets.shape[1] <= TUNING.few_treatments:
        return targets, None
    from sklearn.utils.extmath import randomized_svd

    rows = np.flatnonzero(weight > 0)
    sample = targets[rows[:: max(1, len(rows) // _SAMPLE_ROWS)]]
    means = sample.mean(axis=0)
    _, sizes, axes = randomized_svd(sample - means, min(LEARNING.max_components, *sample.shape), random_state=0)
    kept = 1 + np.count_nonzero(np.cumsum(sizes**2) < LEARNING.explained_variance * (sizes @ sizes))
    return targets @ axes[:kept].T - means @ axes[:kept].T, np.vstack([axes[:kept], means])
