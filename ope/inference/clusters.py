"""Which episodes count as independent of one another."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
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

    @property
    def count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.of_episode)))

    def estimate(self, scores: Floats) -> Estimate:
        return Estimate.from_scores(scores, self.of_episode)

    def announce(self) -> str:
        """The sentence that says which question the intervals answer. Warns if the clusters are few."""
        if self.count < FEW_CLUSTERS:
            other = " For these same tasks, use --cluster episode." if self.by == "task" else ""
            warn(
                f"Only {self.count} {self.by}s to cluster by; under {FEW_CLUSTERS}, intervals may be too narrow.{other}"
            )
        question = "new tasks like these" if self.by == "task" else "these same tasks, run again"
        return f"95% intervals are clustered by {self.by} ({self.count:,} clusters), so they speak of {question}."
