"""The arrays that estimators work on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Bools, Floats, Ints, at_arm, compiled, episode_of_rows, episode_sums, offsets_of, sum_after


def merge_equivalent_arms(chances: Floats, like_control: Bools) -> Floats:
    """Move the chance of every arm that would change nothing onto arm 0.

    This is all that shadow verdicts do. On an approved row the pooled coin is certain, so every
    estimator gives that row a weight of 1, a blip of 0 and no correction term.
    """
    return _pooled(np.ascontiguousarray(chances), like_control) if like_control[:, 1:].any() else chances


@compiled
def _pooled(chances: Floats, like_control: Bools) -> Floats:
    pooled = np.empty_like(chances)
    for row in range(len(chances)):
        control, certain = chances[row, 0], True
        for arm in range(1, chances.shape[1]):
            like = like_control[row, arm]
            control += chances[row, arm] if like else 0.0
            pooled[row, arm] = 0.0 if like else chances[row, arm]
            certain &= like
        pooled[row, 0] = 1.0 if certain else control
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
        return at_arm(by_arm, self.arm)

    @cached_property
    def drawn_propensity(self) -> Floats:
        return self.drawn(self.logged)

    @cached_property
    def randomized(self) -> Bools:
        return self.drawn_propensity < 1

    @cached_property
    def episode_of_row(self) -> Ints:
        return episode_of_rows(self.offsets)

    def reward_to_go(self) -> Floats:
        return self.reward + sum_after(self.reward, self.offsets)

    @cached_property
    def decisions(self) -> "Decisions":
        rows, count = self.randomized, len(self.offsets) - 1
        episode = self.episode_of_row[rows]
        offsets = offsets_of(np.bincount(episode, minlength=count))
        totals, to_go = episode_sums(self.reward, self.offsets), self.reward_to_go()[rows]
        return Decisions(offsets, episode, self.arm[rows], self.logged[rows], self.q[rows], to_go, totals)

    def select(self, episodes: Bools) -> "Trajectories":
        rows = episodes[self.episode_of_row]
        offsets = offsets_of(np.diff(self.offsets)[episodes])
        return Trajectories(offsets, self.arm[rows], self.logged[rows], self.reward[rows], self.q[rows])


@dataclass(frozen=True)
class Decisions:
    """Only the rows where the coin mattered. An episode may have none."""

    offsets: Ints
    episode: Ints
    arm: Ints
    logged: Floats
    q: Floats
    to_go: Floats  # the reward still to come, this row's included
    totals: Floats  # per episode

    def drawn(self, by_arm: Floats) -> Floats:
        return at_arm(by_arm, self.arm)

    def ratios(self, target: Floats) -> Floats:
        return self.drawn(target) / self.drawn(self.logged)

    def departure_from(self, chances: Floats) -> Floats:
        """[row, treatment]: the draw less its chance."""
        return (np.eye(chances.shape[1])[self.arm] - chances)[:, 1:]

    @cached_property
    def surprise(self) -> Floats:
        """What was still to come, less what the outcome model expected before the coin."""
        return self.to_go - (self.logged * self.q).sum(axis=1)

    @cached_property
    def first(self) -> Bools:
        return np.diff(self.episode, prepend=-1) > 0

    def following(self, values: Floats) -> Floats:
        """Each row's successor's values, and 0 after an episode's last decision."""
        later = np.roll(values, -1, axis=0)
        later[np.roll(self.first, -1)] = 0
        return later

    def by_episode(self, values: Floats) -> Floats:
        sums = np.zeros((len(self.totals), *values.shape[1:]))
        if len(values):
            sums[self.episode[self.first]] = np.add.reduceat(values, np.flatnonzero(self.first), axis=0)
        return sums
