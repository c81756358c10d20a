"""Estimators built on importance weights. `target` is the policy's pooled [row, arm] chances."""

import numpy as np

from ope.arrays import Floats, backward_recursion, episode_sums, position_of_rows, product_before
from ope.fitting.trajectories import Trajectories


def ratios(data: Trajectories, target: Floats) -> Floats:
    return data.drawn(target) / data.chance_drawn


def weights_before(data: Trajectories, target: Floats) -> Floats:
    """Per row, the weight that its episode carries on arriving there."""
    return product_before(ratios(data, target), data.offsets)


def final_weights(data: Trajectories, target: Floats) -> Floats:
    last = data.offsets[1:] - 1
    return weights_before(data, target)[last] * ratios(data, target)[last]


def effective_sample_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def tis_scores(data: Trajectories, target: Floats) -> Floats:
    """Trajectory importance sampling: W Y."""
    return final_weights(data, target) * episode_sums(data.reward, data.offsets)


def sntis_scores(data: Trajectories, target: Floats) -> Floats:
    """Self-normalised: v = sum W Y / sum W, with the delta-method scores v + W (Y - v) / mean W."""
    weights, outcome = final_weights(data, target), episode_sums(data.reward, data.offsets)
    if not weights.any():
        return np.full(len(weights), np.nan)
    value = (weights * outcome).sum() / weights.sum()
    return value + weights * (outcome - value) / weights.mean()


def dr_from_each_row(data: Trajectories, target: Floats) -> Floats:
    """S[t] = V[t] + rho[t] (r[t] + S[t + 1] - Q[t](a[t])), after Jiang and Li (2016)."""
    rho = ratios(data, target)
    correction = np.where(data.randomized, np.nansum(target * data.q, axis=1) - rho * data.drawn(data.q), 0.0)
    return backward_recursion(correction + rho * data.reward, rho, data.offsets)


def dr_scores(data: Trajectories, target: Floats) -> Floats:
    """Doubly robust. With known propensities it is unbiased whatever Q is."""
    return dr_from_each_row(data, target)[data.offsets[:-1]]


def accrued_scores(data: Trajectories, target: Floats, amount: Floats) -> Floats:
    """The total per episode, under the policy, of an amount known on arriving at each row.

    Weights are normalised at each position, with finished episodes keeping their last weight. Past the
    position where no episode still follows the policy, the logged episodes count equally.
    """
    count, lengths = len(data.offsets) - 1, np.diff(data.offsets)
    position, longest = position_of_rows(data.offsets), int(lengths.max())
    weight, last = weights_before(data, target), final_weights(data, target)
    total = np.bincount(position, weight) + np.cumsum(np.bincount(lengths, last))[:longest]
    abandoned = total == 0
    weight, total = np.where(abandoned[position], 1.0, weight), np.where(abandoned, count, total)
    mean = np.bincount(position, weight * amount) / total
    while_running = episode_sums(weight * (amount - mean[position]) / total[position], data.offsets)
    after_ending = np.append(np.cumsum((mean / total)[::-1])[::-1], 0.0)[lengths] * last
    deviation = count * (while_running - after_ending)
    return mean.sum() + deviation - deviation.mean()
