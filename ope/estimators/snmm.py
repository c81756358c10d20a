"""G-estimation of a structural nested mean model, and the importance-weighted correction of its errors."""

from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints, backward_recursion, product_before, sum_after, sum_before
from ope.diagnostics import Code, Diagnostic
from ope.models.blip_design import RANK_TOLERANCE, BlipDesign

_EPISODES_PER_DECISION = 10


@dataclass(frozen=True)
class RowEffects:
    """Scores per decision for the effect of one review, from a fitted model."""

    scores: Floats
    spread: Floats  # the scores, enlarged for what fitting has absorbed; errors come from these
    gradient: Floats  # [decision, coefficient]
    influence: Floats  # [episode, coefficient]: each episode's share of the coefficients' error


def corrections(ratio: Floats, offsets: Ints, carry: float) -> Floats:
    """The weight of each decision's residual, when the ratios of earlier ones keep `carry` of their distance from 1.

    At 0, the errors of the blips cancel to first order. At 1 they cancel exactly: that is DR, with blips as its model.
    """
    return product_before(1 + carry * (ratio - 1), offsets) * (ratio - 1)


class BlipModel:
    """Blips phi'psi of each treatment, when `target` takes over afterwards.

    H[t] = (reward to go) - sum over s >= t of (A[s] - pi[s]) phi[s]'psi is the outcome had the policy taken over
    at t. psi solves sum (A[t] - p[t]) phi[t] (H[t] - m[t]) = 0, where m only cuts variance (Robins, 1994). m is the
    outcome model under the logged coin, plus (pi - p) phi'psi, plus what phi still explains.
    """

    def __init__(self, design: BlipDesign, target: Floats) -> None:
        self.design, self.data, self.target = design, design.data, target
        self.ratio = self.data.ratios(target)
        self._departure = design.times_terms(self.data.departure_from(target))
        slope = design.own_slope + design.earlier_instruments.T @ self._departure
        if design.penalty.any():
            # Penalised as in two-stage least squares, since in a small log `slope` can be all but singular.
            weighted = slope.T @ design.precision
            self._inverse = np.linalg.solve(weighted @ slope + np.diag(design.penalty), weighted)
        else:
            self._inverse = np.linalg.pinv(slope, rcond=RANK_TOLERANCE)
        self._psi, self.residual = self._solve(self.data.surprise)

    @property
    def doubts(self) -> tuple[str, ...]:
        data = self.data
        if len(data.totals) >= _EPISODES_PER_DECISION * len(data.arm) / data.first.sum():
            return ()
        return (
            Diagnostic(
                Code.FEW_EPISODES_FOR_MODEL,
                "the episodes are too few, for their length, to fit blips, so the interval may be wrong",
            ),
        )

    def _solve(self, surprise: Floats) -> tuple[Floats, Floats]:
        """psi, and H - m on each decision."""
        design = self.design
        psi = self._inverse @ (design.instrument.T @ design.unexplained(surprise))
        blips = design.instrument @ psi + sum_after(self._departure @ psi, self.data.offsets)
        return psi, design.unexplained(surprise - blips)

    def scores(self, carry: float | None) -> Floats:
        """Per episode: H at the start, the correction, and the episode's influence on both through psi.

        With no `carry` there is no correction.
        """
        return self._scores(self.data.totals, self._psi, self.residual, carry)

    def scores_of_another(self, totals: Floats, to_go: Floats, carry: float | None) -> Floats:
        """The same for another result, such as the number of reviews."""
        return self._scores(totals, *self._solve(to_go), carry)

    def _scores(self, totals: Floats, psi: Floats, residual: Floats, carry: float | None) -> Floats:
        data, design = self.data, self.design
        weights = 0 * self.ratio if carry is None else corrections(self.ratio, data.offsets, carry)
        blipped, clean = totals - data.by_episode(self._departure @ psi), design.unexplained(weights)
        gradient = -(1 + sum_before(clean, data.offsets)) @ self._departure - clean @ design.instrument
        leaning = weights + design.instrument @ (gradient @ self._inverse)
        scores = blipped + data.by_episode(leaning * residual / design.unabsorbed)
        return scores - scores.mean() + blipped.mean() + (weights * residual).sum() / len(totals)

    def row_effects(self, arm: int, carry: float, carry_for_errors: float) -> RowEffects:
        """The effect of `arm` against control at each decision, with the policy taking over afterwards."""
        data, design = self.data, self.design
        open_to = data.logged[:, arm] > 0
        side = open_to * ((data.arm == arm) * 1.0 - (data.arm == 0)) / data.drawn(data.logged)
        terms = design.times_terms(np.outer(open_to, np.arange(1, self.target.shape[1]) == arm))

        def corrected(values: Floats, carry: float) -> Floats:
            later = backward_recursion((self.ratio - 1) * values, 1 + carry * (self.ratio - 1), data.offsets)
            return side * (values + carry * data.following(later))

        slope = design.unexplained(design.instrument + sum_after(self._departure, data.offsets))
        enlarged = self.residual / design.unabsorbed
        return RowEffects(
            scores=terms @ self._psi + corrected(self.residual, carry),
            spread=terms @ self._psi + corrected(enlarged, carry_for_errors),
            gradient=terms - np.column_stack([corrected(column, carry_for_errors) for column in slope.T]),
            influence=data.by_episode(design.instrument * enlarged[:, None]) @ self._inverse.T,
        )
