"""Whether a log holds episodes that a policy has already seen."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.log.model import Log

_MOST_MARKS = 20_000
_IMPLAUSIBLE = 1e-3


@dataclass(frozen=True)
class Marks:
    """Hashes of a log's episodes: all of them, or the least `_MOST_MARKS`, which are a fair sample.

    Ids alone would not do, since every trial may count from 1. So each covers the steps, arms, outcome and the
    policy's features too.
    """

    outcome: str
    features: tuple[str, ...]
    hashes: str  # 8 bytes each, in base 64

    @classmethod
    def of(cls, log: Log, outcome: str, features: Iterable[str]) -> "Marks":
        features = tuple(features)
        least = np.sort(_hashes(log, outcome, features)[0])[:_MOST_MARKS]
        return cls(outcome, features, base64.b64encode(least.tobytes()).decode())

    @classmethod
    def restored(cls, outcome: str, features: Iterable[str], hashes: str) -> "Marks":
        """Raises ValueError or TypeError if they are damaged."""
        if not len(np.frombuffer(base64.b64decode(hashes, validate=True), "<u8")):
            raise ValueError("it lists no episodes")
        return cls(str(outcome), tuple(map(str, features)), hashes)

    def reused_in(self, log: Log) -> list[str]:
        """The ids of the episodes that are these same ones. None, if so many could be alike by chance."""
        from scipy.stats import poisson

        known = np.frombuffer(base64.b64decode(self.hashes), "<u8")
        outcome = self.outcome if self.outcome in log.outcome_names else log.outcome_name()
        marks, contents = _hashes(log, outcome, self.features)
        # An id often fixes the task, and runs of one task are more alike than others.
        tasks = log.by_episode("task").cat.codes if "task" in log.rows else 0
        runs = pd.DataFrame({"content": contents, "task": tasks, "all": 0})
        alike = max(_pairs(runs[[group, "content"]]) / max(_pairs(runs[[group]]), 1) for group in ("task", "all"))
        same, tested = np.isin(marks, known), (marks <= known.max()).sum()
        by_chance = poisson.sf(same.sum() - 1, alike * tested) > _IMPLAUSIBLE
        return [] if by_chance else log.by_episode("episode")[same].tolist()


def _pairs(rows: pd.DataFrame) -> float:
    counts = rows.value_counts().to_numpy(dtype=float)
    return float(counts @ (counts - 1))


def _hashes(log: Log, outcome: str, features: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Per episode, with its id and without. Neither depends on the file's format."""
    columns = [log.rows["step"], log.arm, log.outcomes(outcome)[log.episode_of_row]]
    columns += [log.rows[log.readable(name)] for name in features]
    rows = np.column_stack([_as_numbers(column) for column in columns]).astype("<f4", order="C")
    contents = [_digest(np.nan_to_num(episode).tobytes()) for episode in np.split(rows, log.offsets[1:-1])]
    marks = [_digest(name.encode() + each) for name, each in zip(log.by_episode("episode"), contents, strict=True)]
    return np.frombuffer(b"".join(marks), "<u8"), np.frombuffer(b"".join(contents), "<u8")


def _as_numbers(column: pd.Series | np.ndarray) -> np.ndarray:
    if not (isinstance(column, pd.Series) and column.dtype == "category"):
        return np.asarray(column, dtype=float)
    codes = [int.from_bytes(_digest(str(text).encode())[:3]) for text in column.cat.categories]
    return np.array([*codes, -1.0])[column.cat.codes]


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
