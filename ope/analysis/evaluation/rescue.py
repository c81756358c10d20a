"""Bounds on the share of episodes that a policy rescues, and on the share that it harms.

No log shows both fates of one episode. But until the policy and the baseline first part they share one, and from there
the two chances of success bound it (Frechet). Any rule for picking a bound gives a valid one, so the outcome model
only makes them tighter (Kallus, 2022).
"""

import numpy as np

from ope.analysis.evaluation.comparison import Comparison
from ope.arrays import Floats, Ints, compiled
from ope.inference.small_sample import OutcomeWeights, allow_for_unseen_event

RESCUE_COLUMNS = ("rescue_low", "rescue_high", "harm_low", "harm_high")
_LEVEL = 1 - 0.05 / 3  # each end is the best of up to three


def rescue_and_harm(comparison: Comparison, lower_is_better: bool) -> dict[str, float]:
    """95% outer limits, for an outcome that is 0 or 1."""
    policy, base, gain = comparison.policy, comparison.base, comparison.gain
    if base is None or not policy.fit.binary or policy.fit.outcome not in policy.log.rows or np.isnan(gain.se):
        return dict.fromkeys(RESCUE_COLUMNS, np.nan)
    least, most = gain.interval(_LEVEL)
    our_low, our_high = comparison.value.interval(_LEVEL)
    their_low, their_high = Comparison(base, None, comparison.clusters).value.interval(_LEVEL)
    up, down = [least, min(our_high, 1 - their_low)], [-most, min(their_high, 1 - our_low)]
    if (tight := _from_where_they_part(comparison)) is not None:
        up, down = ([max(a[0], b[0]), min(a[1], b[1])] for a, b in zip((up, down), tight, strict=True))
    ends = np.clip([*down, *up] if lower_is_better else [*up, *down], 0, 1)
    ends[1::2] = np.maximum(ends[1::2], ends[::2])
    return dict(zip(RESCUE_COLUMNS, ends.tolist(), strict=True))


def _from_where_they_part(comparison: Comparison) -> list[tuple[float, float]] | None:
    """Limits on the chances of 0 becoming 1, and of 1 becoming 0. None if the weights cannot be relied on."""
    policy, base = comparison.policy, comparison.base
    assert base is not None
    if policy.fit is not base.fit or not comparison.has_followers:
        return None
    data = policy.data
    parting = _first_parting(policy.acts, base.acts, data.offsets)
    reach, q = policy.arriving[parting], data.q.take(parting, axis=0)
    fates = [side.dr_from_each_row[parting] for side in (policy, base)]
    guesses = [np.einsum("ij,ij->i", np.nan_to_num(side.acts.take(parting, axis=0)), q) for side in (policy, base)]
    episode, count = data.episode_of_row[parting], len(data.offsets) - 1
    lean = OutcomeWeights.of(np.bincount(episode, reach, count).astype(float), comparison.clusters.numbers)

    def limit(scores: Floats, end: int) -> float:
        estimate = comparison.clusters.estimate(np.bincount(episode, reach * scores, count).astype(float))
        return (allow_for_unseen_event(estimate, lean, 1.0) if end else estimate).interval(_LEVEL)[end]

    def bounds(one: int, zero: int) -> tuple[float, float]:
        least = (guesses[one] > guesses[zero]) * (fates[one] - fates[zero])
        most = np.where(guesses[one] < 1 - guesses[zero], fates[one], 1 - fates[zero])
        return limit(least, 0), limit(most, 1)

    return [bounds(0, 1), bounds(1, 0)]


@compiled
def _first_parting(ours: Floats, theirs: Floats, offsets: Ints) -> Ints:
    """The first row where the two differ, of each episode that has one."""
    found, count = np.empty(len(offsets), dtype=np.int64), 0
    for episode in range(len(offsets) - 1):
        for row in range(offsets[episode], offsets[episode + 1]):
            differ = False
            for arm in range(ours.shape[1]):
                differ |= abs(ours[row, arm] - theirs[row, arm]) > 1e-12
            if differ:
                found[count], count = row, count + 1
                break
    return found[:count]
