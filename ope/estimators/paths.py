"""Scoring a policy of a branch log on its own paths, with no model and no importance weights."""

import numpy as np

from ope.arrays import Bools, Floats
from ope.log.model import Log

_FIRST_ROWS = 1000  # regimes that differ from the policy on these need no further comparison


def same_regimes(log: Log, probabilities: Floats) -> list[int]:
    """Return the indexes of the regimes that have these probabilities, shape [rows, arms], on every row."""
    regimes = log.regimes
    assert regimes is not None

    def is_same(regime: int, rows: slice) -> bool:
        return np.allclose(regimes.table[regimes.pattern[rows], regime], probabilities[rows], rtol=0, atol=1e-9)

    return [k for k in range(len(regimes.names)) if is_same(k, slice(_FIRST_ROWS)) and is_same(k, slice(None))]


def own_regime(log: Log, name: str | None, probabilities: Floats) -> int | None:
    """Return the regime whose paths are this policy's, or None. Among equal regimes, one of the same name wins."""
    if log.regimes is None or log.branches is None:
        return None
    alike = [k for k in same_regimes(log, probabilities) if log.regimes.shares[k]]
    return next((k for k in alike if log.regimes.names[k] == name), alike[0] if alike else None)


def path_estimate(log: Log, regime: int, outcomes: Floats) -> tuple[Floats, Floats]:
    """Return scores for a regime's value, and the weight of each outcome in it. Both have shape [episodes].

    The value is that of the first regime, which every root runs, plus the mean of their paired differences. If every
    root has both outcomes, that is the regime's own mean. The score of an episode with no outcome is to be left out.
    """
    assert log.regimes is not None
    known, of_episode = np.isfinite(outcomes), log.regimes.of_episode
    scores, weights = _mean(outcomes, of_episode == 0, known)
    if regime:
        differences, first = paired_differences(log, regime, 0, outcomes)
        of_difference, own_weights = _mean(differences, of_episode == regime, known)
        scores = scores + of_difference
        weights = weights + own_weights - np.bincount(first[first >= 0], own_weights[first >= 0], len(first))
    return scores, weights


def paired_differences(log: Log, regime: int, other: int, outcomes: Floats) -> tuple[Floats, np.ndarray]:
    """Return each episode's outcome minus that of its root's episode under the `other` regime, and that one's index.

    Both have shape [episodes]. They are NaN and -1 except on the episodes of `regime` that have such a partner.
    """
    assert log.regimes is not None
    assert log.branches is not None
    root, of_episode = log.branches.root, log.regimes.of_episode
    by_root = np.full(root.max() + 1, -1)
    by_root[root[of_episode == other]] = np.flatnonzero(of_episode == other)
    partner = np.where(of_episode == regime, by_root[root], -1)
    return np.where(partner >= 0, outcomes - outcomes[partner], np.nan), partner


def _mean(values: Floats, members: Bools, counted: Bools) -> tuple[Floats, Floats]:
    """Return scores whose mean is that of the `members`' known values, and the weight of each value in them.

    The caller averages scores over the `counted` episodes, which are all that have an outcome, in any regime.
    """
    if not (used := members & np.isfinite(values)).any():
        return np.full(len(values), np.nan), np.zeros(len(values))
    mean, weight = values[used].mean(), counted.sum() / used.sum()
    return mean + np.where(used, weight * (values - mean), 0.0), weight * members
