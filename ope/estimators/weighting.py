"""Estimators that are built on importance weights. Each returns one score per episode, whose mean is the estimate.

`target` is the target policy's probabilities, shape [rows, arms], with equivalent arms merged. In the formulas,
rho[t] is the importance ratio of row t, W[t] the product of the ratios up to t, W that of the whole episode, r[t] the
reward and Y the outcome.

The compiled kernels index with unsigned integers, which spares numba its check for negative indexes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints, compiled, episode_sums, per_episode
from ope.estimators.direct import cumulative_weights, direct_terms
from ope.models.trajectories import Trajectories

_RowArrays = tuple[Ints, Floats, Floats, Floats]  # the arm drawn, its propensity, the reward, and the target


def weights(data: Trajectories, target: Floats) -> tuple[Floats, Floats]:
    """Return the weight before each row's own draw, W[t - 1], shape [rows], and W, shape [episodes]."""
    return _weights(data.offsets, data.arm, data.drawn_propensity, _contiguous(target))


def tis_scores(data: Trajectories, target: Floats) -> Floats:
    """Trajectory importance sampling: W Y."""
    return per_episode(_weighted_rewards, data.offsets[:-1], data.offsets[1:], _row_arrays(data, target), False)


def pdis_scores(data: Trajectories, target: Floats) -> Floats:
    """Per-decision importance sampling: the sum of W[t] r[t] (Precup, Sutton and Singh, 2000)."""
    return per_episode(_weighted_rewards, data.offsets[:-1], data.offsets[1:], _row_arrays(data, target), True)


def sntis_scores(data: Trajectories, target: Floats) -> Floats:
    """Self-normalized trajectory importance sampling: v = sum W Y / sum W. The scores are v + W (Y - v) / mean W."""
    final, outcome = weights(data, target)[1], episode_sums(data.reward, data.offsets)
    if not final.any():
        return np.full(len(final), np.nan)
    value = (final * outcome).sum() / final.sum()
    return value + final * (outcome - value) / final.mean()


def snpdis_scores(data: Trajectories, target: Floats) -> Floats:
    """Per-decision importance sampling, with the weights normalized at each position."""
    before, final = weights(data, target)
    return normalized_scores(data.offsets, before * data.ratios(target), final, data.reward)


def sndr_scores(data: Trajectories, target: Floats) -> Floats:
    """Doubly robust, with the weights normalized at each decision (Thomas and Brunskill, 2016)."""
    decisions, choices = data.decisions, target[data.randomized]
    start, errors = direct_terms(decisions, choices, decisions.q)
    final = weights(data, target)[1]
    return start + normalized_scores(decisions.offsets, cumulative_weights(decisions, choices), final, errors)


def dr_scores(data: Trajectories, target: Floats, starts: Ints | None = None) -> Floats:
    """Doubly robust (Jiang and Li, 2016). With known propensities, it is unbiased whatever Q is.

    S[t] = V[t] + rho[t] (r[t] + S[t + 1] - Q[t](a[t])), where V is the mean of Q under the target. The scores are S at
    each episode's first row or, if `starts` is given, at those rows.
    """
    stops = data.offsets[1:] if starts is None else data.offsets[1:][data.episode_of_row[starts]]
    starts = data.offsets[:-1] if starts is None else starts
    return per_episode(_doubly_robust, starts, stops, _row_arrays(data, target), _contiguous(data.q))


def normalized_scores(offsets: Ints, weight: Floats, final: Floats, amount: Floats) -> Floats:
    """Return scores for the total of `amount` per episode, with the weights normalized at each position.

    `weight` and `amount` have shape [rows]. A finished episode stays in the normalization with its `final` weight.
    """
    means = PositionMeans.of(offsets, weight, final, amount)
    deviations = means.deviations(offsets, weight, final, amount)
    return means.mean.sum() + deviations - deviations.mean()


@dataclass(frozen=True)
class PositionMeans:
    """The weighted mean of an amount at each position in an episode. Every array has shape [positions].

    Attributes:
        mean: The weighted mean, over all episodes. A finished episode contributes an amount of 0.
        mean_weight: The mean weight, by which the weights are normalized.
        unweighted: 1 where no episode still has any weight, so that the logged episodes count equally; else 0.
    """

    mean: Floats
    mean_weight: Floats
    unweighted: Floats

    @classmethod
    def of(cls, offsets: Ints, weight: Floats, final: Floats, amount: Floats) -> "PositionMeans":
        """Compute the means. The arguments are those of `normalized_scores`."""
        sums = _sums_by_position(offsets, weight, final, _contiguous(amount), int(np.diff(offsets).max(initial=0)))
        running_weight, weighted, plain, ended_weight = sums[:-1].T
        total_weight = running_weight + np.cumsum(ended_weight)
        unweighted = total_weight == 0
        total_weight = np.where(unweighted, len(final), total_weight)
        return cls(np.where(unweighted, plain, weighted) / total_weight, total_weight / len(final), 1.0 * unweighted)

    def deviations(self, offsets: Ints, weight: Floats, final: Floats, amount: Floats) -> Floats:
        """Return each episode's weighted deviations from the means, summed over all positions, shape [episodes]."""
        after_the_end = np.append(np.cumsum((self.mean / self.mean_weight)[::-1])[::-1], 0.0)
        by_position = self.mean, 1 / self.mean_weight, self.unweighted, after_the_end
        return _deviations(offsets, weight, final, _contiguous(amount), by_position)

    def score_new(self, offsets: Ints, weight: Floats, final: Floats, amount: Floats) -> Floats:
        """Return scores for other episodes. The means serve only as control variates, so the scores are unbiased."""
        mean = np.pad(self.mean, (0, int(np.diff(offsets).max(initial=0))))
        unnormalized = PositionMeans(mean, np.ones(len(mean)), np.zeros(len(mean)))
        return mean.sum() + unnormalized.deviations(offsets, weight, final, amount)


def _row_arrays(data: Trajectories, target: Floats) -> _RowArrays:
    return data.arm, data.drawn_propensity, data.reward, _contiguous(target)


def _contiguous(values: Floats) -> Floats:
    """Give the kernels one memory layout, because numba compiles them again for each other layout."""
    return np.require(values, np.float64, ("C", "W"))


@compiled
def _weights(offsets: Ints, arm: Ints, propensity: Floats, target: Floats) -> tuple[Floats, Floats]:
    before, final = np.empty(len(arm)), np.empty(len(offsets) - 1)
    for episode in range(len(final)):
        weight = 1.0
        for row in range(np.uint64(offsets[episode]), np.uint64(offsets[episode + 1])):
            before[row] = weight
            ratio = target[row, np.uint64(arm[row])] / propensity[row]
            weight = weight * ratio if ratio != 0 else 0.0  # 0 even if the weight has overflowed
        final[episode] = weight
    return before, final


@compiled
def _weighted_rewards(scores: Floats, starts: Ints, stops: Ints, rows: _RowArrays, per_decision: bool) -> None:
    arm, propensity, reward, target = rows
    for episode in range(len(scores)):
        weight, total = 1.0, 0.0
        for row in range(np.uint64(starts[episode]), np.uint64(stops[episode])):
            ratio = target[row, np.uint64(arm[row])] / propensity[row]
            weight = weight * ratio if ratio != 0 else 0.0
            total += (weight if per_decision else 1.0) * reward[row]
        scores[episode] = total if per_decision else weight * total


@compiled
def _doubly_robust(scores: Floats, starts: Ints, stops: Ints, rows: _RowArrays, q: Floats) -> None:
    """Add up S from the first row on, so that an episode can be left at its first ratio of 0."""
    arm, propensity, reward, target = rows
    for episode in range(len(scores)):
        weight, total = 1.0, 0.0
        for row in range(np.uint64(starts[episode]), np.uint64(stops[episode])):
            drawn = np.uint64(arm[row])
            ratio = target[row, drawn] / propensity[row]
            value = target[row, 0] * q[row, 0] + target[row, 1] * q[row, 1]
            for other in range(2, q.shape[1]):
                value += target[row, other] * q[row, other]
            if value != value:  # the target is the logging policy, and pscore gives only the drawn arm's probability
                value = q[row, drawn]
            term = ratio * reward[row] + (value - ratio * q[row, drawn] if propensity[row] < 1 else 0.0)
            total += weight * term
            if ratio == 0:
                break
            weight *= ratio
        scores[episode] = total


@compiled
def _sums_by_position(offsets: Ints, weight: Floats, final: Floats, amount: Floats, longest: int) -> Floats:
    """Return sums by position, shape [longest + 1, 4]: weight, weighted amount, amount, and weight that just ended."""
    sums = np.zeros((longest + 1, 4))
    for episode in range(len(final)):
        start, length = offsets[episode], offsets[episode + 1] - offsets[episode]
        for position in range(length):
            sums[position, 0] += weight[start + position]
            sums[position, 1] += weight[start + position] * amount[start + position]
            sums[position, 2] += amount[start + position]
        sums[length, 3] += final[episode]
    return sums


@compiled
def _deviations(offsets: Ints, weight: Floats, final: Floats, amount: Floats, by_position: Sequence[Floats]) -> Floats:
    mean, scale, unweighted, after_the_end = by_position
    deviations = np.empty(len(final))
    for episode in range(len(final)):
        start, length, total = offsets[episode], offsets[episode + 1] - offsets[episode], 0.0
        for k in range(length):
            total += (weight[start + k] + unweighted[k]) * (amount[start + k] - mean[k]) * scale[k]
        deviations[episode] = total - after_the_end[length] * final[episode]
    return deviations
