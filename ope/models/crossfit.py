"""Cross-fitting: every prediction comes from a model that was fitted without the unit that it predicts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.workers import cores, in_threads

Model = TypeVar("Model")


@dataclass(frozen=True)
class Folds:
    """An assignment of units, such as episodes or rows, to `count` folds. `of_unit` has shape [units]."""

    of_unit: Ints
    count: int

    @classmethod
    def assign(cls, count: int, groups: Ints, strata: Ints | None = None) -> "Folds":
        """Deal groups of units into folds of equal size, in an order that is random but fixed.

        Args:
            count: The number of folds.
            groups: Each unit's group, numbered from 0, shape [units]. A group is never split between folds.
            strata: Each group's stratum, shape [groups]. The groups of a stratum are spread evenly over the folds.
        """
        strata = np.zeros(groups.max() + 1, dtype=np.int64) if strata is None else strata
        order = np.lexsort((np.random.default_rng(0).random(len(strata)), strata))
        of_group = np.empty(len(strata), dtype=np.int64)
        of_group[order] = np.arange(len(strata)) % count
        return cls(of_group[groups], count)

    def take(self, units: Ints | Bools) -> "Folds":
        """Return the folds of the given units. For example, `take(episode_of_row)` gives the fold of each row."""
        return Folds(self.of_unit[units], self.count)

    def cross_fit(self, fit: Callable[[int, Bools], Model], parallel: bool = True) -> list[Model]:
        """Fit one model per fold.

        Args:
            fit: Takes the number of the held-out fold and a mask of the training units, shape [units].
            parallel: Fit the folds in parallel threads. Turn this off where each fit needs much memory.

        Returns:
            What `fit` returned for each fold.
        """
        # With a spare thread, no core sits idle while the last of an odd number of folds is fitted.
        threads = cores() + 1 if parallel and cores() > 1 else 1
        return list(in_threads(lambda fold: fit(fold, self.of_unit != fold), range(self.count), threads))

    def out_of_fold(self, models: list[Model], predict: Callable[[Model, Ints], Floats]) -> Floats:
        """Predict each unit with the model that held it out.

        Args:
            models: The result of `cross_fit`.
            predict: Takes a model and the indexes of its held-out units, and returns an array with a row for each.

        Returns:
            The predictions in the order of the units, shape [units, ...].
        """
        held_out = [np.flatnonzero(self.of_unit == fold) for fold in range(self.count)]
        parts = self.cross_fit(lambda fold, _: predict(models[fold], held_out[fold]))
        predictions = np.empty((len(self.of_unit), *parts[0].shape[1:]))
        for units, part in zip(held_out, parts, strict=True):
            predictions[units] = part
        return predictions
