"""Estimators built on importance weights. `target` is the policy's pooled [row, arm] chances."""

import numpy as np

from ope.arrays import Floats, Ints, backward_recursion, compiled, episode_sums, per_episode
from ope.estimators.direct import direct_terms, weights_after
from ope.models.trajectories import Trajectories


def ratios(data: Trajectories, target: Floats) -> Floats:
    return data.drawn(target) / data.drawn_propensity


def weights(data: Trajectories, target: Floats) -> tuple[Floats, Floats]:
    """Per row, the weight that its episode carries on arriving there; and per episode, the one that it ends with."""
    return _weights(data.offsets, data.arm, data.drawn_propensity, _rows(target))


def final_weights(data: Trajectories, target: Floats) -> Floats:
    return weights(data, target)[1]


def tis_scores(data: Trajectories, target: Floats) -> Floats:
    """Trajectory importance sampling: W Y."""
    return per_episode(
        _weighted_rewards, data.offsets, data.arm, data.drawn_propensity, data.reward, _rows(target), False
    )


def pdis_scores(data: Trajectories, target: Floats) -> Floats:
    """Per-decision importance sampling: the sum of W[t] r[t] (Precup, Sutton and Singh, 2000)."""
    return per_episode(
        _weighted_rewards, data.offsets, data.arm, data.drawn_propensity, data.reward, _rows(target), True
    )


def sntis_scores(data: Trajectories, target: Floats) -> Floats:
    """Self-normalised: v = sum W Y / sum W, with the delta-method scores v + W (Y - v) / mean W."""
    final, outcome = final_weights(data, target), episode_sums(data.reward, data.offsets)
    if not final.any():
        return np.full(len(final), np.nan)
    value = (final * outcome).sum() / final.sum()
    return value + final * (outcome - value) / final.mean()


def snpdis_scores(data: Trajectories, target: Floats) -> Floats:
    """Per-decision importance sampling, with weights normalised at each position."""
    arriving, final = weights(data, target)
    return normalised_scores(data.offsets, arriving * ratios(data, target), final, data.reward)


def sndr_scores(data: Trajectories, target: Floats) -> Floats:
    """Doubly robust, with weights normalised at each decision (Thomas and Brunskill, 2016)."""
    decisions, choice = data.decisions, target[data.randomized]
    start, errors = direct_terms(decisions, choice, decisions.q)
    weight = weights_after(decisions, choice)
    return start + normalised_scores(decisions.offsets, weight, final_weights(data, target), errors)


def dr_scores(data: Trajectories, target: Floats) -> Floats:
    """Doubly robust. With known propensities it is unbiased whatever Q is.

    S[t] = V[t] + rho[t] (r[t] + S[t + 1] - Q[t](a[t])), after Jiang and Li (2016), and the score is S[0].
    """
    return _doubly_robust(data, target, np.empty(0))


def dr_from_each_row(data: Trajectories, target: Floats) -> Floats:
    """S[t] of `dr_scores`, on every row."""
    _doubly_robust(data, target, terms := np.empty(len(data.arm)))
    return backward_recursion(terms, ratios(data, target), data.offsets)


def _doubly_robust(data: Trajectories, target: Floats, terms: Floats) -> Floats:
    return per_episode(
        _corrected, data.offsets, data.arm, data.drawn_propensity, data.reward, _rows(target), _rows(data.q), terms
    )


def normalised_scores(offsets: Ints, weight: Floats, last: Floats, amount: Floats) -> Floats:
    """Delta-method scores for the sum over positions of the weighted mean amount: its total per episode."""
    amount, count = _rows(amount), len(offsets) - 1
    mean, total, abandoned = means_by_position(sums_by_position(offsets, weight, last, amount), count)
    after_ending = np.append(np.cumsum((mean / total)[::-1])[::-1], 0.0)
    deviation = count * _deviations(offsets, weight, last, amount, mean, 1 / total, abandoned * 1.0, after_ending)
    return mean.sum() + deviation - deviation.mean()


def means_by_position(sums: Floats, episodes: int) -> tuple[Floats, Floats, np.ndarray]:
    """From `sums_by_position`: each position's weighted mean, its total weight, and whether it is abandoned.

    A finished episode keeps its last weight. Past the position where no episode still follows the policy, the
    logged episodes count equally.
    """
    running, weighted, plain, ended = sums[:-1].T
    total = running + np.cumsum(ended)
    abandoned = total == 0
    total = np.where(abandoned, episodes, total)
    return np.where(abandoned, plain, weighted) / total, total, abandoned


def sums_by_position(offsets: Ints, weight: Floats, last: Floats, amount: Floats) -> Floats:
    """[position, 4]: the weight there, the weighted amount, the plain amount, and the weight that has just ended."""
    return _sums_by_position(offsets, weight, last, amount, int(np.diff(offsets).max(initial=0)))


def _rows(values: Floats) -> Floats:
    """One layout for the kernels, since each other would be compiled again."""
    return np.require(values, np.float64, ("C", "W"))


@compiled
def _weights(offsets: Ints, arm: Ints, chance: Floats, target: Floats) -> tuple[Floats, Floats]:
    arriving, final = np.empty(len(arm)), np.empty(len(offsets) - 1)
    for episode in range(len(final)):
        weight = 1.0
        for row in range(np.uint64(offsets[episode]), np.uint64(offsets[episode + 1])):
            arriving[row] = weight
            ratio = target[row, np.uint64(arm[row])] / chance[row]
            weight = weight * ratio if ratio != 0 else 0.0  # even one that has overflowed
        final[episode] = weight
    return arriving, final


@compiled
def _weighted_rewards(
    scores: Floats, offsets: Ints, arm: Ints, chance: Floats, reward: Floats, target: Floats, per_decision: bool
) -> None:
    for episode in range(len(scores)):
        weight, total = 1.0, 0.0
        for row in range(np.uint64(offsets[episode]), np.uint64(offsets[episode + 1])):
            ratio = target[row, np.uint64(arm[row])] / chance[row]
            weight = weight * ratio if ratio != 0 else 0.0
            total += (weight if per_decision else 1.0) * reward[row]
        scores[episode] = total if per_decision else weight * total


@compiled
def _corrected(
    scores: Floats,
    offsets: Ints,
    arm: Ints,
    chance: Floats,
    reward: Floats,
    target: Floats,
    q: Floats,
    terms: Floats,
) -> None:
    """S[0] is summed forwards, so the rows after an episode leaves the policy are read only to fill any `terms`.

    Unsigned indexes spare numba its test for negative ones.
    """
    every_row = len(terms) > 0
    for episode in range(len(scores)):
        weight, total = 1.0, 0.0
        for row in range(np.uint64(offsets[episode]), np.uint64(offsets[episode + 1])):
            drawn = np.uint64(arm[row])
            ratio = target[row, drawn] / chance[row]
            value = target[row, 0] * q[row, 0] + target[row, 1] * q[row, 1]
            for other in range(2, q.shape[1]):
                value += target[row, other] * q[row, other]
            if value != value:  # 'logged', knowing only pscore: the drawn arm stands for the others
                value = q[row, drawn]
            term = ratio * reward[row] + (value - ratio * q[row, drawn] if chance[row] < 1 else 0.0)
            total += weight * term
            if every_row:
                terms[row] = term
            elif ratio == 0:
                break
            weight *= ratio
        scores[episode] = total


@compiled
def _sums_by_position(offsets: Ints, weight: Floats, last: Floats, amount: Floats, longest: int) -> Floats:
    sums = np.zeros((longest + 1, 4))
    for episode in range(len(last)):
        start, length = offsets[episode], offsets[episode + 1] - offsets[episode]
        for position in range(length):
            sums[position, 0] += weight[start + position]
            sums[position, 1] += weight[start + position] * amount[start + position]
            sums[position, 2] += amount[start + position]
        sums[length, 3] += last[episode]
    return sums


@compiled
def _deviations(
    offsets: Ints,
    weight: Floats,
    last: Floats,
    amount: Floats,
    mean: Floats,
    share: Floats,
    abandoned: Floats,
    after: Floats,
) -> Floats:
    deviation = np.empty(len(last))
    for episode in range(len(last)):
        start, length, total = offsets[episode], offsets[episode + 1] - offsets[episode], 0.0
        for k in range(length):
            total += (weight[start + k] + abandoned[k]) * (amount[start + k] - mean[k]) * share[k]
        deviation[episode] = total - after[length] * last[episode]
    return deviation
