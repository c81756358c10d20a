"""The matrices of G-estimation that are the same for every target policy. `ope.estimators.snmm` has the method."""

from functools import cached_property

import numpy as np

from ope.arrays import Floats, sum_before
from ope.models.blips import Basis
from ope.models.trajectories import Decisions
from ope.tuning import TUNING

RANK_TOLERANCE = 1e-10


class BlipTerms:
    """Each treatment's terms at each decision, which is all that applying a fitted blip model needs.

    A learned basis gives each treatment two terms of its own. One is `Basis.pilot_extra`. The other is the pilot blip
    times the cumulative effect of the episode's earlier draws. Its coefficient is positive if every step must go right,
    and negative if one rescue is enough, so one coefficient captures how all pairs of reviews interact.

    Attributes:
        data: The decisions.
        centred_arms: A - p, shape [decisions, treatments].
        by_treatment: For each treatment, phi, shape [decisions, terms].
    """

    def __init__(self, data: Decisions, basis: Basis) -> None:
        self.data, self.centred_arms = data, data.centred_arms(data.logged)
        treatments = range(self.centred_arms.shape[1])
        if basis.pilot is None or basis.pilot_extra is None:
            terms = basis.terms @ _orthonormalizer(basis.terms)
            self.by_treatment, self._control_blocks = [terms for _ in treatments], [np.ones(len(terms)), terms]
            return
        cumulative_effect = sum_before((self.centred_arms * basis.pilot).sum(axis=1), data.offsets)
        own = [np.column_stack([basis.pilot_extra[:, k], basis.pilot[:, k] * cumulative_effect]) for k in treatments]
        self.by_treatment = [np.hstack([basis.terms, each]) for each in own]
        self._control_blocks = [basis.terms, *own, cumulative_effect]

    @cached_property
    def controls(self) -> Floats:
        """The terms as control variates, which are known before each draw, shape [decisions, controls]."""
        return np.column_stack(self._control_blocks)

    def expand(self, per_treatment: Floats) -> Floats:
        """Multiply each treatment's column by its terms: [decisions, treatments] to [decisions, coefficients]."""
        blocks = [per_treatment[:, [k]] * terms for k, terms in enumerate(self.by_treatment)]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def blips(self, coefficients: Floats) -> Floats:
        """Return phi'psi for the coefficients psi, shape [decisions, treatments]."""
        parts = np.split(coefficients, len(self.by_treatment))
        return np.column_stack([terms @ part for terms, part in zip(self.by_treatment, parts, strict=True)])


class BlipDesign(BlipTerms):
    """The terms, with the matrices that fitting the blip model needs.

    Attributes:
        pilot: As in `Basis`.
        instrument: (A - p) phi, shape [decisions, coefficients].
        penalty: The ridge penalty of each coefficient, which is 0 for a basis that the user gave.
        precision: The pseudo-inverse of instrument' instrument.
        residual_shrinkage: sqrt(1 - leverage): how much smaller a fitted residual is than a true one.
        own_slope: The part of the estimating equations' derivative that comes from each decision's own blip.
        earlier_instruments: The partialled-out instruments, summed over each episode's earlier decisions.
    """

    def __init__(self, data: Decisions, basis: Basis) -> None:
        super().__init__(data, basis)
        controls = np.column_stack(self._control_blocks)
        self._to_orthonormal = _orthonormalizer(controls)
        self._orthonormal_controls = controls @ self._to_orthonormal
        del controls, self._control_blocks  # they are as large as the log, and the orthonormal ones replace them
        self.pilot, self.instrument = basis.pilot, self.expand(self.centred_arms)
        self.penalty = _penalty(data, basis) if basis.prior is not None else np.zeros(self.instrument.shape[1])
        gram = self.instrument.T @ self.instrument
        self.precision = np.linalg.pinv(gram, rcond=RANK_TOLERANCE, hermitian=True)
        penalized = np.linalg.pinv(gram + np.diag(self.penalty), rcond=RANK_TOLERANCE, hermitian=True)
        leverage = (self._orthonormal_controls**2).sum(axis=1)
        leverage += (self.instrument @ penalized * self.instrument).sum(axis=1)
        self.residual_shrinkage = np.sqrt(1 - np.minimum(leverage, TUNING.max_leverage))
        partialled = self.partial_out(self.instrument)
        self.own_slope, self.earlier_instruments = partialled.T @ self.instrument, sum_before(partialled, data.offsets)

    def partial_out(self, values: Floats) -> Floats:
        """Return the residuals of `values`, shape [decisions, ...], after regressing them on the controls."""
        return values - self._orthonormal_controls @ (self._orthonormal_controls.T @ values)

    def control_slopes(self, values: Floats) -> Floats:
        """Return the coefficients of that regression, shape [controls]."""
        return self._to_orthonormal @ (self._orthonormal_controls.T @ values)


def _penalty(data: Decisions, basis: Basis) -> Floats:
    """Return the ridge penalties that the priors imply, shape [coefficients]."""
    assert basis.pilot is not None
    noise = max(float(data.residual.var() / (data.totals.var() or 1.0)), 1e-6)
    # If the blips add up to much, a policy's cumulative effect lies far outside the range that the log shows. A linear
    # term cannot be trusted that far out, so it is shrunk harder.
    total_effect = np.abs(basis.pilot.sum(axis=0)).max() / len(data.totals)
    cumulative_prior = TUNING.cumulative_effect_prior / max(1.0, (total_effect / TUNING.safe_total_effect) ** 2)
    priors = np.r_[basis.prior, TUNING.intercept_prior, cumulative_prior]
    return noise / np.tile(priors, basis.pilot.shape[1]) ** 2


def _orthonormalizer(columns: Floats) -> Floats:
    """Return the matrix T for which `columns @ T` is orthonormal and has the same span, with nothing redundant."""
    gram = columns.T @ columns
    sizes = np.sqrt(np.diag(gram))
    scale = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 1e-12 * sizes.max())
    variances, axes = np.linalg.eigh(gram * np.outer(scale, scale))
    kept = variances > RANK_TOLERANCE * variances[-1]
    return scale[:, None] * axes[:, kept] / np.sqrt(variances[kept])
