"""One policy on one log: its scores per episode, and the diagnostics that go beside them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ope.arrays import Bools, Floats, episode_sums, sum_after
from ope.estimators.blend import why_no_blips
from ope.estimators.snmm import BlipModel, corrections
from ope.estimators.weighting import dr_from_each_row, means_by_position, normalised_scores, sums_by_position, weights
from ope.inference.estimate import effective_sample_size
from ope.inference.limits import LEAST_ESS
from ope.log.model import Log
from ope.models.blips import Basis
from ope.models.fit import Fit
from ope.models.trajectories import Trajectories, merge_equivalent_arms
from ope.prices import cost_by_treatment


@dataclass(frozen=True)
class Scored:
    scores: Floats  # for the episodes that have an outcome
    method: str
    model_based: bool = False
    carry: float | None = None  # set if blips stand in for the weights; see `corrections`
    misfits: tuple[Floats, ...] = ()  # scores with mean 0 if the model fits
    doubts: tuple[str, ...] = ()


def compact(target: Floats) -> np.ndarray:
    """The arm of each row, if the policy is always sure of it."""
    if np.count_nonzero(target) != len(target):
        return target
    return np.rint(target @ np.arange(float(target.shape[1]))).astype(np.int8)


def chance_of_review(log: Log, target: Floats) -> Floats:
    chance = 1 - target[:, 0]
    unknown = np.isnan(chance)  # 'logged', knowing only pscore
    return np.where(unknown, log.arm > 0, chance) if unknown.any() else chance


@dataclass(frozen=True)
class Scorer:
    log: Log
    fit: Fit
    choice: np.ndarray  # the [row, arm] chances, not pooled; or, from `compact`, the arm of each row
    estimator: Callable[["Scorer"], Scored]
    basis: Basis | None = None  # on every decision; learned if not given

    @cached_property
    def target(self) -> Floats:
        return self.choice if self.choice.ndim == 2 else np.eye(self.log.n_arms).take(self.choice, axis=0)

    @cached_property
    def pooled(self) -> Floats:
        return merge_equivalent_arms(self.target, self.fit.shadow.like_control)

    @property
    def rows(self) -> Bools | slice:
        return self.fit.observed_rows

    @property
    def data(self) -> Trajectories:
        return self.fit.with_outcomes

    @cached_property
    def acts(self) -> Floats:
        """The pooled policy on the rows of `data`."""
        return self.pooled[self.rows]

    @property
    def choices(self) -> Floats:
        """The same on its decisions."""
        return self.acts.compress(self.data.randomized, axis=0)

    def on_decisions(self, values: Floats) -> Floats:
        """From every decision to those of `data`."""
        return values[self.fit.observed[self.fit.trajectories.decisions.episode]]

    def shed(self) -> None:
        """Forget what is large and quick to make again, so that a thousand policies fit in memory."""
        for name in ("target", "pooled", "acts", "_weights", "lean", "dr_from_each_row"):
            vars(self).pop(name, None)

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
    def dr_from_each_row(self) -> Floats:
        return dr_from_each_row(self.data, self.acts)

    @cached_property
    def _weights(self) -> tuple[Floats, Floats]:
        return weights(self.fit.trajectories, self.pooled)

    @property
    def arriving(self) -> Floats:
        """The weight on reaching each row of `data`."""
        return self._weights[0][self.rows]

    @property
    def all_weights(self) -> Floats:
        return self._weights[1]

    @property
    def weights(self) -> Floats:
        return self.all_weights[self.fit.observed]

    @cached_property
    def ess(self) -> float:
        return effective_sample_size(self.weights)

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
        return self.total(chance_of_review(self.log, self.target))

    def spent(self, cost: float | Sequence[float]) -> Floats:
        """Per episode, what its reviews cost."""
        costs = cost_by_treatment(cost, self.log.n_arms)
        if np.ptp(costs) == 0:
            return costs[0] * self.reviews if costs[0] else np.zeros_like(self.scores)
        expected = self.target[:, 1:] @ costs
        return self.total(np.where(np.isnan(expected), np.append(0.0, costs)[self.log.arm], expected))

    @cached_property
    def approved_reviews(self) -> float:
        amount = (self.pooled[:, 0] - self.target[:, 0])[self.rows]
        sums = sums_by_position(self.data.offsets, self.arriving, self.weights, amount)
        return float(means_by_position(sums, len(self.weights))[0].sum())

    @property
    def totals_by_blips(self) -> bool:
        return not self.needs_followers and self.ess < LEAST_ESS and why_no_blips(self.data.decisions) is None

    def total(self, amount: Floats) -> Floats:
        """Scores for the sum per episode of an amount whose mean on a row is the policy's, given the row's past."""
        data, amount = self.data, amount[self.rows]
        if not (self.totals_by_blips and amount.any()):
            return normalised_scores(data.offsets, self.arriving, self.weights, amount)
        assert self.scored.carry is not None
        to_go = sum_after(amount, data.offsets)[data.randomized]
        return self.blip_model().scores_of_another(episode_sums(amount, data.offsets), to_go, self.scored.carry)

    def value_if(self, missing_outcomes: Floats) -> float:
        """The value over all episodes, had those without an outcome ended as given."""
        return float(replace(self, fit=self.fit.completed(self.log, missing_outcomes)).scores.mean())
