"""The arrays that estimators work on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Bools, Floats, Ints, episode_of_rows, offsets_of, sum_after


def pool(chances: Floats, like_control: Bools) -> Floats:
    """Move the chance of every arm that would change nothing onto arm 0.

    This is all that shadow verdicts do. On an approved row the pooled coin is certain, so every
    estimator gives that row a weight of 1, a blip of 0 and no correction term.
    """
    pooled = np.where(like_control, 0.0, chances)
    pooled[:, 0] = np.where(like_control.all(axis=1), 1.0, np.where(like_control, chances, 0.0).sum(axis=1))
    return pooled


@dataclass(frozen=True)
class Trajectories:
    """Flat rows; `arm` and `logged` are already pooled."""

    offsets: Ints
    arm: Ints
    logged: Floats  # [row, arm]
    reward: Floats
    q: Floats  # [row, arm]: out-of-fold reward still to come, this row's included

    def drawn(self, by_arm: Floats) -> Floats:
        return np.take_along_axis(by_arm, self.arm[:, None], axis=1)[:, 0]

    @cached_property
    def chance_drawn(self) -> Floats:
        return self.drawn(self.logged)

    @cached_property
    def randomized(self) -> Bools:
        return self.chance_drawn < 1

    @cached_property
    def episode_of_row(self) -> Ints:
        return episode_of_rows(self.offsets)

    def reward_to_go(self) -> Floats:
        return self.reward + sum_after(self.reward, self.offsets)

    def select(self, episodes: Bools) -> "Trajectories":
        rows = episodes[self.episode_of_row]
        offsets = offsets_of(np.diff(self.offsets)[episodes])
        return Trajectories(offsets, self.arm[rows], self.logged[rows], self.reward[rows], self.q[rows])
