"""Nuisance models that only some estimators need. Each is fitted at its first use, and then shared."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, sum_after
from ope.models.blips import Basis, BasisModel
from ope.models.outcome_model import Regression
from ope.models.state_ratios import discrete_states, state_ratios
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING

_MAX_POLICIES_KEPT = 32


@dataclass(frozen=True)
class OnDemandModels:
    """Results cover every episode, with or without an outcome. A `target` has shape [rows, arms], with arms merged.

    Attributes:
        data: The trajectories that the models are fitted on.
        known: The step, features and verdicts of every row.
        features: The names of the features among those.
        regression: The outcome model's training rows, cut down to the decisions.
    """

    data: Trajectories
    known: pd.DataFrame
    features: tuple[str, ...]
    regression: Regression
    _q_by_target: dict[bytes, Floats] = field(default_factory=dict)

    @cached_property
    def basis_model(self) -> BasisModel:
        """The learned basis of the blip model."""
        has_verdicts = len(self.known.columns) > 1 + len(self.features)
        known = self.known[self.data.randomized]
        return BasisModel.learn(self.data.decisions, known, self.regression.folds, has_verdicts)

    @cached_property
    def basis(self) -> Basis:
        """That basis at each decision, out of fold."""
        return self.basis_model.basis(self.data.decisions, self.known[self.data.randomized], self.regression.folds)

    def target_q(self, target: Floats) -> Floats:
        """Return the out-of-fold reward to go if the target policy makes all later decisions, shape [decisions, arms].

        Each round regresses the logged reward to go, minus the fitted advantage of every later draw over the target's
        choice. The target's Q is the fixed point. Unlike a one-step Bellman backup, this needs no Markov state.
        """
        key = hashlib.sha256(target.tobytes()).digest()
        if key not in self._q_by_target:
            if len(self._q_by_target) == _MAX_POLICIES_KEPT:
                del self._q_by_target[next(iter(self._q_by_target))]
            self._q_by_target[key] = self._fit_target_q(np.nan_to_num(target[self.data.randomized]))
        return self._q_by_target[key]

    def _fit_target_q(self, target: Floats) -> Floats:
        data, folds, logging_q = self.data.decisions, self.regression.folds, self._logging_q_by_fold

        def iterate(held_out: int, _: Bools) -> Floats:
            q = logging_q[held_out]
            for _round in range(TUNING.fitted_q_rounds):
                advantage = data.drawn(q) - (target * q).sum(axis=1)
                q = self._regress(data.to_go - sum_after(advantage, data.offsets), held_out)
            return q

        return folds.out_of_fold(folds.cross_fit(iterate), lambda q, rows: q[rows])

    @cached_property
    def _logging_q_by_fold(self) -> list[Floats]:
        to_go = self.data.decisions.to_go
        return self.regression.folds.cross_fit(lambda held_out, _: self._regress(to_go, held_out))

    def _regress(self, response: Floats, held_out: int) -> Floats:
        """Fit without one fold, and return the predictions for every decision, shape [decisions, arms]."""
        return self.regression.predict(self.regression.fit(response, held_out), np.arange(len(response)))

    def state_ratios(self, target: Floats) -> Floats:
        """Return the target's state ratios, shape [rows]."""
        folds = self.regression.episode_folds.take(self.data.episode_of_row)
        return state_ratios(
            self.data, self._states_by_fold, folds, self.data.drawn(target) / self.data.drawn_propensity
        )

    @cached_property
    def _states_by_fold(self) -> list[Ints]:
        folds = self.regression.episode_folds.take(self.data.episode_of_row)
        features = self.known[list(self.features)]
        return folds.cross_fit(lambda _, train: discrete_states(features, self.data, train), parallel=False)
