"""The blip model: G-estimation of a structural nested mean model (Robins, 1994), corrected by importance weights.

A is the treatment indicator, p its propensity, pi its probability under the target, and rho the importance ratio.
The blip at decision t is phi[t]'psi. Taking out the blips of every departure from the target gives

    H[t] = (reward to go) - sum over s >= t of (A[s] - pi[s]) phi[s]'psi,

which has the mean that the reward to go would have if the target policy took over at t. The coefficients psi solve

    sum over all decisions of (A[t] - p[t]) phi[t] (H[t] - m[t]) = 0,

where the baseline m only reduces variance. It is the outcome model's prediction, plus (pi - p) phi'psi, plus a linear
regression on the terms. The estimate is the mean of H at the first decision, plus the residuals H - m weighted by
`correction_weights`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints, backward_recursion, product_before, sum_after, sum_before
from ope.diagnostics import Code, Diagnostic
from ope.models.blip_design import RANK_TOLERANCE, BlipDesign, BlipTerms
from ope.models.trajectories import Decisions
from ope.tuning import TUNING

Trace = float | None  # the trace parameter lambda, from 0 to 1; None leaves the correction out altogether


def correction_weights(ratio: Floats, offsets: Ints, trace: Trace) -> Floats:
    """Return the weight of each residual: (rho[t] - 1) times the product over s < t of 1 + lambda (rho[s] - 1).

    At lambda = 0, errors in the blips cancel to first order. At lambda = 1 they cancel exactly, and the estimator is
    doubly robust, with the blips as its model. The result has shape [decisions].
    """
    return 0 * ratio if trace is None else product_before(1 + trace * (ratio - 1), offsets) * (ratio - 1)


@dataclass(frozen=True)
class Response:
    """What a blip model is fitted to: the outcome, or another total such as the number of reviews.

    Attributes:
        totals: Shape [episodes].
        to_go: What is still to come at each decision, minus any prediction of it, shape [decisions].
    """

    totals: Floats
    to_go: Floats

    @classmethod
    def outcome(cls, data: Decisions) -> "Response":
        """Return the outcome as a response."""
        return cls(data.totals, data.residual)


@dataclass(frozen=True)
class BlipScorer:
    """The coefficients of a fitted blip model, which score episodes that it was not fitted on.

    Below lambda = 1, the estimate still depends on the error in psi. So each score includes the episode's contribution
    to the estimating equations, as in a one-step estimator, which cancels that error to first order.

    Attributes:
        psi: The blips' coefficients.
        control_slopes: The coefficients of the baseline's linear regression.
        sensitivity: The derivative of the estimate at lambda = 0 with respect to the estimating equations. It is scaled
            by 1 - lambda, which is exact if reviews interact only in pairs. Estimating it at each lambda would leave
            the sample's noise in the result as a bias, however large the rest of the log.
    """

    psi: Floats
    control_slopes: Floats
    sensitivity: Floats

    def apply(self, terms: BlipTerms, target: Floats, response: Response) -> Callable[[float], Floats]:
        """Return the function from lambda to the scores of these episodes, shape [episodes]."""
        data, blips = terms.data, terms.blips(self.psi)
        departures = (data.centred_arms(target) * blips).sum(axis=1)
        explained = (terms.centred_arms * blips).sum(axis=1) + sum_after(departures, data.offsets)
        residual = response.to_go - explained - terms.controls @ self.control_slopes
        through_psi = (terms.centred_arms * terms.blips(self.sensitivity)).sum(axis=1)
        ratio, without_blips = data.ratios(target), response.totals - data.by_episode(departures)

        def scores(trace: float) -> Floats:
            weights = correction_weights(ratio, data.offsets, trace) + (1 - trace) * through_psi
            return without_blips + data.by_episode(weights * residual)

        return scores


@dataclass(frozen=True)
class RowEffects:
    """Scores for the effect of one review at each decision.

    Attributes:
        scores: Their mean is the estimate, shape [decisions].
        error_scores: The scores that the standard error comes from, given psi, shape [decisions].
        gradient: Their derivative with respect to psi, shape [decisions, coefficients].
        influence: Each episode's contribution to the error of psi, shape [episodes, coefficients].
    """

    scores: Floats
    error_scores: Floats
    gradient: Floats
    influence: Floats


class BlipModel:
    """The blip model of one target policy, fitted to the outcome. `target` has shape [decisions, arms]."""

    def __init__(self, design: BlipDesign, target: Floats) -> None:
        self.design, self.data, self.target = design, design.data, target
        self.ratio = self.data.ratios(target)
        self._departure = design.expand(self.data.centred_arms(target))  # (A - pi) phi
        slope = design.own_slope + design.earlier_instruments.T @ self._departure
        if design.penalty.any():
            # In a small log `slope` can be nearly singular, so it is penalized as in two-stage least squares.
            weighted = slope.T @ design.precision
            self._inverse = np.linalg.solve(weighted @ slope + np.diag(design.penalty), weighted)
        else:
            self._inverse = np.linalg.pinv(slope, rcond=RANK_TOLERANCE)
        self._psi, unexplained = self._solve(self.data.residual)
        self.residual = design.partial_out(unexplained)
        self._scores_by_trace: dict[Trace, Floats] = {}

    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Return a diagnostic if the episodes are too few for their length."""
        if len(self.data.totals) >= TUNING.episodes_per_decision * len(self.data.arm) / self.data.first.sum():
            return ()
        message = "there are too few episodes, for their length, to fit the blip model, so the interval may be wrong"
        return (Diagnostic(Code.FEW_EPISODES_FOR_MODEL, message),)

    def scores(self, trace: Trace) -> Floats:
        """Return scores for the outcome, shape [episodes].

        A score is H at the first decision, plus the correction, plus the episode's influence on both through psi.
        """
        if trace not in self._scores_by_trace:
            self._scores_by_trace[trace] = self._scores(self.data.totals, self._psi, self.residual, trace)
        return self._scores_by_trace[trace]

    def response_scores(self, trace: Trace, response: Response) -> Floats:
        """Return the same scores for another response."""
        psi, unexplained = self._solve(response.to_go)
        return self._scores(response.totals, psi, self.design.partial_out(unexplained), trace)

    def _scores(self, totals: Floats, psi: Floats, residual: Floats, trace: Trace) -> Floats:
        data, design = self.data, self.design
        weights = correction_weights(self.ratio, data.offsets, trace)
        without_blips = totals - data.by_episode(self._departure @ psi)
        value = without_blips.mean() + (weights * residual).sum() / len(totals)
        weights = weights + design.instrument @ self._sensitivity(weights)
        scores = without_blips + data.by_episode(weights * residual / design.residual_shrinkage)
        return scores - scores.mean() + value  # enlarging the residuals must not move the estimate

    def scorer(self, response: Response) -> BlipScorer:
        """Return the coefficients that give such scores for other episodes."""
        psi, unexplained = self._solve(response.to_go)
        return BlipScorer(psi, self.design.control_slopes(unexplained), self._sensitivity(self.ratio - 1))

    def _solve(self, to_go: Floats) -> tuple[Floats, Floats]:
        """Return psi, and what the blips leave unexplained of `to_go`, shape [decisions]."""
        design = self.design
        psi = self._inverse @ (design.instrument.T @ design.partial_out(to_go))
        return psi, to_go - design.instrument @ psi - sum_after(self._departure @ psi, self.data.offsets)

    def _sensitivity(self, weights: Floats) -> Floats:
        """Return the derivative of the estimate with respect to the estimating equations, shape [coefficients]."""
        partialled = self.design.partial_out(weights)
        earlier = sum_before(partialled, self.data.offsets)
        gradient = -(1 + earlier) @ self._departure - partialled @ self.design.instrument
        return gradient @ self._inverse

    def row_effects(self, arm: int, trace: float, error_trace: float) -> RowEffects:
        """Return the effect of `arm` against control at each decision, if the target makes all the later ones."""
        data, design = self.data, self.design
        possible = data.logged[:, arm] > 0
        contrast = possible * ((data.arm == arm) * 1.0 - (data.arm == 0)) / data.drawn_propensity
        terms = design.expand(np.outer(possible, np.arange(1, self.target.shape[1]) == arm))

        def correction(values: Floats, trace: float) -> Floats:
            later = backward_recursion((self.ratio - 1) * values, 1 + trace * (self.ratio - 1), data.offsets)
            return contrast * (values + trace * data.next_values(later))

        slope = design.partial_out(design.instrument + sum_after(self._departure, data.offsets))
        enlarged = self.residual / design.residual_shrinkage
        return RowEffects(
            scores=terms @ self._psi + correction(self.residual, trace),
            error_scores=terms @ self._psi + correction(enlarged, error_trace),
            gradient=terms - np.column_stack([correction(column, error_trace) for column in slope.T]),
            influence=data.by_episode(design.instrument * enlarged[:, None]) @ self._inverse.T,
        )
