"""Tests of whether episodes were assigned independently of one another.

The tests use each episode's first draw: its regime, or else the arm of its first randomized row. If the draws are
independent, their sum within any group of episodes has a known variance. Blocked randomization, such as an A/B test
that is paired by task, gives less than that (underdispersion). Cluster randomization, such as one draw for each user,
gives more (overdispersion), and so do shares that changed during the trial.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import shown
from ope.log.model import Log
from ope.log.order import known_order
from ope.log.regimes import BLOCK
from ope.tuning import TUNING

_PERIODS = 5  # the order of the episodes is tested by cutting it into this many groups
_MIN_GROUPS_PER_ARM = 3  # a column with fewer is more likely a record of the arm than the unit of assignment


@dataclass(frozen=True)
class Dispersion:
    """How much the first draws vary between groups, against what independent draws would give.

    Attributes:
        p_less: The p-value for underdispersion.
        p_more: The p-value for overdispersion.
        correlation: The intraclass correlation: that between two draws in the same group.
        groups_per_arm: The number of groups that drew an arm more often than expected, or the number that drew it
            less often, whichever is smaller. Groups of one episode are not counted.
    """

    p_less: float = 1.0
    p_more: float = 1.0
    correlation: float = 0.0
    groups_per_arm: int = 0


@dataclass(frozen=True)
class FirstDraws:
    """Each episode's first draw. `drawn` has shape [episodes], and `probabilities` has shape [episodes, choices]."""

    drawn: Ints
    probabilities: Floats

    @classmethod
    def of(cls, log: Log) -> "FirstDraws":
        """Return the regimes if the log has them, and otherwise the first randomized arms."""
        if (regimes := log.regimes) is not None:
            return cls(regimes.of_episode, np.broadcast_to(regimes.shares, (log.n_episodes, len(regimes.names))))
        first, rows = log.offsets[:-1].copy(), np.flatnonzero(log.randomized)
        rows = rows[np.diff(log.episode_of_row[rows], prepend=-1) > 0]
        first[log.episode_of_row[rows]] = rows  # an episode with no draw keeps a row that has no variance
        drawn, probabilities = log.arm[first], log.propensity[first]
        if np.isnan(probabilities).any():  # pscore gives only the drawn arm's probability
            probabilities = np.broadcast_to(np.bincount(drawn, minlength=log.n_arms) / len(drawn), probabilities.shape)
        return cls(drawn, probabilities)

    def dispersion(self, labels: pd.Series | Ints) -> Dispersion:
        """Test the draws within the groups that share a label, shape [episodes]. An episode with none is on its own.

        The statistic is the sum, over pairs of episodes in a group, of the product of their centred draws. Adding the
        sum of the draws' variances makes it a sum of squares, which has about a gamma distribution.
        """
        from scipy.special import gammainc, gammaincc

        group, names = pd.factorize(labels)
        group = np.where(group < 0, len(names) + np.arange(len(group)), group)
        if not (several := np.bincount(group) > 1).any():
            return Dispersion()

        def over_pairs(values: Floats) -> float:
            """Return the sum of values[i] * values[j] over the ordered pairs of distinct episodes in a group."""
            return float((np.bincount(group, values) ** 2).sum() - (values**2).sum())

        products = mean = variance = products_if_constant = 0.0
        groups_per_arm, n_choices = 0, self.probabilities.shape[1]
        for choice in range(1, n_choices):
            probability = self.probabilities[:, choice]
            centred, own_variance = (self.drawn == choice) - probability, probability * (1 - probability)
            products += over_pairs(centred)
            mean += own_variance[several[group]].sum()
            products_if_constant += over_pairs(np.sqrt(own_variance))
            # The realised variance guards against a rare arm that happens to be drawn twice in one group.
            variance += 2 * max(over_pairs(own_variance), over_pairs(centred**2))
            surplus = np.bincount(group, centred)[several]
            groups_per_arm = max(groups_per_arm, min((surplus > 0).sum(), (surplus < 0).sum()))
        if products_if_constant < 1e-9:
            return Dispersion()
        variance *= 1 if n_choices == 2 else 2  # the most that the choices' correlation with one another can add
        shape, scaled = mean**2 / variance, max(mean + products, 0) * mean / variance
        correlation = products / products_if_constant
        return Dispersion(gammainc(shape, scaled), gammaincc(shape, scaled), correlation, groups_per_arm)


def find_dependence(log: Log) -> Log:
    """Return the log with its `blocks` and `randomized_by`, and with a diagnostic if its shares were not constant."""
    draws = FirstDraws.of(log)
    by_task = draws.dispersion(log.by_episode("task")) if "task" in log.rows else Dispersion()
    if BLOCK in log.rows:
        log = replace(log, blocks=blocks_of(log))
    elif min(by_task.p_less, by_task.p_more) < TUNING.blocked_level:
        log = replace(log, blocks=("task",))

    by_column = {"task": by_task} | {name: draws.dispersion(log.by_episode(name)) for name in _possible_units(log)}
    constant = {name: each for name, each in by_column.items() if _is_constant(each)}
    if constant:
        column = min(constant, key=lambda name: constant[name].p_more)
        log = replace(log, blocks=(column,), randomized_by=column)
    if log.regimes is not None and (fault := _unequal_shares(log, draws, by_task)):
        log = replace(log, faults=(*log.faults, fault))
    return log


def blocks_of(log: Log) -> tuple[str, ...]:
    """Return `Log.blocks` for a log that records them. Blocks are numbered within each task."""
    return ("task", BLOCK) if "task" in log.rows else (BLOCK,)


def _possible_units(log: Log) -> list[str]:
    """Return the features that could name a unit of assignment, with text before numbers, so that ids win a tie."""
    names = [name for name in log.features if log.by_episode(name).nunique() >= 2 * _MIN_GROUPS_PER_ARM]
    return sorted(names, key=lambda name: log.rows[name].dtype == float)


def _is_constant(dispersion: Dispersion) -> bool:
    """Return whether the draw is all but constant within each group, as if each group had been drawn once."""
    return (
        dispersion.p_more < TUNING.dependence_level
        and dispersion.correlation > TUNING.constant_arm_correlation
        and dispersion.groups_per_arm >= _MIN_GROUPS_PER_ARM
    )


def _unequal_shares(log: Log, draws: FirstDraws, by_task: Dispersion) -> Diagnostic | None:
    """Return a diagnostic if the regimes' shares depend on the task, the phase or the order of the episodes."""
    if log.randomized_by not in (None, "task"):
        return None  # the tests assume a draw for each episode, so a few large users would look like a change of shares
    tests = {"the task": by_task}
    if "phase" in log.rows:
        tests["the phase"] = draws.dispersion(log.by_episode("phase"))
    if (order := known_order(log)) is not None:
        tests["the order of the episodes"] = draws.dispersion(pd.qcut(order, _PERIODS, labels=False, duplicates="drop"))
    for name, test in tests.items():
        if test.p_more < TUNING.dependence_level:
            return Diagnostic(
                Code.UNEQUAL_SHARES,
                f"an episode's regime depends on {name}, so the shares were not the same for all and the estimate may "
                "be biased (analyse each stretch of constant shares on its own, as a phase)",
            )
    return None


def dependence_warning(log: Log) -> list[Diagnostic]:
    """Return the warning that one draw was made for each value of a column, if that is so."""
    if log.randomized_by in (None, "task"):
        return []
    message = (
        f"{log.source}: episodes with the same {shown(log.randomized_by)} have the same "
        f"{'regime' if log.regimes else 'first arm'}, so they were not randomized one by one. If there was one draw "
        f"for each {log.randomized_by}, use --cluster {log.randomized_by}. If not, the propensities are wrong."
    )
    return [Diagnostic(Code.CLUSTERED_DRAWS, message)]
