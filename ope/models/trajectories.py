"""The arrays that estimators work on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arms import one_hot
from ope.arrays import Bools, Floats, Ints, at_arm, compiled, episode_of_rows, episode_sums, offsets_of, sum_after
from ope.log.model import Log


def merge_equivalent_arms(probabilities: Floats, like_control: Bools) -> Floats:
    """Move the probability of every arm that would act like control onto arm 0. Both have shape [rows, arms].

    This is all that shadow verdicts do to an estimator. On a row where the reviewer approves, both the logging policy
    and the target then choose arm 0 with certainty, so the row has an importance ratio of 1 and adds no variance.
    """
    if not like_control[:, 1:].any():
        return probabilities
    return _merge_arms(np.ascontiguousarray(probabilities), like_control)


def merged_arm(log: Log, like_control: Bools) -> Ints:
    """Return the arm drawn on each row, or 0 where it acted like control, shape [rows]."""
    return np.where(like_control[np.arange(len(log.arm)), log.arm], 0, log.arm)


@compiled
def _merge_arms(probabilities: Floats, like_control: Bools) -> Floats:
    merged = np.empty_like(probabilities)
    for row in range(len(probabilities)):
        control, all_alike = probabilities[row, 0], True
        for arm in range(1, probabilities.shape[1]):
            alike = like_control[row, arm]
            control += probabilities[row, arm] if alike else 0.0
            merged[row, arm] = 0.0 if alike else probabilities[row, arm]
            all_alike &= alike
        merged[row, 0] = 1.0 if all_alike else control  # exactly 1, whatever the rounding
    return merged


@dataclass(frozen=True)
class _Rows:
    """What `Trajectories` and `Decisions` share.

    Attributes:
        offsets: Where each episode's rows start, shape [episodes + 1].
        arm: The arm drawn, shape [rows].
        logged: The logging policy's probabilities, shape [rows, arms].
    """

    offsets: Ints
    arm: Ints
    logged: Floats

    def drawn(self, by_arm: Floats) -> Floats:
        """Return each row's entry of `by_arm`, shape [rows, arms], for the arm that was drawn."""
        return at_arm(by_arm, self.arm)

    @cached_property
    def drawn_propensity(self) -> Floats:
        """The logging policy's probability of the arm that was drawn, shape [rows]."""
        return self.drawn(self.logged)

    def ratios(self, target: Floats) -> Floats:
        """Return a target policy's importance ratios, shape [rows]. `target` has shape [rows, arms]."""
        return self.drawn(target) / self.drawn_propensity


@dataclass(frozen=True)
class Trajectories(_Rows):
    """A log's episodes as flat arrays, after `merge_equivalent_arms`.

    Attributes:
        reward: Shape [rows]. It is NaN throughout an episode whose outcome is missing.
        q: The outcome model's out-of-fold prediction of the reward to go, shape [rows, arms].
    """

    reward: Floats
    q: Floats

    @classmethod
    def of(cls, log: Log, outcome: str, like_control: Bools, propensity: Floats) -> "Trajectories":
        """Return the log's trajectories for one outcome, with `q` set to 0. `propensity` has shape [rows, arms]."""
        arm, logged = merged_arm(log, like_control), merge_equivalent_arms(propensity, like_control)
        reward = np.where(np.isfinite(log.outcomes(outcome))[log.episode_of_row], log.rewards(outcome), np.nan)
        narrow = np.min_scalar_type(-log.n_arms)  # the kernels are limited by memory bandwidth
        return cls(log.offsets, arm.astype(narrow), logged, reward, np.zeros(logged.shape))

    @cached_property
    def randomized(self) -> Bools:
        """The rows where another draw could have changed the trajectory."""
        return self.drawn_propensity < 1

    @cached_property
    def episode_of_row(self) -> Ints:
        """The index of each row's episode."""
        return episode_of_rows(self.offsets)

    def reward_to_go(self) -> Floats:
        """Return the sum of each row's reward and all later ones in its episode, shape [rows]."""
        return self.reward + sum_after(self.reward, self.offsets)

    @cached_property
    def decisions(self) -> "Decisions":
        """The randomized rows alone."""
        rows = self.randomized
        episode = self.episode_of_row[rows]
        offsets = offsets_of(np.bincount(episode, minlength=len(self.offsets) - 1))
        totals, to_go = episode_sums(self.reward, self.offsets), self.reward_to_go()[rows]
        return Decisions(offsets, self.arm[rows], self.logged[rows], episode, self.q[rows], to_go, totals)

    def select(self, episodes: Bools) -> "Trajectories":
        """Return the marked episodes."""
        rows = episodes[self.episode_of_row]
        offsets = offsets_of(np.diff(self.offsets)[episodes])
        return Trajectories(offsets, self.arm[rows], self.logged[rows], self.reward[rows], self.q[rows])


@dataclass(frozen=True)
class Decisions(_Rows):
    """The randomized rows of `Trajectories`, which the code calls decisions. An episode may have none.

    Attributes:
        episode: The index of each decision's episode, shape [decisions].
        q: As in `Trajectories`, shape [decisions, arms].
        to_go: The reward to go, which includes the rewards of rows that are not decisions, shape [decisions].
        totals: Each episode's total reward, shape [episodes].
    """

    episode: Ints
    q: Floats
    to_go: Floats
    totals: Floats

    def centred_arms(self, probabilities: Floats) -> Floats:
        """Return each treatment's indicator minus its probability, shape [decisions, treatments]."""
        return (one_hot(self.arm, probabilities.shape[1]) - probabilities)[:, 1:]

    @cached_property
    def residual(self) -> Floats:
        """The reward to go, minus what the outcome model expected before the draw, shape [decisions]."""
        return self.to_go - (self.logged * self.q).sum(axis=1)

    @cached_property
    def first(self) -> Bools:
        """Whether each decision is the first of its episode."""
        return np.diff(self.episode, prepend=-1) > 0

    def next_values(self, values: Floats) -> Floats:
        """Return `values` at each decision's successor, and 0 for an episode's last decision."""
        later = np.roll(values, -1, axis=0)
        later[np.roll(self.first, -1)] = 0
        return later

    def by_episode(self, values: Floats) -> Floats:
        """Sum `values`, shape [decisions, ...], within each episode. Returns shape [episodes, ...]."""
        sums = np.zeros((len(self.totals), *values.shape[1:]))
        if len(values):
            sums[self.episode[self.first]] = np.add.reduceat(values, np.flatnonzero(self.first), axis=0)
        return sums
