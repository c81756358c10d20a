"""The basis of the blip model.

A blip is the effect of one review on the outcome, when the target policy makes all the later decisions. The blip model
takes it to be linear in a basis: a few terms computed from the decision's features and its episode's earlier draws.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, sum_before
from ope.models.crossfit import Folds
from ope.models.encoding import Encoder
from ope.models.regressors import ridge
from ope.models.trajectories import Decisions
from ope.tuning import TUNING


@dataclass(frozen=True)
class Basis:
    """The basis at each decision. One that the user gave as a formula has only `terms`.

    Attributes:
        terms: The terms that all treatments share, shape [decisions, terms].
        prior: The prior standard deviation of each term's coefficient, shape [terms].
        pilot: A first, out-of-fold estimate of each blip, shape [decisions, treatments].
        pilot_extra: The part of `pilot` that `terms` cannot express: products, and features that did not fit.

    The last three are in standard deviations of the outcome.
    """

    terms: Floats
    prior: Floats | None = None
    pilot: Floats | None = None
    pilot_extra: Floats | None = None

    def select(self, decisions: Bools) -> "Basis":
        """Return the basis at the marked decisions."""
        pilot, extra = (None if blips is None else blips[decisions] for blips in (self.pilot, self.pilot_extra))
        return Basis(self.terms[decisions], self.prior, pilot, extra)


@dataclass(frozen=True)
class _PilotModel:
    """One treatment's blip, as a ridge regression on terms that were screened on the same training decisions.

    Its factors are an intercept, the `features` that passed screening, and the centred count of earlier reviews. Its
    terms are all the factors but the last, and then the products of the factors `left` and `right`.
    """

    features: Ints
    left: Ints
    right: Ints
    slopes: Floats

    @classmethod
    def fit(cls, inputs: Floats, centred_arm: Floats, residual: Floats, train: Bools, prior: float) -> "_PilotModel":
        """Fit on the `train` decisions. `inputs` is from `_pilot_inputs`, and `prior` is that of a feature."""
        signal = np.where(train, centred_arm * residual, 0.0)  # its mean, given the inputs, is proportional to the blip
        strength = np.abs(signal @ inputs[:, :-1]) / np.sqrt(signal**2 @ inputs[:, :-1] ** 2 + 1e-300)
        features = np.sort(np.argsort(-strength, kind="stable")[: TUNING.max_main_effects])
        factors = _factors(inputs, features)
        left, right = _clear_products(factors, signal)
        priors = np.r_[TUNING.intercept_prior, np.full(len(features), prior), np.full(len(left), 2 * prior)]
        design = _pilot_terms(factors[train], left, right) * centred_arm[train, None]
        noise = max(float(residual[train].var()), 1e-12) if train.any() else 1.0
        return cls(features, left, right, ridge(design, residual[train], noise / priors**2))

    def predict(self, inputs: Floats, n_main_effects: int) -> Floats:
        """Return the blips, and their part that the basis's main effects cannot express, shape [decisions, 2]."""
        terms = _pilot_terms(_factors(inputs, self.features), self.left, self.right)
        in_basis = 1 + int((self.features < n_main_effects).sum())
        return np.column_stack([terms @ self.slopes, terms[:, in_basis:] @ self.slopes[in_basis:]])


def _factors(inputs: Floats, features: Ints) -> Floats:
    return np.column_stack([np.ones(len(inputs)), inputs[:, features], inputs[:, -1]])


def _pilot_terms(factors: Floats, left: Ints, right: Ints) -> Floats:
    return np.column_stack([factors[:, :-1], factors[:, left] * factors[:, right]])


def _clear_products(factors: Floats, signal: Floats) -> tuple[Ints, Ints]:
    """Return the pairs of factors whose product is clearly correlated with the signal, as two arrays of indexes."""
    signal = np.where(signal != 0, signal - signal[signal != 0].sum() / max(np.count_nonzero(signal), 1), 0.0)
    weighted = factors * signal[:, None]
    z = np.triu(np.abs(weighted.T @ factors) / np.sqrt((weighted**2).T @ factors**2 + 1e-300))
    z[0, :-1] = 0  # these are the main effects, which are terms already
    left, right = np.unravel_index(np.argsort(-z, axis=None, kind="stable")[: TUNING.max_products], z.shape)
    clear = z[left, right] > TUNING.product_z
    return left[clear], right[clear]


@dataclass(frozen=True, eq=False)
class BasisModel:
    """A learned basis: an intercept, main effects, each treatment's count of earlier reviews, and pilot blips.

    The main effects are simply the first features that fit, so that choosing them does not look at outcomes. The other
    features, and products of two, enter through the pilot blips, which are cross-fitted.

    Attributes:
        encoder: For the features and verdicts.
        means: The encoded features' means, shape [features].
        prior: As in `Basis`.
        pilots: For each fold, a model for each treatment.
    """

    encoder: Encoder
    means: Floats
    prior: Floats
    pilots: list[list[_PilotModel]]

    @classmethod
    def learn(cls, data: Decisions, known: pd.DataFrame, folds: Folds, has_verdicts: bool) -> "BasisModel":
        """Learn the basis. `known` has the features of each decision, and `folds` the fold of each."""
        encoder = Encoder.fit(known)
        features = encoder.transform(known)
        means, centred_arms = features.mean(axis=0), data.centred_arms(data.logged)
        inputs, has_outcome = _pilot_inputs(data, features - means), np.isfinite(data.residual)
        residual = np.where(has_outcome, data.residual, 0.0) / (np.nanstd(data.totals) or 1.0)

        # An episode's blips share the variance of one outcome, so the longer it is, the smaller each should be.
        length = max(len(data.arm) / len(data.totals), 1)
        feature_prior = TUNING.feature_prior / np.sqrt(length)
        fatigue_prior = TUNING.fatigue_prior / max(length, TUNING.min_length_with_verdicts if has_verdicts else 1) ** 2
        n_treatments = centred_arms.shape[1]
        n_main_effects = min(len(means), TUNING.max_main_effects, TUNING.max_blip_coefficients // n_treatments)
        prior = np.repeat([TUNING.intercept_prior, feature_prior, fatigue_prior], [1, n_main_effects, n_treatments])

        def fit_pilots(_: int, train: Bools) -> list[_PilotModel]:
            train = train & has_outcome
            return [_PilotModel.fit(inputs, arm, residual, train, feature_prior) for arm in centred_arms.T]

        return cls(encoder, means, prior, folds.cross_fit(fit_pilots, parallel=False))

    def basis(self, data: Decisions, known: pd.DataFrame, folds: Folds | None = None) -> Basis:
        """Return the basis at these decisions. Give their `folds` if they are the ones that it was learned on."""
        inputs = _pilot_inputs(data, self.encoder.transform(known) - self.means)
        centred_arms = data.centred_arms(data.logged)
        n_main_effects = len(self.prior) - 1 - centred_arms.shape[1]

        def predict(pilots: list[_PilotModel], rows: Ints | slice) -> Floats:
            return np.stack([pilot.predict(inputs[rows], n_main_effects) for pilot in pilots], axis=1)

        blips = predict(self.pilots[0], slice(None)) if folds is None else folds.out_of_fold(self.pilots, predict)
        # Each treatment has its own count of earlier reviews, since opposite effects would cancel in a shared one.
        earlier = sum_before(centred_arms, data.offsets)
        terms = np.column_stack([np.ones(len(inputs)), inputs[:, :n_main_effects], earlier])
        return Basis(terms, self.prior, blips[:, :, 0], blips[:, :, 1])


def _pilot_inputs(data: Decisions, centred_features: Floats) -> Floats:
    """Return the features, and the centred count of earlier reviews as a last column, shape [decisions, columns]."""
    earlier_reviews = sum_before(data.centred_arms(data.logged).sum(axis=1), data.offsets)
    return np.column_stack([centred_features, earlier_reviews])
