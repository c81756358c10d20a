"""Detecting episodes that a policy has already been trained or chosen on."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from ope.log.model import Log

_MAX_HASHES = 20_000
_COINCIDENCE_LEVEL = 1e-3  # matches count as reuse only if coincidence gives so many with at most this probability


@dataclass(frozen=True)
class EpisodeHashes:
    """Hashes of a log's episodes. A large log keeps only the smallest hashes, which are a random sample.

    Ids alone cannot identify episodes, since every trial may count from 1. Each hash therefore also covers the
    episode's steps, arms, outcome and the policy's features. Saved routers store these attributes by name.
    """

    outcome: str
    features: tuple[str, ...]
    hashes: str  # 8 bytes each, in base 64

    def __post_init__(self) -> None:
        if not len(self._decode()):
            raise ValueError("it lists no episodes")

    @classmethod
    def of(cls, log: Log, outcome: str, features: Iterable[str]) -> "EpisodeHashes":
        """Hash the log's episodes."""
        features = tuple(features)
        smallest = np.sort(_hash_episodes(log, outcome, features)[0])[:_MAX_HASHES]
        return cls(outcome, features, base64.b64encode(smallest.tobytes()).decode())

    def reused_in(self, log: Log) -> list[str]:
        """Return the ids of the log's episodes that match a hash, or [] if coincidence can explain the matches."""
        from scipy.stats import poisson

        known = self._decode()
        outcome = self.outcome if self.outcome in log.outcome_names else log.outcome_name()
        hashes, contents = _hash_episodes(log, outcome, self.features)
        # An id often determines the task, and two runs of one task are more likely to be identical than others.
        tasks = log.by_episode("task").cat.codes if "task" in log.rows else 0
        runs = pd.DataFrame({"content": contents, "task": tasks, "all": 0})
        match_rate = max(_match_rate(runs, group) for group in ("task", "all"))
        matches, tested = np.isin(hashes, known), (hashes <= known.max()).sum()
        is_coincidence = poisson.sf(matches.sum() - 1, match_rate * tested) > _COINCIDENCE_LEVEL
        return [] if is_coincidence else log.by_episode("episode")[matches].tolist()

    def _decode(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.hashes, validate=True), "<u8")


def _match_rate(runs: pd.DataFrame, group: str) -> float:
    """Return the share of pairs of episodes in the same group that have identical content."""
    identical, total = (runs.value_counts(by).to_numpy(dtype=float) for by in ([group, "content"], [group]))
    return identical @ (identical - 1) / max(total @ (total - 1), 1)


def _hash_episodes(log: Log, outcome: str, features: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return hashes with and without the episode's id, each of shape [episodes]. The file format affects neither."""
    columns = [log.rows["step"], log.arm, log.outcomes(outcome)[log.episode_of_row]]
    columns += [log.rows[log.readable(name)] for name in features]
    rows = np.column_stack([_as_numbers(column) for column in columns]).astype("<f4", order="C")
    data, ends = np.nan_to_num(rows).tobytes(), (log.offsets * rows.strides[0]).tolist()
    contents = [_digest(data[start:stop]) for start, stop in pairwise(ends)]
    ids = log.by_episode("episode").tolist()
    with_ids = [_digest(name.encode() + each) for name, each in zip(ids, contents, strict=True)]
    return np.frombuffer(b"".join(with_ids), "<u8"), np.frombuffer(b"".join(contents), "<u8")


def _as_numbers(column: pd.Series | np.ndarray) -> np.ndarray:
    """Return the column as floats, shape [rows]. A category becomes a short hash of its text."""
    if not (isinstance(column, pd.Series) and column.dtype == "category"):
        return np.asarray(column, dtype=float)
    codes = [int.from_bytes(_digest(str(text).encode())[:3]) for text in column.cat.categories.tolist()]
    return np.array([*codes, -1.0])[column.cat.codes]


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
