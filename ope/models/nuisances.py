"""Models that only some estimators need. Each is fitted at first use, and shared from then on."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints, sum_after
from ope.models.blips import Basis, learn_basis
from ope.models.encoding import encode
from ope.models.outcome_model import FOLDS, Regression, for_each_fold
from ope.models.state_ratios import state_of_rows, state_ratios
from ope.models.trajectories import Trajectories

_Q_ROUNDS, _KEPT_POLICIES = 2, 32


@dataclass(frozen=True)
class Nuisances:
    """Results cover every episode, whether or not it has an outcome. A `target` is pooled, shape [row, arm]."""

    data: Trajectories
    state: pd.DataFrame  # step and features
    known: pd.DataFrame  # those, and verdicts
    regression: Regression  # on the decisions
    _fitted_q: dict[bytes, Floats] = field(default_factory=dict)

    @cached_property
    def basis(self) -> Basis:
        features, has_verdicts = encode(self.known[self.data.randomized]), self.known.shape[1] > self.state.shape[1]
        return learn_basis(self.data.decisions, features, self.regression.fold, objections_only=has_verdicts)

    def fitted_q(self, target: Floats) -> Floats:
        """[decision, arm]: the reward still to come if the policy takes over after this row, out of fold.

        Each round regresses the logged reward, less the fitted advantage of every later draw over the policy's
        choice. The policy's Q is the fixed point, and unlike a one-step backup this needs no Markov state.
        """
        key = hashlib.sha256(target.tobytes()).digest()
        if key not in self._fitted_q:
            if len(self._fitted_q) == _KEPT_POLICIES:
                del self._fitted_q[next(iter(self._fitted_q))]
            self._fitted_q[key] = self._fit_q(np.nan_to_num(target[self.data.randomized]))
        return self._fitted_q[key]

    def _fit_q(self, target: Floats) -> Floats:
        data, start = self.data.decisions, self._logged_q_by_fold

        def iterate(held_out: int) -> Floats:
            q = start[held_out]
            for _ in range(_Q_ROUNDS):
                advantage = data.drawn(q) - (target * q).sum(axis=1)
                q = self._predict(data.to_go - sum_after(advantage, data.offsets), held_out)
            return q

        return np.array(for_each_fold(iterate))[self.regression.fold[data.episode], np.arange(len(target))]

    @cached_property
    def _logged_q_by_fold(self) -> list[Floats]:
        to_go = self.data.decisions.to_go
        return for_each_fold(lambda held_out: self._predict(to_go, held_out))

    def _predict(self, target: Floats, held_out: int) -> Floats:
        return self.regression.predict(target, held_out, np.arange(len(target)))

    def state_ratios(self, target: Floats) -> Floats:
        ratio = self.data.drawn(target) / self.data.drawn_propensity
        return state_ratios(self.data, self._states_by_fold, self.regression.fold, ratio)

    @cached_property
    def _states_by_fold(self) -> list[Ints]:
        fold = self.regression.fold[self.data.episode_of_row]
        return [state_of_rows(self.state, self.data, fold != held_out) for held_out in range(FOLDS)]
