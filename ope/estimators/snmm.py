"""G-estimation of a structural nested mean model with linear blips."""

import numpy as np

from ope.arrays import Floats, episode_sums, offsets_of, sum_after
from ope.fitting.trajectories import Trajectories

_RANK_TOLERANCE = 1e-9


def snmm_scores(data: Trajectories, target: Floats, basis: Floats) -> Floats:
    """The policy's value, if the blip of each treatment is linear in `basis` (one row per randomized row).

    H[t] = (reward to go) - sum over s >= t of (A[s] - pi[s]) phi[s]'psi is the outcome had the policy taken
    over at t. psi solves sum (A[t] - p[t]) phi[t] (H[t] - m[t]) = 0, where m only cuts variance. The score is
    H at the first step, less the episode's influence on psi times the slope of the mean H in psi.
    """
    rows, outcome = data.randomized, episode_sums(data.reward, data.offsets)
    if not rows.any():
        return outcome
    episode, count = data.episode_of_row[rows], len(outcome)
    offsets = offsets_of(np.bincount(episode, minlength=count))
    phi = _orthonormal(basis)
    drawn = np.eye(target.shape[1])[data.arm[rows]]

    def by_arm(contrast: Floats) -> Floats:
        return (contrast[:, 1:, None] * phi[:, None, :]).reshape(len(phi), -1)

    instrument, departure = by_arm(drawn - data.logged[rows]), by_arm(drawn - target[rows])
    # m[t] is the outcome model under the logged coin, plus (pi - p) phi'psi, plus what phi still explains.
    slope = instrument + sum_after(departure, offsets)
    level = data.reward_to_go()[rows] - (data.logged * data.q).sum(axis=1)[rows]
    slope, level = slope - phi @ (phi.T @ slope), level - phi @ (phi.T @ level)

    inverse = np.linalg.pinv(instrument.T @ slope, rcond=_RANK_TOLERANCE)
    psi = inverse @ (instrument.T @ level)
    influence = (instrument @ (departure.sum(axis=0) @ inverse)) * (level - slope @ psi)
    return outcome - np.bincount(episode, departure @ psi + influence, minlength=count)


def _orthonormal(basis: Floats) -> Floats:
    """The same span without redundant columns, such as an indicator for every level beside the intercept."""
    vectors, sizes, _ = np.linalg.svd(basis, full_matrices=False)
    return vectors[:, sizes > _RANK_TOLERANCE * sizes[0]]
