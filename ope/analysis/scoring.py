"""One policy on one log: its scores per episode, and the diagnostics that go beside them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.errors import LogError, shown
from ope.estimators.snmm import snmm_scores
from ope.estimators.weighting import (
    accrued_scores,
    dr_scores,
    effective_sample_size,
    final_weights,
    sntis_scores,
    tis_scores,
)
from ope.fitting.encoding import encode
from ope.fitting.fit import Fit
from ope.fitting.trajectories import Trajectories, pool
from ope.log.model import Log

_ROWS_PER_BLIP_TERM = 20


@dataclass(frozen=True)
class Scorer:
    """Scores a policy on a chosen set of episodes."""

    log: Log
    fit: Fit
    target: Floats  # [row, arm], not pooled
    estimator: str

    @cached_property
    def pooled(self) -> Floats:
        return pool(self.target, self.fit.shadow.like_control)

    @cached_property
    def _rows(self) -> Bools:
        return self.fit.observed[self.log.episode_of_row]

    @cached_property
    def scores(self) -> Floats:
        """For the episodes that have an outcome."""
        return ESTIMATORS[self.estimator](self, self.fit.with_outcomes, self._rows)

    @cached_property
    def all_weights(self) -> Floats:
        return final_weights(self.fit.trajectories, self.pooled)

    @property
    def weights(self) -> Floats:
        return self.all_weights[self.fit.observed]

    @cached_property
    def ess(self) -> float:
        return effective_sample_size(self.weights)

    @property
    def model_based(self) -> bool:
        return self.estimator in MODEL_BASED

    @cached_property
    def reviews(self) -> Floats:
        return self._accrued(1 - self.target[:, 0])

    @cached_property
    def approved_reviews(self) -> float:
        approving = self.fit.shadow.like_control[:, 1:]
        return float(self._accrued(np.where(approving, self.target[:, 1:], 0.0).sum(axis=1)).mean())

    def _accrued(self, amount: Floats) -> Floats:
        amount = np.where(np.isnan(amount), self.log.arm > 0, amount)  # 'logged', knowing only pscore
        return accrued_scores(self.fit.with_outcomes, self.pooled[self._rows], amount[self._rows])

    def value_if(self, missing_outcomes: Floats) -> float:
        """The value over all episodes, had those without an outcome ended as given."""
        data = self.fit.completed(self.log, missing_outcomes).trajectories
        return float(ESTIMATORS[self.estimator](self, data, np.ones(len(data.arm), dtype=bool)).mean())

    def blip_basis(self, rows: Bools) -> Floats:
        """An intercept, the policy's departure from the coin, the verdict, and as many main effects as fit.

        With (pi - p) / p(1 - p) as a term, the errors of a wrong blip model cancel in the value, to first order.
        """
        logged = self.fit.trajectories.logged[rows, 1:]
        spread = logged * (1 - logged)
        departure = np.divide(self.pooled[rows, 1:] - logged, spread, out=np.zeros_like(spread), where=spread > 0)
        known = pd.concat([self.fit.shadow.verdicts, self.log.rows[[*self.fit.features, "step"]]], axis=1)
        terms = [np.ones(len(logged)), departure, encode(known[rows], _ROWS_PER_BLIP_TERM)]
        return np.column_stack(terms)[:, : max(1, int(rows.sum()) // _ROWS_PER_BLIP_TERM)]


Estimator = Callable[[Scorer, Trajectories, Bools], Floats]


def _weighted(scores: Callable[[Trajectories, Floats], Floats]) -> Estimator:
    return lambda scorer, data, rows: scores(data, scorer.pooled[rows])


def _snmm(scorer: Scorer, data: Trajectories, rows: Bools) -> Floats:
    if np.isnan(data.logged).any():
        raise LogError(
            f"{scorer.log.source}: snmm needs every arm's probability, and pscore gives only one of three or more. "
            "Log propensity_0, propensity_1, ..., or use --estimator dr."
        )
    return snmm_scores(data, scorer.pooled[rows], scorer.blip_basis(rows & scorer.fit.trajectories.randomized))


ESTIMATORS: dict[str, Estimator] = {
    "dr": _weighted(dr_scores),
    "snmm": _snmm,
    "tis": _weighted(tis_scores),
    "sntis": _weighted(sntis_scores),
}
MODEL_BASED = frozenset({"snmm"})


def resolve_estimator(name: str) -> str:
    if name != "auto" and name not in ESTIMATORS:
        raise LogError(f"There is no estimator {shown(name)}. Choose from: auto, {', '.join(ESTIMATORS)}.")
    return "dr" if name == "auto" else name
