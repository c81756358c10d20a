"""Which episodes count as independent of one another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Code
from ope.errors import LogError, shown, warn
from ope.inference.estimate import Estimate
from ope.inference.limits import FEW_CLUSTERS
from ope.log.model import Log


@dataclass(frozen=True)
class Clusters:
    by: str
    of_episode: Ints

    @classmethod
    def of(cls, log: Log, cluster: str | None) -> "Clusters":
        """By task when the log has two or more, unless `cluster` says otherwise."""
        if cluster not in (None, "auto", "task", "episode"):
            raise LogError(
                f"cluster is {shown(cluster)}, but must be 'task' or 'episode'. "
                "To cluster by another column, use --map THEIRS=task."
            )
        tasks = log.by_episode("task") if "task" in log.rows else pd.Series([], dtype="category")
        if cluster != "episode" and tasks.nunique() >= 2:
            return cls("task", tasks.cat.codes.to_numpy(dtype=np.int64))
        if cluster == "task":
            raise LogError(
                f"{log.source}: clustering by task needs a task column with two or more tasks. Use --cluster episode."
            )
        return cls("episode", np.arange(log.n_episodes))

    def select(self, episodes: Bools) -> "Clusters":
        return Clusters(self.by, self.of_episode[episodes])

    @cached_property
    def numbers(self) -> Ints | None:
        """None if each episode is its own cluster, which is quicker."""
        return None if np.array_equal(self.of_episode, np.arange(len(self.of_episode))) else self.of_episode

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.of_episode)))

    def estimate(self, scores: Floats) -> Estimate:
        return Estimate.from_scores(scores, self.numbers)

    def announce(self) -> str:
        return announcement(self.by, self.count)


def announcement(by: str, count: int) -> str:
    """The sentence that says which question the intervals answer. Warns if the clusters are few."""
    if count < FEW_CLUSTERS:
        other = " For these same tasks, use --cluster episode." if by == "task" else ""
        warn(
            Code.FEW_CLUSTERS,
            f"Only {count} {by}s to cluster by; under {FEW_CLUSTERS}, intervals may be too narrow.{other}",
        )
    question = "new tasks like these" if by == "task" else "these same tasks, run again"
    return f"95% intervals are clustered by {by} ({count:,} clusters), so they speak of {question}."
