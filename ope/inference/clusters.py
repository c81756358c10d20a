"""Clusters: the groups of episodes that a standard error treats as independent of one another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, shown, warn
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.tuning import TUNING


@dataclass(frozen=True)
class Clusters:
    """The cluster of each episode.

    Attributes:
        by: "task" or "episode".
        of_episode: Cluster numbers, shape [episodes].
    """

    by: str
    of_episode: Ints

    @classmethod
    def of(cls, log: Log, cluster: str | None) -> "Clusters":
        """Cluster by task if the log has two or more tasks, and otherwise by episode, unless `cluster` says which."""
        tasks = log.by_episode("task") if "task" in log.rows else pd.Series([], dtype="category")
        if cluster_unit(log.source, cluster, tasks.nunique()) == "task":
            return cls("task", tasks.cat.codes.to_numpy(dtype=np.int64))
        return cls("episode", np.arange(log.n_episodes))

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


def cluster_unit(source: str, asked: str | None, n_tasks: int) -> str:
    """Return "task" or "episode", from the user's `cluster` argument and the number of tasks in the log."""
    if asked not in (None, "auto", "task", "episode"):
        raise LogError(
            f"cluster is {shown(asked)}, but must be 'task' or 'episode'. "
            "To cluster by another column, use --map THEIRS=task."
        )
    if asked == "task" and n_tasks < 2:
        raise LogError(
            f"{source}: clustering by task needs a task column with two or more tasks. Use --cluster episode."
        )
    return "task" if asked != "episode" and n_tasks >= 2 else "episode"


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
    scope = "new tasks like these" if by == "task" else "new runs of these same tasks"
    return f"95% intervals are clustered by {by} ({count:,} clusters), so they apply to {scope}."
