"""Estimators built on importance weights. `target` is the policy's pooled [row, arm] chances."""

import numpy as np

from ope.arrays import Floats, Ints, backward_recursion, episode_of_rows, episode_sums, position_of_rows, product_before
from ope.estimators.direct import direct_terms, weights_after
from ope.fitting.trajectories import Trajectories


def ratios(data: Trajectories, target: Floats) -> Floats:
    return data.drawn(target) / data.chance_drawn


def weights_before(data: Trajectories, target: Floats) -> Floats:
    """Per row, the weight that its episode carries on arriving there."""
    return product_before(ratios(data, target), data.offsets)


def final_weights(data: Trajectories, target: Floats) -> Floats:
    last = data.offsets[1:] - 1
    return weights_before(data, target)[last] * ratios(data, target)[last]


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


def pdis_scores(data: Trajectories, target: Floats) -> Floats:
    """Per-decision importance sampling: the sum of W[t] r[t] (Precup, Sutton and Singh, 2000)."""
    return episode_sums(weights_before(data, target) * ratios(data, target) * data.reward, data.offsets)


def snpdis_scores(data: Trajectories, target: Floats) -> Floats:
    """The same, with weights normalised at each position."""
    weight = weights_before(data, target) * ratios(data, target)
    return normalised_scores(data.offsets, weight, final_weights(data, target), data.reward)


def sndr_scores(data: Trajectories, target: Floats) -> Floats:
    """Doubly robust, with weights normalised at each decision (Thomas and Brunskill, 2016)."""
    decisions, choice = data.decisions, target[data.randomized]
    start, errors = direct_terms(decisions, choice, decisions.q)
    weight = weights_after(decisions, choice)
    return start + normalised_scores(decisions.offsets, weight, final_weights(data, target), errors)


def dr_from_each_row(data: Trajectories, target: Floats) -> Floats:
    """S[t] = V[t] + rho[t] (r[t] + S[t + 1] - Q[t](a[t])), after Jiang and Li (2016)."""
    rho = ratios(data, target)
    correction = np.where(data.randomized, np.nansum(target * data.q, axis=1) - rho * data.drawn(data.q), 0.0)
    return backward_recursion(correction + rho * data.reward, rho, data.offsets)


def dr_scores(data: Trajectories, target: Floats) -> Floats:
    """Doubly robust. With known propensities it is unbiased whatever Q is."""
    return dr_from_each_row(data, target)[data.offsets[:-1]]


def accrued_scores(data: Trajectories, target: Floats, amount: Floats) -> Floats:
    """The total per episode, under the policy, of an amount known on arriving at each row."""
    return normalised_scores(data.offsets, weights_before(data, target), final_weights(data, target), amount)


def normalised_scores(offsets: Ints, weight: Floats, last: Floats, amount: Floats) -> Floats:
    """Delta-method scores for the sum over positions of the weighted mean amount.

    A finished episode keeps its `last` weight. Past the position where no episode still follows the policy, the
    logged episodes count equally.
    """
    count, lengths = len(offsets) - 1, np.diff(offsets)
    position, longest = position_of_rows(offsets), int(lengths.max())
    total = np.bincount(position, weight) + np.cumsum(np.bincount(lengths, last))[:longest]
    abandoned = total == 0
    weight, total = np.where(abandoned[position], 1.0, weight), np.where(abandoned, count, total)
    mean = np.bincount(position, weight * amount) / total
    while_running = np.bincount(episode_of_rows(offsets), weight * (amount - mean[position]) / total[position], count)
    after_ending = np.append(np.cumsum((mean / total)[::-1])[::-1], 0.0)[lengths] * last
    deviation = count * (while_running - after_ending)
    return mean.sum() + deviation - deviation.mean()
