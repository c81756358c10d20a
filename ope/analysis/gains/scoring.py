"""One policy on one log: its scores per episode, and the diagnostics that go beside them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ope.analysis.gains.prices import cost_by_treatment
from ope.arrays import Bools, Floats, episode_sums, sum_after
from ope.estimators.blend import why_no_blips
from ope.estimators.snmm import BlipModel, corrections
from ope.estimators.weighting import accrued_scores, final_weights
from ope.fitting.blips import Basis
from ope.fitting.fit import Fit
from ope.fitting.trajectories import Trajectories, pool
from ope.inference.estimate import effective_count
from ope.inference.limits import LEAST_ESS
from ope.log.model import Log


@dataclass(frozen=True)
class Scored:
    scores: Floats  # for the episodes that have an outcome
    method: str
    model_based: bool = False
    carry: float | None = None  # set if blips stand in for the weights; see `corrections`
    misfits: tuple[Floats, ...] = ()  # scores with mean 0 if the model fits
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scorer:
    log: Log
    fit: Fit
    target: Floats  # [row, arm], not pooled
    estimator: Callable[["Scorer"], Scored]
    basis: Basis | None = None  # on every decision; learned if not given

    @cached_property
    def pooled(self) -> Floats:
        return pool(self.target, self.fit.shadow.like_control)

    @cached_property
    def rows(self) -> Bools:
        """Those of episodes that have an outcome."""
        return self.fit.observed[self.log.episode_of_row]

    @property
    def data(self) -> Trajectories:
        return self.fit.with_outcomes

    @property
    def choices(self) -> Floats:
        """The pooled policy on the decisions of `data`."""
        return self.pooled[self.rows & self.fit.trajectories.randomized]

    def on_decisions(self, values: Floats) -> Floats:
        """From every decision to those of `data`."""
        return values[self.rows[self.fit.trajectories.randomized]]

    def blip_model(self) -> BlipModel:
        """Not kept, as it holds a matrix the size of the log."""
        return BlipModel(self.fit.blip_design(self.basis), self.choices)

    @cached_property
    def scored(self) -> Scored:
        return self.estimator(self)

    @property
    def scores(self) -> Floats:
        return self.scored.scores

    @cached_property
    def all_weights(self) -> Floats:
        return final_weights(self.fit.trajectories, self.pooled)

    @property
    def weights(self) -> Floats:
        return self.all_weights[self.fit.observed]

    @cached_property
    def ess(self) -> float:
        return effective_count(self.weights)

    @property
    def needs_followers(self) -> bool:
        """Whether the estimate rests on episodes that follow the policy to their end."""
        return self.scored.carry is None

    @cached_property
    def lean(self) -> Floats:
        """About how much each episode's outcome counts in the value, whether it is known or not."""
        if self.scored.carry is None:
            return self.all_weights
        data = self.fit.trajectories
        ratio = data.decisions.ratios(self.pooled[data.randomized])
        return 1 + data.decisions.by_episode(corrections(ratio, data.decisions.offsets, self.scored.carry))

    @cached_property
    def reviews(self) -> Floats:
        unknown = np.isnan(self.target[:, 0])  # 'logged', knowing only pscore
        return self.total(np.where(unknown, self.log.arm > 0, 1 - self.target[:, 0]))

    def spent(self, cost: float | Sequence[float]) -> Floats:
        """Per episode, what its reviews cost."""
        costs = cost_by_treatment(cost, self.log.n_arms)
        if np.ptp(costs) == 0:
            return costs[0] * self.reviews if costs[0] else np.zeros_like(self.scores)
        expected = self.target[:, 1:] @ costs
        return self.total(np.where(np.isnan(expected), np.append(0.0, costs)[self.log.arm], expected))

    @cached_property
    def approved_reviews(self) -> float:
        approving = self.fit.shadow.like_control[:, 1:]
        amount = np.where(approving, self.target[:, 1:], 0.0).sum(axis=1)
        return float(accrued_scores(self.data, self.pooled[self.rows], amount[self.rows]).mean())

    @property
    def totals_by_blips(self) -> bool:
        return not self.needs_followers and self.ess < LEAST_ESS and why_no_blips(self.data.decisions) is None

    def total(self, amount: Floats) -> Floats:
        """Scores for the sum per episode of an amount whose mean on a row is the policy's, given the row's past."""
        data, amount = self.data, amount[self.rows]
        if not (self.totals_by_blips and amount.any()):
            return accrued_scores(data, self.pooled[self.rows], amount)
        assert self.scored.carry is not None
        to_go = sum_after(amount, data.offsets)[data.randomized]
        return self.blip_model().scores_of_another(episode_sums(amount, data.offsets), to_go, self.scored.carry)

    def value_if(self, missing_outcomes: Floats) -> float:
        """The value over all episodes, had those without an outcome ended as given."""
        return float(replace(self, fit=self.fit.completed(self.log, missing_outcomes)).scores.mean())
