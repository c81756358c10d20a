"""Standard errors and intervals, written once, on scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.errors import LogError, shown, warn
from ope.log.model import Log

FEW_CLUSTERS = 30


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    se: float
    df: int

    @classmethod
    def from_scores(cls, scores: Floats, cluster: Ints) -> "Estimate":
        """The mean of the scores, with its cluster-robust error. For a paired difference, subtract scores."""
        groups = int(np.count_nonzero(np.bincount(cluster)))
        value = float(scores.mean()) if len(scores) else np.nan
        if groups < 2:
            return cls(value, np.nan, 0)
        sums = np.bincount(cluster, weights=scores - value)
        return cls(value, float(np.sqrt(groups / (groups - 1) * (sums**2).sum())) / len(scores), groups - 1)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        from scipy.special import stdtrit

        margin = float(stdtrit(self.df, (1 + level) / 2)) * self.se if self.df > 0 else np.nan
        return self.value - margin, self.value + margin

    @property
    def p_value(self) -> float:
        """Two-sided, against a true value of 0."""
        from scipy.special import stdtr

        if not self.se > 0:
            return np.nan if np.isnan(self.se) else float(abs(self.value) < 1e-12)
        return float(2 * stdtr(self.df, -abs(self.value) / self.se))

    def columns(self, name: str, prefix: str = "") -> dict[str, float]:
        low, high = self.interval()
        return {name: self.value, f"{prefix}se": self.se, f"{prefix}low": low, f"{prefix}high": high}


UNKNOWN = Estimate(np.nan, np.nan, 0)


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
