"""Smoothing: each treatment's effect as a function of what is known at a decision, from outcomes that are mostly noise.

It is an R-learner (Nie and Wager, 2021). The outcome model's residual is regressed on the sum over treatments of
(indicator - propensity) times effect. Each decision is one observation, however many arms there are.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.models.arm_effects import ArmEffects
from ope.models.crossfit import Folds
from ope.tuning import TUNING
from policies.learning.boosting import Cells
from policies.learning.evidence import Family, fit_by_evidence
from policies.learning.tuning import LEARNING


@dataclass(frozen=True)
class Decisions:
    """The rows on which some treatment could have made a difference.

    Attributes:
        features: Groups of columns that all treatments share, each of shape [rows, columns].
        predictors: Groups of columns that differ by treatment, each of shape [rows, treatments, columns]. A router
            need not be able to read them, because it is then fitted to their average.
        categories: The categorical features, numbered from 0, shape [rows, columns].
        arm_features: Shape [treatments, columns].
        arm: The arm drawn, or 0 if it approved, shape [rows].
        propensity: Shape [rows, arms].
        centred_arms: Each treatment's indicator minus its propensity, shape [rows, treatments].
        is_unexpected: Where a treatment objected to a kind of call that it seldom objects to, shape [rows, treatments].
        weight: Shape [rows].
        folds: For choosing how far to boost, and for out-of-fold effects.
    """

    features: list[Floats]
    predictors: list[Floats]
    categories: Ints
    arm_features: Floats
    arm: Ints
    propensity: Floats
    centred_arms: Floats
    is_unexpected: Bools
    weight: Floats
    folds: Folds

    @property
    def active(self) -> Bools:
        """Where each treatment could have been drawn, shape [rows, treatments]."""
        return self.propensity[:, 1:] != 0


def smooth(data: Decisions, residual: Floats, out_of_fold: bool) -> tuple[Floats, Floats]:
    """Fit a Bayesian linear model of the effects, and then a second stage to what that leaves.

    With a few arms, each has its own slopes, and the second stage is boosted trees. With many, they share their slopes,
    and the second stage is `ArmEffects`.

    Returns:
        The effects, shape [rows, treatments]. Also, if `out_of_fold` is set, the same from models that saw no row of
        the same fold; otherwise the effects again.
    """
    n_treatments, folds = data.centred_arms.shape[1], data.folds
    if len(np.unique(folds.of_unit)) < folds.count or np.ptp(residual) == 0:
        constant = _constant_effects(data, residual) * data.active
        return constant, constant
    width = sum(group.shape[1] for group in data.features)
    has_own_slopes = n_treatments <= TUNING.few_treatments and (
        n_treatments == 1 or width * n_treatments <= LEARNING.max_interactions
    )
    weight = data.weight / data.weight.mean()
    unit = float(np.sqrt(np.average(residual**2, weights=weight)))
    model = _LinearModel(data, residual / unit, weight, has_own_slopes)
    coefficients = fit_by_evidence(model.families, residual / unit, weight, folds)
    residuals = residual / unit - coefficients @ model.design.T  # shape [folds + 1, rows]

    effects = model.effects(coefficients[-1], slice(None))
    held_out = folds.out_of_fold(list(coefficients[:-1]), model.effects) if out_of_fold else effects
    if has_own_slopes:
        added = _boost_residuals(data, model.features, residuals, weight)
    else:
        added = _arm_effects(data, residuals, weight, out_of_fold)
    scale = unit * data.active * _false_alarm_shrinkage(data, residual)
    effects = scale * (effects + added[0])
    return effects, scale * (held_out + added[1]) if out_of_fold else effects


def _false_alarm_shrinkage(data: Decisions, residual: Floats) -> Floats | float:
    """Return the factor by which to shrink each effect, shape [rows, treatments].

    Unexpected objections are often false alarms, and are spread over many calls. So noise in their effect would have a
    router review all those calls. Their effect is shrunk to 0 unless the outcomes show it (the nonnegative garrote).
    """
    if not data.is_unexpected.any():
        return 1.0
    terms = data.is_unexpected * data.centred_arms * (data.weight * residual)[:, None]
    squared_z = terms.sum(axis=0) ** 2 / np.maximum((terms**2).sum(axis=0), 1e-300)
    needed = LEARNING.unexpected_objection_z**2
    return np.where(data.is_unexpected, 1 - needed / np.maximum(squared_z, needed), 1.0)


def _constant_effects(data: Decisions, residual: Floats) -> Floats:
    """Return one effect for all rows and treatments, for a log that is too small for more."""
    treated = data.centred_arms.sum(axis=1)
    return np.asarray((data.weight * treated) @ residual / max((data.weight * treated) @ treated, 1e-12))


class _LinearModel:
    """Effects that are linear in each group of columns.

    A group's coefficients, shape [treatments, columns], are a sum of terms `basis @ B`, where B is fitted. Each `basis`
    has shape [treatments, vectors]. It is a column of ones for the effect that the treatments share, centred indicators
    for each one's deviation from that, or the features of the arms.
    """

    def __init__(self, data: Decisions, residual: Floats, weight: Floats, has_own_slopes: bool) -> None:
        n_rows, n_treatments = data.centred_arms.shape
        features = [group - group.mean(axis=0) for group in data.features]
        products = _screen_products(features, weight * residual * data.centred_arms.sum(axis=1))
        predictors = [group - group[data.active].mean(axis=0) for group in data.predictors]
        self.features = [*features, *products]

        bases = [np.ones((n_treatments, 1))]
        bases += [np.eye(n_treatments) - 1 / n_treatments] if has_own_slopes and n_treatments > 1 else []
        bases += [data.arm_features] if data.arm_features.shape[1] else []
        self._terms: list[tuple[Floats, Floats]] = []  # (group, basis), in the order of the coefficients
        self.families: list[Family] = []
        # With many arms the control has few rows, so the mean effect of a treatment over it is shrunk towards 0.
        shared_prior = 1.0 if n_treatments <= TUNING.few_treatments else LEARNING.feature_prior
        for k, basis in enumerate(bases):
            for prior, groups in (
                (LEARNING.auxiliary_prior if k else shared_prior, [np.ones((n_rows, 1))]),
                (LEARNING.feature_prior, features),
                (LEARNING.auxiliary_prior, predictors),
                (LEARNING.product_prior, [] if k else products),
            ):
                self._terms += [(group, basis) for group in groups]
                # Priors are in standard deviations of a doubly robust score, which is about twice the residual's.
                self.families.append((2 * prior, [_columns(data.centred_arms, group, basis) for group in groups]))
        self.design = np.hstack([block for _, blocks in self.families for block in blocks])

    def effects(self, coefficients: Floats, rows: Ints | slice) -> Floats:
        """Return the effects on these rows, shape [rows, treatments]."""
        ends = np.cumsum([group.shape[-1] * basis.shape[1] for group, basis in self._terms])
        shared, slopes, own = [], [], 0.0
        for (group, basis), part in zip(self._terms, np.split(coefficients, ends[:-1]), strict=True):
            by_treatment = basis @ part.reshape(basis.shape[1], -1)
            if group.ndim == 2:
                shared.append(group[rows])
                slopes.append(by_treatment)
            else:
                own = own + np.einsum("iak,ak->ia", group[rows], by_treatment)
        return np.hstack(shared) @ np.hstack(slopes).T + own


def _columns(centred_arms: Floats, group: Floats, basis: Floats) -> Floats:
    """Return the regressors of one group under one basis, shape [rows, vectors * columns]."""
    if group.ndim == 2:
        return ((centred_arms @ basis)[:, :, None] * group[:, None, :]).reshape(len(group), -1)
    return np.einsum("ia,aj,iak->ijk", centred_arms, basis, group, optimize=True).reshape(len(group), -1)


def _screen_products(groups: list[Floats], signal: Floats) -> list[Floats]:
    """Return the products of two features that clearly predict the signal, each of shape [rows, 1].

    Greedy trees can miss an interaction when neither feature has an effect by itself.
    """
    factors = np.hstack([np.zeros((len(signal), 0)), *groups])
    if factors.shape[1] < 2:
        return []
    factors = factors / np.maximum(factors.std(axis=0), 1e-9)
    signal = signal - signal.mean()
    signal = signal - factors @ np.linalg.lstsq(factors.T @ factors, factors.T @ signal, rcond=1e-9)[0]
    weighted = factors * signal[:, None]
    z = np.triu(np.abs(weighted.T @ factors) / np.sqrt((weighted**2).T @ factors**2 + 1e-9), 1)
    strongest = np.argsort(-z, axis=None, kind="stable")[: LEARNING.max_products]
    pairs = zip(*np.unravel_index(strongest, z.shape), strict=True)
    products = (factors[:, [a]] * factors[:, [b]] for a, b in pairs if z[a, b] > LEARNING.product_z)
    return [product - product.mean() for product in products]


def _arm_effects(data: Decisions, residuals: Floats, weight: Floats, out_of_fold: bool) -> tuple[Floats, Floats]:
    """Return what `ArmEffects` adds, in and out of sample. `residuals` has shape [folds + 1, rows]."""
    numbers = [group for group in data.features if group.shape[1] <= 2]  # a wider group is one of the categories
    inputs, n_arms = np.hstack([*numbers, data.categories]), data.propensity.shape[1]

    def fit(residual: Floats, rows: Bools | slice) -> ArmEffects:
        return ArmEffects.fit(
            inputs[rows], data.arm[rows], n_arms, residual[rows], weight[rows], data.categories.shape[1]
        )

    def gains(model: ArmEffects, rows: Ints | slice) -> Floats:
        by_arm = model.predict(inputs[rows])
        return by_arm[:, 1:] - by_arm[:, :1]

    fitted = gains(fit(residuals[-1], slice(None)), slice(None))
    if not out_of_fold:
        return fitted, fitted
    return fitted, data.folds.out_of_fold(data.folds.cross_fit(lambda k, training: fit(residuals[k], training)), gains)


def _boost_residuals(
    data: Decisions, features: list[Floats], residuals: Floats, weight: Floats
) -> tuple[Floats, Floats]:
    """Return what boosted trees add, in and out of sample. `residuals` has shape [folds + 1, rows].

    The treatments share one model, with an observation for each active pair of a row and a treatment. The number of
    rounds is an average over the candidates, weighted by held-out likelihood, which varies less than the best one does.
    """
    row, treatment = np.nonzero(data.active)
    control, treated, drawn = data.propensity[row, 0], data.propensity[row, treatment + 1], data.arm[row]
    folds = data.folds.take(row)
    if len(row) > LEARNING.rows_for_two_folds:  # Halves are then large enough, and the linear model cannot overfit.
        folds, residuals = Folds(folds.of_unit % 2, 2), residuals[[-1, -1]]
    targets = residuals[:, row] * ((drawn == treatment + 1) / treated - (drawn == 0) / control)
    precision = weight[row] / (1 / treated + 1 / control)
    unit = np.sqrt(np.average(targets[0] ** 2, weights=precision)) or 1.0
    targets, precision = targets / unit, precision / precision.mean()
    columns = [*(group[row] for group in features), *(group[row, treatment] for group in data.predictors)]
    cells = Cells.of(np.hstack([*columns, treatment[:, None] == np.arange(1, data.active.shape[1])]))

    def fit(candidates: Ints) -> tuple[Floats, Floats]:
        """Return each fold's predictions for each cell at each candidate, and the candidates' held-out errors."""

        def by_candidate(k: int, training: Bools) -> Floats:
            settings = int(candidates[-1]), LEARNING.smoothing_rate, LEARNING.min_rows_per_noisy_leaf
            model = cells.boost(targets[k], precision * training, *settings)
            added = np.zeros((len(candidates), len(cells.inputs)))
            for index, (start, stop) in enumerate(pairwise(candidates), start=1):
                if start < model.n_trees:
                    added[index] = model.predict(cells.inputs, start, stop - start)
            return added.cumsum(axis=0)

        predictions = np.array(folds.cross_fit(by_candidate))
        held_out = predictions[folds.of_unit, :, cells.of_row]
        return predictions, precision @ (held_out - targets[folds.of_unit, np.arange(len(row))][:, None]) ** 2

    # Often the linear model leaves nothing to find, and a few rounds are enough to show that.
    candidates = np.array(LEARNING.smoothing_rounds) * (4 if len(row) > LEARNING.many_rows else 1)
    predictions, errors = fit(np.array(LEARNING.smoothing_rounds[:2]))
    if errors[-1] < errors[0] - 1:
        predictions, errors = fit(candidates)
    likelihood = np.exp((errors.min() - errors) / 2)
    by_fold = unit * np.einsum("c,kcn->kn", likelihood / likelihood.sum(), predictions)
    in_sample, held_out = np.zeros((2, *data.active.shape))
    in_sample[row, treatment] = by_fold.mean(axis=0)[cells.of_row]
    held_out[row, treatment] = by_fold[folds.of_unit, cells.of_row]
    return in_sample, held_out
