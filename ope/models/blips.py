"""The terms in which a review's effect, its blip, is taken to be linear."""

from dataclasses import dataclass

import numpy as np

from ope.arrays import Bools, Floats, Ints, sum_before
from ope.models.outcome_model import FOLDS
from ope.models.regressors import ridge
from ope.models.trajectories import Decisions

_MAX_MAIN_EFFECTS, _MAX_COEFFICIENTS, _MAX_PRODUCTS = 40, 240, 6
_SCREEN_Z = 3.3
_LEAST_LENGTH_POOLED = 4  # the few objections left by pooling still belong to a long episode
# Prior spreads, in standard deviations of the outcome. Blips of many decisions must share one outcome's variance,
# so a feature's is divided by the root of their number, and that of the count of earlier reviews by its square.
WIDE_PRIOR, _FEATURE_PRIOR, _FATIGUE_PRIOR = 1.0, 0.17, 0.5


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


def learn_basis(data: Decisions, features: Floats, fold: Ints, objections_only: bool = False) -> Basis:
    """An intercept, main effects, earlier reviews, and pilot blips whose terms each fold chose without itself.

    `objections_only` says that shadow verdicts have pooled away the approved reviews.
    """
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
    fatigue = _FATIGUE_PRIOR / max(length, _LEAST_LENGTH_POOLED * objections_only) ** 2
    priors = np.r_[WIDE_PRIOR, np.full(main.shape[1], prior), np.full(coin.shape[1], fatigue)]
    # Each arm has its own count, since arms with opposite effects would cancel in one.
    return Basis(np.column_stack([np.ones(len(main)), main, sum_before(coin, data.offsets)]), priors, pilot, beyond)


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
    priors = np.r_[WIDE_PRIOR, np.full(features.shape[1], prior), np.full(clear.sum(), 2 * prior)]
    return terms, priors, 1 + int((strongest < room).sum())
