"""Scores for what a policy accumulates over an episode besides its outcome: reviews and costs.

An `amount` has shape [rows]. Given a row's past, its mean must be what the target policy would add on that row.
"""

from collections.abc import Callable

import numpy as np

from ope.arrays import Floats, Ints, at_arm, episode_sums, sum_after
from ope.estimators.interface import EstimatorInput
from ope.estimators.snmm import Response
from ope.estimators.weighting import PositionMeans, normalized_scores

TotalScorer = Callable[[EstimatorInput, Floats], Floats]


def arm_amounts(inputs: EstimatorInput) -> Floats:
    """Return the expected number of times that the policy takes each arm on each eligible row, shape [arms, rows]."""
    amounts = np.array(inputs.probabilities.T, order="C")
    if np.isnan(inputs.probabilities).any():  # the logging policy, of which pscore gives only the drawn arm
        unknown = np.isnan(inputs.probabilities).any(axis=1)
        amounts[:, unknown] = inputs.log.arm[unknown] == np.arange(inputs.log.n_arms)[:, None]
    amounts[0] *= inputs.log.eligible
    return amounts


def approval_amount(inputs: EstimatorInput) -> Floats:
    """Return the expected number of approving reviews on each row."""
    return np.fmax(inputs.intended[:, 0] - inputs.probabilities[:, 0], 0)  # 0 where pscore leaves a NaN


def cost_amount(inputs: EstimatorInput, costs: Floats, expected: Floats | None = None) -> Floats:
    """Return a doubly robust score for the policy's cost on each row.

    The model is `expected`, shape [rows, arms], or by default each arm's mean cost.
    An approving review costs as much as any other, so here equivalent arms are not merged.
    """
    if inputs.regime is not None:  # Only its own episodes have any weight.
        return costs
    log, policy = inputs.log, inputs.probabilities
    rows = log.eligible & ~log.forced
    counts = np.maximum(np.bincount(log.arm[rows], minlength=log.n_arms), 1)
    mean_cost = np.bincount(log.arm[rows], costs[rows], log.n_arms) / counts
    propensity = log.propensity if inputs.fit.mixture is None else inputs.fit.mixture.propensity
    ratio = at_arm(policy, log.arm) / at_arm(propensity, log.arm)
    if expected is None:
        amount = policy @ mean_cost + ratio * (costs - mean_cost[log.arm])
    else:
        amount = np.einsum("ij,ij->i", policy, expected) + ratio * (costs - at_arm(expected, log.arm))
    return np.where(np.isnan(amount), costs, amount)  # NaN for the logging policy, if only pscore was logged


def total_scores(inputs: EstimatorInput, amount: Floats, trace: float | None = None) -> Floats:
    """Return scores for the total of `amount` per episode, shape [episodes with an outcome].

    They come from self-normalized weights or, if a lambda is given as `trace`, from the blip model.
    """
    if trace is None or not amount.any():
        return normalized_scores(*_weighted(inputs, amount))
    return inputs.blip_model.response_scores(trace, _response(inputs, amount))


def total_scorer(sample: EstimatorInput, amount: Floats, trace: float | None = None) -> TotalScorer:
    """Fit the model of `total_scores` on the training sample. Returns the function that applies it to a partition."""
    if trace is None or not amount.any():
        means = PositionMeans.of(*_weighted(sample, amount))
        return lambda inputs, amount: means.score_new(*_weighted(inputs, amount))
    fitted, basis = sample.blip_model.scorer(_response(sample, amount)), sample.fit.on_demand.basis_model

    def score(inputs: EstimatorInput, amount: Floats) -> Floats:
        return fitted.apply(inputs.fit.blip_terms(basis), inputs.decision_target, _response(inputs, amount))(trace)

    return score


def budget_scores(inputs: EstimatorInput, amount: Floats) -> Floats:
    """Return `total_scores` from the blip model wherever one can be fitted, since a budget needs them to be precise."""
    return total_scores(inputs, amount, None if inputs.why_no_blips else inputs.blend.trace)


def _weighted(inputs: EstimatorInput, amount: Floats) -> tuple[Ints, Floats, Floats, Floats]:
    return inputs.data.offsets, *inputs.weights, amount[inputs.fit.observed_rows]


def _response(inputs: EstimatorInput, amount: Floats) -> Response:
    data, amount = inputs.data, amount[inputs.fit.observed_rows]
    return Response(episode_sums(amount, data.offsets), sum_after(amount, data.offsets)[data.randomized])
