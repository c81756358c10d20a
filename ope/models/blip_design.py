"""The parts of G-estimation that are the same for every policy."""

import numpy as np

from ope.arrays import Floats, sum_before
from ope.models.blips import WIDE_PRIOR, Basis
from ope.models.trajectories import Decisions

RANK_TOLERANCE, _MOST_LEVERAGE = 1e-10, 0.75
_LUCK_PRIOR = 1.5  # an outcome that is a product of chances has about 1
_SAFE_REACH = 0.7  # in standard deviations of the outcome


class BlipDesign:
    def __init__(self, data: Decisions, basis: Basis) -> None:
        self.data, self.pilot = data, basis.pilot
        coin = data.departure_from(data.logged)
        if basis.pilot is None or basis.prior is None or basis.beyond is None:
            terms = _orthonormal(basis.terms)
            self._terms, controls = [terms] * coin.shape[1], [np.ones(len(terms)), terms]
            self.penalty = np.zeros(coin.shape[1] * terms.shape[1])
        else:
            # What earlier coins did to the episode's prospects scales a blip up (every step must go right) or down
            # (one rescue is enough). One coefficient for all pairs of reviews costs little precision.
            luck = sum_before((coin * basis.pilot).sum(axis=1), data.offsets)
            own = [np.column_stack([basis.beyond[:, k], basis.pilot[:, k] * luck]) for k in range(coin.shape[1])]
            self._terms, controls = [np.hstack([basis.terms, more]) for more in own], [basis.terms, *own, luck]
            noise = max(float(data.surprise.var() / (data.totals.var() or 1.0)), 1e-6)
            # If reviews add up to much, a policy's luck lies far outside the log's, and a line cannot reach it.
            reach = np.abs(basis.pilot.sum(axis=0)).max() / len(data.totals)
            priors = np.r_[basis.prior, WIDE_PRIOR, _LUCK_PRIOR / max(1.0, (reach / _SAFE_REACH) ** 2)]
            self.penalty = noise / np.tile(priors, coin.shape[1]) ** 2
        self._controls = _orthonormal(np.column_stack(controls))
        self.instrument = self.times_terms(coin)
        gram = self.instrument.T @ self.instrument
        self.precision, shrunken = (
            np.linalg.pinv(matrix, rcond=RANK_TOLERANCE, hermitian=True)
            for matrix in (gram, gram + np.diag(self.penalty))
        )
        leverage = (self._controls**2).sum(axis=1) + (self.instrument @ shrunken * self.instrument).sum(axis=1)
        self.unabsorbed = np.sqrt(1 - np.minimum(leverage, _MOST_LEVERAGE))  # a fitted residual over a true one
        clean = self.unexplained(self.instrument)
        self.own_slope, self.earlier_instruments = clean.T @ self.instrument, sum_before(clean, data.offsets)

    def times_terms(self, by_treatment: Floats) -> Floats:
        """[decision, coefficient], from [decision, treatment]."""
        blocks = [by_treatment[:, [k]] * terms for k, terms in enumerate(self._terms)]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def unexplained(self, values: Floats) -> Floats:
        """Less what the terms explain before the coin."""
        return values - self._controls @ (self._controls.T @ values)


def _orthonormal(basis: Floats) -> Floats:
    """The same span without redundant columns, such as an indicator for every level beside the intercept."""
    gram = basis.T @ basis
    sizes = np.sqrt(np.diag(gram))
    scale = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 1e-12 * sizes.max())
    variances, axes = np.linalg.eigh(gram * np.outer(scale, scale))
    kept = variances > RANK_TOLERANCE * variances[-1]
    return basis @ (scale[:, None] * axes[:, kept] / np.sqrt(variances[kept]))
