"""Clusters: the groups of episodes that a standard error treats as independent of one another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, choices, shown, warn
from ope.files.names import find_name
from ope.inference.estimate import Estimate
from ope.log.columns import has_role
from ope.log.model import Log
from ope.tuning import TUNING


@dataclass(frozen=True)
class Clusters:
    """The cluster of each episode.

    Attributes:
        by: "task", "episode", or another column.
        of_episode: Cluster numbers, shape [episodes].
    """

    by: str
    of_episode: Ints

    @classmethod
    def of(cls, log: Log, cluster: str | None) -> "Clusters":
        """Cluster by task if the log has two or more tasks, and otherwise by episode, unless `cluster` says which."""
        by = cluster_unit(log, cluster, log.by_episode("task").nunique() if "task" in log.rows else 0)
        if by == "episode":
            return cls(by, np.arange(log.n_episodes))
        if by == "root" and log.branches:
            return cls(by, log.branches.root)
        return cls(by, cluster_labels(log, by).cat.codes.to_numpy(dtype=np.int64))

    def design_diagnostics(self, log: Log) -> list[Diagnostic]:
        """Return the log's `faults`, and a further diagnostic if the clusters split a unit of randomization."""
        if log.randomized_by is None or pd.Series(self.of_episode).groupby(log.block_of_episode).nunique().max() == 1:
            return list(log.faults)
        message = (
            f"there was one draw for each {log.randomized_by}, so clustering by {self.by} makes the interval too "
            f"narrow (use --cluster {log.randomized_by})"
        )
        return [*log.faults, Diagnostic(Code.CLUSTERED_DRAWS, message)]

    def select(self, episodes: Bools) -> "Clusters":
        """Return the clusters of the marked episodes. They keep their numbers."""
        return Clusters(self.by, self.of_episode[episodes])

    @cached_property
    def count(self) -> int:
        """The number of clusters that have an episode."""
        return int(np.count_nonzero(np.bincount(self.of_episode)))

    @property
    def shared(self) -> Ints | None:
        """The cluster numbers, or None if each episode is its own cluster."""
        return None if self.by == "episode" else self.of_episode

    def estimate(self, scores: Floats) -> Estimate:
        """Return the mean of per-episode scores, with its cluster-robust standard error."""
        return Estimate.from_scores(scores, self.of_episode)

    def announce(self) -> str:
        """Return `describe_clusters` for these clusters."""
        return describe_clusters(self.by, self.count)


def cluster_unit(log: Log, asked: str | None, n_tasks: int) -> str:
    """Return "episode" or the column to cluster by, from the user's `cluster` argument and the number of tasks."""
    if asked == "task" and n_tasks < 2:
        raise LogError(
            f"{log.source}: clustering by task needs a task column with two or more tasks. Use --cluster episode."
        )
    if log.branches and (asked in ("root", "episode") or (asked in (None, "auto") and n_tasks < 2)):
        return "root"  # The episodes of one root are not independent.
    if asked in (None, "auto", "task", "episode"):
        return "task" if asked != "episode" and n_tasks >= 2 else "episode"
    columns = [name for name in log.rows if name in ("episode", "task", "phase") or not has_role(name)]
    if (column := find_name(str(asked), columns)) is None:
        raise LogError(f"{log.source}: has no column {shown(asked)} to cluster by. {choices(str(asked), columns)}")
    return column


def cluster_labels(log: Log, column: str) -> pd.Series:
    """Return each episode's value of the column as a categorical, shape [episodes]. It must have exactly one."""
    labels = log.by_episode(column).astype("category")
    if column not in ("task", "phase"):  # those were checked on reading
        by_episode = log.rows[column].groupby(log.episode_of_row)
        labels, counts = by_episode.first().astype("category"), by_episode.nunique().to_numpy()
        if (counts != 1).any():
            episode = shown(log.by_episode("episode")[counts != 1].iloc[0])
            raise LogError(
                f"{log.source}: episode {episode} has {counts[counts != 1][0]} values of {shown(column)}. "
                "To cluster by a column, give each episode exactly one."
            )
    return labels


def cluster_diagnostics(by: str, count: int) -> list[Diagnostic]:
    """Return a diagnostic if the clusters are too few for any interval to be trusted."""
    message = f"there are fewer than {TUNING.min_clusters} {by}s to cluster by, so the interval may be too narrow"
    return [Diagnostic(Code.TOO_FEW_CLUSTERS, message)] if count < TUNING.min_clusters else []


def describe_clusters(by: str, count: int) -> str:
    """Return the sentence that says what the intervals generalize to. Warn if the clusters are few."""
    if count < TUNING.few_clusters:
        advice = " To estimate for these same tasks only, use --cluster episode." if by == "task" else ""
        warn(
            Code.FEW_CLUSTERS,
            f"There are only {count} {by}s to cluster by. Under {TUNING.few_clusters}, intervals may be too narrow."
            f"{advice}",
        )
    scope = "new runs of these same tasks" if by in ("episode", "root") else f"new {by}s like these"
    return f"95% intervals are clustered by {by} ({count:,} clusters), so they apply to {scope}."
