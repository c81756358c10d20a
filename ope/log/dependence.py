"""Tests of whether episodes were assigned independently of one another.

The tests use each episode's first draw: its regime, or else the arm of its first randomized row. If the draws are
independent, their sum within any group of episodes has a known variance. Blocked randomization, such as an A/B test
that is paired by task, gives less than that (underdispersion). Cluster randomization, such as one draw for each user,
gives more (overdispersion), and so do shares that changed during the trial.
"""

from collections.abc import Iterator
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
    if log.regimes is not None and (fault := _unequal_shares(log, by_task)):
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


def _unequal_shares(log: Log, by_task: Dispersion) -> Diagnostic | None:
    """Return a diagnostic if the regimes' shares depend on an episode's task, phase, order or features."""
    whole, log = log, log.independent_episodes()
    draws = FirstDraws.of(log)
    tests = {name: draws.dispersion(groups) for name, groups in _strata(log)}
    if whole.randomized_by == "task":  # it may have been drawn for each task, or chosen for it
        tests["the task"] = by_task
    if not (failed := [name for name, test in tests.items() if test.p_more < TUNING.dependence_level]):
        return None
    return Diagnostic(
        Code.UNEQUAL_SHARES,
        f"an episode's regime depends on {failed[0]}, so the shares were not the same for all and the estimate may be "
        "biased",
        remedy="make each group with constant shares a phase, and pick one; or if this is a column that is learned "
        "after assignment, name it post_NAME",
    )


def _strata(log: Log) -> Iterator[tuple[str, pd.Series | Ints]]:
    """Yield each way of grouping the episodes that must not predict their regimes, with its name for a message."""
    assert log.regimes is not None

    def fifths(order: np.ndarray) -> Ints:
        return pd.qcut(order, _PERIODS, labels=False, duplicates="drop")

    yield from ((f"the {name}", log.by_episode(name)) for name in ("task", "phase") if name in log.rows)
    if (order := known_order(log)) is not None:
        yield "the order of the episodes", fifths(order)
    else:  # either of these may be the order of time, unless it merely lists one regime after another
        alphabetical = pd.factorize(log.by_episode("episode").astype("str"), sort=True)[0]
        for name, order in (("their ids", alphabetical), ("the file", log.file_order)):
            runs = 0 if order is None else 1 + np.count_nonzero(np.diff(log.regimes.of_episode[np.argsort(order)]))
            if order is not None and runs > len(log.regimes.names):
                yield f"the order of the episodes in {name}", fifths(order)
    for name in log.features:
        if not records_the_regime(log, name):
            codes, values = pd.factorize(log.by_episode(name), sort=True)
            yield f"the column {shown(name)}", codes if len(values) <= TUNING.levels_tested else fifths(codes)


def records_the_regime(log: Log, name: str) -> bool:
    """Return whether a column has one value for each regime, as a second name for it or its reviewer's would."""
    assert log.regimes is not None
    return bool(log.rows[name].groupby(log.regimes.of_episode[log.episode_of_row]).nunique(dropna=False).max() <= 1)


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
