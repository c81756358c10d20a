"""The outcome to maximise, or a weighted sum of outcomes, with each row's arm, propensities and predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arms import one_hot
from ope.arrays import Bools, Floats, at_arm
from ope.log.model import Log
from ope.models.approvals import picked_rows
from ope.models.fit import Fit
from ope.models.trajectories import Trajectories
from policies.learning.forks import Forks


@dataclass(frozen=True)
class Response:
    """Its arrays have a row for every row of the log, eligible or not, and higher is always better.

    With regimes, `data` has each episode's own regime's probabilities. Under their mixture, a review is correlated
    with later ones through the regime, which would confound its effect. So only the stochastic regimes give scores, and
    the others help to fit the auxiliary predictors.

    Attributes:
        log: The log.
        data: The weighted sums of the outcomes' rewards and of their outcome models.
        verdicts: The shadow verdicts that are used.
        like_control: Whether an arm would approve, shape [rows, arms], on the deterministic regimes' rows too.
        forks: In a log of branches, where its paths part. Only those rows give scores, which are paired differences.
    """

    log: Log
    data: Trajectories
    verdicts: pd.DataFrame
    like_control: Bools
    forks: Forks | None = None

    @classmethod
    def of(cls, log: Log, weights: Mapping[str, float], fits: Mapping[str, Fit], like_control: Bools) -> "Response":
        """Add up the outcomes. Either all of their `fits` must use shadow verdicts, or none."""
        first = next(iter(fits.values()))
        reward = sum(weight * fits[name].trajectories.reward for name, weight in weights.items())
        q = sum(weight * fits[name].trajectories.q for name, weight in weights.items())
        data = replace(first.trajectories, reward=reward, q=q)  # type: ignore[arg-type]
        forks = Forks.of(log, data) if log.branches else None
        return cls(log, forks.as_trial(data) if forks else data, first.shadow.verdicts, like_control, forks)

    @cached_property
    def has_choice(self) -> Bools:
        """The rows that have an outcome, and on which a router has a choice."""
        log = self.log
        return np.isfinite(self.data.reward) & log.eligible & ~log.forced & log.possible[:, 0]

    @cached_property
    def randomized(self) -> Bools:
        """Those of them that were randomized between control and some treatment."""
        if self.forks:
            return self.has_choice & self.forks.contested
        log = self.log
        own = log.propensity if log.regimes is None else log.regimes.own_probabilities(log.episode_of_row)
        return self.has_choice & (at_arm(own, log.arm) < 1) & (own[:, 0] != 0)

    @cached_property
    def active(self) -> Bools:
        """Where each treatment could have been drawn and would not have approved, shape [rows, treatments]."""
        return (self.data.logged[:, 1:] != 0) & self.randomized[:, None]

    @cached_property
    def informative(self) -> Bools:
        """The rows on which some treatment is `active`. Only these are evidence about effects."""
        return np.asarray(self.active.any(axis=1))

    @cached_property
    def _reweighted(self) -> tuple[Floats, Floats]:
        """Every arm's propensity, and each row's weight.

        Where pscore gives only the drawn arm's, the rows are weighted so that all the arms are equally likely.
        """
        logged = self.data.logged
        unknown = np.isnan(logged.sum(axis=1))
        if not unknown.any():
            return logged, np.ones(len(logged))
        even = (logged != 0) / np.count_nonzero(logged, axis=1, keepdims=True)
        return np.where(unknown[:, None], even, logged), np.where(unknown, self.data.ratios(even), 1.0)

    @property
    def propensity(self) -> Floats:
        """The propensities under `weight`, with approving arms merged into control, shape [rows, arms]."""
        return self._reweighted[0]

    @property
    def weight(self) -> Floats:
        """Each row's weight, shape [rows]."""
        return self._reweighted[1]

    @cached_property
    def to_go(self) -> Floats:
        """The reward to go, shape [rows]. At a fork, it is measured from the mean over the fork's sides."""
        to_go = self.data.reward_to_go()
        return self.forks.paired(to_go, self.data.arm) if self.forks else to_go

    @cached_property
    def residual(self) -> Floats:
        """The reward to go, minus what the outcome model expected before the draw, shape [rows]."""
        return self.to_go - np.einsum("ij,ij->i", self.propensity, self.data.q)

    def centred_arms(self, rows: np.ndarray) -> Floats:
        """Return each treatment's indicator minus its propensity on these rows, shape [rows, treatments]."""
        return (one_hot(self.data.arm[rows], self.log.n_arms) - self.propensity[rows])[:, 1:]

    def scores(self, adjustment: Floats) -> Floats:
        """Return doubly robust scores of each treatment's gain, shape [rows, treatments], and 0 where it is inactive.

        `adjustment`, shape [rows], is subtracted from the reward to go first.
        """
        data = self.data
        corrections = one_hot(data.arm, self.log.n_arms)
        corrections *= ((self.to_go - adjustment - data.drawn(data.q)) / data.drawn_propensity)[:, None]
        by_arm = np.add(corrections, data.q, out=corrections)
        return np.where(self.active, by_arm[:, 1:] - by_arm[:, :1], 0.0)

    def objections(self, arm: int) -> tuple[Floats, Bools] | None:
        """Return where the arm's reviewer objects, and the rows on which that is known, or None without verdicts."""
        log = self.log
        if self.like_control[:, arm].any():
            known = self.has_choice & picked_rows(log) & log.possible[:, arm]
            if log.branches:  # Each call counts once, and only if the reviewer was asked about it.
                verdict = self.verdicts.get(f"shadow_verdict_{arm}", self.verdicts.get("shadow_verdict"))
                known &= verdict.notna().to_numpy() & (log.branches.first_of_call == np.arange(len(known)))
            return (~self.like_control[:, arm]).astype(float), known
        if "verdict" in log.rows:
            return (log.rows["verdict"] != "approve").to_numpy(dtype=float), self.has_choice & (log.arm == arm)
        return None
