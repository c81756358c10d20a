"""The logging policy of a log with regimes, once shadow verdicts have merged the arms that act alike.

An approving review changes nothing, so the posterior over regimes ignores whether one was drawn. Regimes then differ
only on the objections, and an episode counts for every regime that would have treated its objections alike.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, episode_sums, sum_before
from ope.log.model import Log
from ope.log.regimes import posterior_means
from ope.models.trajectories import merge_equivalent_arms, merged_arm


@dataclass(frozen=True)
class Mixture:
    """A log's regimes, with equivalent arms merged.

    Attributes:
        offsets: Where each episode's rows start, shape [episodes + 1].
        arm: The arm drawn, or 0 if that acted like control, shape [rows].
        pattern: Each row's index into `table` and `merged`, shape [rows].
        shares: Each regime's share of the episodes, shape [regimes].
        table: The regimes' probabilities, shape [patterns, regimes, arms].
        merged: The same after `merge_equivalent_arms`.
        unmerged_rows: The indexes of the rows on which some arm would not act like control.
    """

    offsets: Ints
    arm: Ints
    pattern: Ints
    shares: Floats
    table: Floats
    merged: Floats
    unmerged_rows: Ints

    @classmethod
    def of(cls, log: Log, like_control: Bools) -> "Mixture | None":
        """Return the mixture, or None if the log has no regimes. `like_control` has shape [rows, arms]."""
        if (regimes := log.regimes) is None:
            return None
        # Each pattern is split by which arms act like control.
        pattern = pd.DataFrame(like_control).assign(old=regimes.pattern)
        pattern = pattern.groupby(list(pattern.columns), sort=False).ngroup().to_numpy(np.int64)
        example = np.empty(pattern.max() + 1, dtype=np.int64)
        example[pattern] = np.arange(len(pattern))  # one row of each pattern
        table = regimes.table[regimes.pattern[example]]
        alike = like_control[example].repeat(len(regimes.names), axis=0)
        merged = merge_equivalent_arms(table.reshape(-1, log.n_arms), alike).reshape(table.shape)
        unmerged_rows = np.flatnonzero(~like_control.all(axis=1))
        return cls(log.offsets, merged_arm(log, like_control), pattern, regimes.shares, table, merged, unmerged_rows)

    @cached_property
    def propensity(self) -> Floats:
        """The probability of each arm, not merged, given the episode's earlier merged arms, shape [rows, arms]."""
        return posterior_means(self.offsets, self.pattern, self.shares, self.merged, self.arm, self.table)

    def excess_approvals(self, approved: Bools) -> tuple[Floats, Floats]:
        """Return the number of approving reviews so far, minus its expectation given the episode's merged arms.

        Args:
            approved: Marks the rows on which an approving review was drawn.

        Returns:
            The excess before each row, shape [rows], and at the end of each episode, shape [episodes].
        """
        control = self.merged[:, :, 0]
        rate = np.divide(control - self.table[:, :, 0], control, out=np.zeros(control.shape), where=control > 0)
        before, final = _expected_approvals(self.offsets, self.pattern, self.shares, self.merged, self.arm, rate)
        return sum_before(approved, self.offsets) - before, episode_sums(approved.astype(float), self.offsets) - final


@compiled
def _expected_approvals(
    offsets: Ints, pattern: Ints, shares: Floats, merged: Floats, arm: Ints, rate: Floats
) -> tuple[Floats, Floats]:
    """Return the posterior mean of the number of approving reviews, before each row and at the end of each episode.

    `rate` is the probability that a merged arm of 0 was really a review, shape [patterns, regimes].
    """
    before, final = np.empty(len(pattern)), np.empty(len(offsets) - 1)
    for episode in range(len(final)):
        posterior, by_regime, expected = shares.copy(), np.zeros(len(shares)), 0.0
        for row in range(offsets[episode], offsets[episode + 1]):
            before[row], total, expected = expected, 0.0, 0.0
            for regime in range(len(shares)):
                by_regime[regime] += rate[pattern[row], regime] if arm[row] == 0 else 0.0
                posterior[regime] *= merged[pattern[row], regime, arm[row]]
                total += posterior[regime]
                expected += posterior[regime] * by_regime[regime]
            posterior /= total
            expected /= total
        final[episode] = expected
    return before, final
