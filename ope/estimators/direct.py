"""Estimators that start from a fitted Q and add its weighted errors. `target` and `q` are [decision, arm]."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, product_before
from ope.models.trajectories import Decisions


def direct_terms(data: Decisions, target: Floats, q: Floats) -> tuple[Floats, Floats]:
    """Each episode's value by the model, and each decision's error: reward + next V - Q."""
    # Under `pscore`, the logged policy's undrawn arms are unknown, and the drawn one stands for them.
    value = np.where(np.isnan(target).any(axis=1), data.drawn(q), np.nansum(target * q, axis=1))
    start = data.totals + data.by_episode(data.first * (value - data.to_go))
    return start, data.to_go + data.following(value - data.to_go) - data.drawn(q)


def weights_after(data: Decisions, target: Floats) -> Floats:
    ratio = data.ratios(target)
    return product_before(ratio, data.offsets) * ratio


def corrected_scores(data: Decisions, target: Floats, q: Floats, weights: Floats) -> Floats:
    """With products of ratios as weights, DR; with state ratios, marginalised DR (Kallus and Uehara, 2020)."""
    start, errors = direct_terms(data, target, q)
    return start + data.by_episode(weights * errors)


def dm_scores(data: Decisions, target: Floats, q: Floats, state_weights: Floats) -> Floats:
    """The model's value. Its spread is that of marginalised DR, which is its influence if Q is a table of states."""
    spread = corrected_scores(data, target, q, state_weights)
    return spread - spread.mean() + direct_terms(data, target, q)[0].mean()


def switched(weights: Floats, limit: float) -> Floats:
    """Switch-DR (Wang, Agarwal and Dudik, 2017): past the limit, trust the model."""
    return np.where(weights <= limit, weights, 0.0)


def shrunk(weights: Floats, limit: float) -> Floats:
    """Optimistic shrinkage (Su et al., 2020), with lambda = limit^2."""
    return weights / (1 + (weights / limit) ** 2)


@dataclass(frozen=True)
class Tamed:
    scores: Floats
    limit: float
    dropped: float  # the share of the weight that is left to the model


def tamed_scores(data: Decisions, target: Floats, q: Floats, tame: Callable[[Floats, float], Floats]) -> Tamed:
    """DR with tamed weights, at the limit with the least variance plus a cautious guess at the squared bias."""
    (start, errors), weights = direct_terms(data, target, q), weights_after(data, target)
    count, size = len(start), float(np.sqrt((errors**2).mean()))
    options = []
    for limit in (np.inf, *2.0 ** np.arange(12, 0, -1)):
        kept = tame(weights, limit)
        scores, lost = start + data.by_episode(kept * errors), float((weights - kept).sum())
        # The model's mean error on the rows left to it is taken to be a tenth of a typical error.
        risk = scores.var() / count + (0.1 * size * lost / count) ** 2
        options.append((risk, Tamed(scores, float(limit), lost / (weights.sum() or 1.0))))
    return min(options, key=lambda option: option[0])[1]
