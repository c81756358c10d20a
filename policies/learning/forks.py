"""Learning from a log of branches, in which the two sides of a fork give a paired difference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arms import one_hot
from ope.arrays import Bools, Floats, Ints, at_arm, sum_after
from ope.log.model import Log
from ope.models.trajectories import Trajectories

_PENALTY = 1.0  # on the coefficients of `later_effects`, in forks


@dataclass(frozen=True)
class Forks:
    """The calls at which a log's paths part. A *side* of one is the episodes that took the same arm there.

    Each fork is one piece of evidence, however many episodes hold a copy of it. Learners expect a randomized trial,
    so a fork is given to them as one row, from a side that is picked at random, with the mean over the sides taken off
    its outcome. For example, if the reviewed side scores 1 and control 0, the row is a review with +0.5 or a control
    with -0.5, at a propensity of 1/2. Either way its score is the paired difference, 1.

    Attributes:
        rows: Every copy of a fork's call that has an outcome, as indexes of the log's rows.
        fork: The fork of each of those, numbered from 0.
        arm: Its arm, which is 0 if that acted like control.
        sides: Which arms each fork has a side for, shape [forks, arms]. Control is always among them.
        chosen: The row that stands for each fork, shape [forks].
        contested: Marks one row of each call at which some policies reviewed and others did not, shape [log's rows].
            Each is a fork's chosen row, or else a call that was approved, which shows where a review gains nothing.
    """

    rows: Ints
    fork: Ints
    arm: Ints
    sides: Bools
    chosen: Ints
    contested: Bools

    @classmethod
    def of(cls, log: Log, data: Trajectories) -> "Forks":
        assert log.branches is not None
        calls = pd.DataFrame({"call": log.branches.first_of_call, "arm": data.arm.astype(np.int64)})
        calls = calls.assign(drawn=log.arm)[np.isfinite(data.reward) & log.eligible]

        def has_both_sides(column: str) -> pd.Series:
            arms = calls.groupby("call")[column]
            return (arms.transform("min") == 0) & (arms.transform("max") > 0)

        contested, is_fork = np.zeros(len(log.arm), dtype=bool), has_both_sides("arm")
        contested[calls[has_both_sides("drawn") & ~is_fork].drop_duplicates("call").index] = True
        calls = calls.loc[is_fork, ["call", "arm"]]
        fork, arm = pd.factorize(calls["call"])[0], calls["arm"].to_numpy()
        sides = np.zeros((fork.max(initial=-1) + 1, log.n_arms), dtype=bool)
        sides[fork, arm] = True
        picked = calls.drop_duplicates().sample(frac=1, random_state=0).drop_duplicates("call")
        chosen = np.empty(len(sides), dtype=np.int64)
        chosen[fork[calls.index.get_indexer(picked.index)]] = picked.index
        contested[chosen] = True
        return cls(calls.index.to_numpy(), fork, arm, sides, chosen, contested)

    def as_trial(self, data: Trajectories) -> Trajectories:
        """Return the trajectories with an even draw among the sides on each chosen row, and no draw elsewhere."""
        logged = one_hot(data.arm, data.logged.shape[1]).astype(float)
        logged[self.chosen] = self.sides / self.sides.sum(axis=1, keepdims=True)
        return Trajectories(data.offsets, data.arm, logged, data.reward, np.zeros(logged.shape))

    def paired(self, values: Floats, arm: Ints) -> Floats:
        """Return, on each chosen row, its side's mean of the values minus the mean over the sides. Shape [rows]."""
        means, centred = self._side_means(values), np.zeros(len(values))
        centred[self.chosen] = at_arm(means, arm[self.chosen]) - means.sum(axis=1) / self.sides.sum(axis=1)
        return centred

    def later_effects(self, data: Trajectories, inputs: Floats, usable: Bools) -> Floats:
        """Return the fitted effect of the arm that each row took, shape [rows].

        The policies on a fork's treated side tend to intervene again, so its paired difference is the effect of them
        all. Learners take the later ones off. They come from a model in which effects add up, and are linear in the
        `inputs`. It is fitted by two-stage least squares on the `usable` rows, with the forks as instruments.
        """
        effects = np.zeros(len(data.arm))
        design = np.column_stack([np.ones(len(inputs)), inputs])
        for arm in range(1, self.sides.shape[1]):
            if not (forks := self.sides[:, arm] & usable[self.chosen]).any():
                continue

            def difference(values: Floats, arm: int = arm, forks: Bools = forks) -> Floats:
                means = self._side_means(values)
                return (means[:, arm] - means[:, 0])[forks]

            taken = design * (data.arm == arm)[:, None]
            totals = np.column_stack([difference(each + sum_after(each, data.offsets)) for each in taken.T.copy()])
            instruments, penalty = design[self.chosen[forks]], _PENALTY * np.eye(design.shape[1])
            predicted = instruments @ np.linalg.solve(instruments.T @ instruments + penalty, instruments.T @ totals)
            gains = difference(np.nan_to_num(data.reward_to_go()))
            effects += taken @ np.linalg.solve(predicted.T @ predicted + penalty, predicted.T @ gains)
        return effects

    def _side_means(self, values: Floats) -> Floats:
        """Return each side's mean of the values, shape [forks, arms], or 0 where there is no such side."""
        side, size = self.fork * self.sides.shape[1] + self.arm, self.sides.size
        means = np.bincount(side, values[self.rows], size) / np.maximum(np.bincount(side, minlength=size), 1)
        return means.reshape(self.sides.shape)
