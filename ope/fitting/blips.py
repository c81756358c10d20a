"""The terms in which a review's effect, its blip, is taken to be linear."""

from dataclasses import dataclass

import numpy as np

from ope.arrays import Bools, Floats, Ints, sum_before
from ope.fitting.learners import ridge
from ope.fitting.outcome_model import FOLDS
from ope.fitting.trajectories import Decisions

_MAX_MAIN_EFFECTS, _MAX_COEFFICIENTS, _MAX_PRODUCTS = 40, 240, 6
_SCREEN_Z = 3.3
# Prior spreads, in standard deviations of the outcome. Blips of many decisions must share one outcome's variance,
# so a feature's is divided by the root of their number, and that of the count of earlier reviews by its square.
_WIDE_PRIOR, _FEATURE_PRIOR, _FATIGUE_PRIOR, _LUCK_PRIOR = 1.0, 0.17, 0.5, 1.5
_SAFE_REACH = 0.7
RANK_TOLERANCE, _MOST_LEVERAGE = 1e-10, 0.75


@dataclass(frozen=True)
class Basis:
    terms: Floats  # [decision, term], shared by all treatments
    # For a learned basis; one given by formula has no prior and no pilot.
    prior: Floats | None = None  # per term, the spread of its coefficient, in standard deviations of the outcome
    pilot: Floats | None = None  # [decision, treatment]: out-of-fold blips, in the same unit
    beyond: Floats | None = None  # the part of those that `terms` lack: screened products and further features

    def select(self, rows: Bools) -> "Basis":
        pilot, beyond = (None if blips is None else blips[rows] for blips in (self.pilot, self.beyond))
        return Basis(self.terms[rows], self.prior, pilot, beyond)


class BlipDesign:
    """The parts of G-estimation that are the same for every policy."""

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
            priors = np.r_[basis.prior, _WIDE_PRIOR, _LUCK_PRIOR / max(1.0, (reach / _SAFE_REACH) ** 2)]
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


def learn_basis(data: Decisions, features: Floats, fold: Ints) -> Basis:
    """An intercept, main effects, earlier reviews, and pilot blips whose terms each fold chose without itself."""
    known = np.isfinite(data.surprise)
    surprise = np.where(known, data.surprise, 0.0) / (np.nanstd(data.totals) or 1.0)
    coin = data.departure_from(data.logged)
    room = min(_MAX_MAIN_EFFECTS, _MAX_COEFFICIENTS // coin.shape[1])
    features = features - features.mean(axis=0)
    length = max(len(coin) / len(data.totals), 1)
    prior = _FEATURE_PRIOR / np.sqrt(length)
    earlier_reviews = sum_before(coin.sum(axis=1), data.offsets)

    pilot, beyond = np.zeros((2, *coin.shape))
    for held_out in range(FOLDS):
        test = fold[data.episode] == held_out
        train = ~test & known
        for k in range(coin.shape[1] if train.any() else 0):
            signal = np.where(train, coin[:, k] * surprise, 0.0)
            terms, spread, in_basis = _screened(features, earlier_reviews, signal, prior, room)
            noise = max(float(surprise[train].var()), 1e-12)
            slopes = ridge(terms[train] * coin[train, k, None], surprise[train], noise / spread**2)
            pilot[test, k], beyond[test, k] = terms[test] @ slopes, terms[test, in_basis:] @ slopes[in_basis:]
    # Beyond `room`, features reach the basis through the pilot alone, so that no choice here sees an outcome.
    main = features[:, :room]
    priors = np.r_[_WIDE_PRIOR, np.full(main.shape[1], prior), _FATIGUE_PRIOR / max(length, 4) ** 2]
    return Basis(np.column_stack([np.ones(len(main)), main, earlier_reviews]), priors, pilot, beyond)


def _screened(
    features: Floats, earlier_reviews: Floats, signal: Floats, prior: float, room: int
) -> tuple[Floats, Floats, int]:
    """The strongest main effects, and the products of two that clearly move the blip.

    Returns those terms, their priors, and how many at the front are in the basis anyway.
    """
    strength = np.abs(signal @ features) / np.sqrt(signal**2 @ features**2 + 1e-300)
    strongest = np.sort(np.argsort(-strength, kind="stable")[:_MAX_MAIN_EFFECTS])
    features = features[:, strongest]
    factors = np.column_stack([np.ones(len(signal)), features, earlier_reviews])
    signal = np.where(signal != 0, signal - signal[signal != 0].sum() / max(np.count_nonzero(signal), 1), 0.0)
    weighted = factors * signal[:, None]
    z = np.triu(np.abs(weighted.T @ factors) / np.sqrt((weighted**2).T @ factors**2 + 1e-300))
    z[0, :-1] = 0  # main effects are in already
    left, right = np.unravel_index(np.argsort(-z, axis=None, kind="stable")[:_MAX_PRODUCTS], z.shape)
    clear = z[left, right] > _SCREEN_Z
    terms = np.column_stack([factors[:, :-1], factors[:, left[clear]] * factors[:, right[clear]]])
    priors = np.r_[_WIDE_PRIOR, np.full(features.shape[1], prior), np.full(clear.sum(), 2 * prior)]
    return terms, priors, 1 + int((strongest < room).sum())


def _orthonormal(basis: Floats) -> Floats:
    """The same span without redundant columns, such as an indicator for every level beside the intercept."""
    gram = basis.T @ basis
    sizes = np.sqrt(np.diag(gram))
    scale = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 1e-12 * sizes.max())
    variances, axes = np.linalg.eigh(gram * np.outer(scale, scale))
    kept = variances > RANK_TOLERANCE * variances[-1]
    return basis @ (scale[:, None] * axes[:, kept] / np.sqrt(variances[kept]))
