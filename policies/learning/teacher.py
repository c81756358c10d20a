"""Scores for each arm at each decision: doubly robust, smoothed, and improved by policy iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ope.arrays import Bools, Floats, Ints, product_before, sum_after
from ope.estimators.excursions import aipw_scores
from ope.log.model import Log
from ope.models.fit import Fit
from ope.models.outcome_model import assign_folds
from ope.models.regressors import ridge
from ope.models.trajectories import merge_equivalent_arms
from policies.learning.boosting import quick_fit
from policies.learning.lesson import Lesson
from policies.learning.smoothing import FOLDS, Kind, smooth
from policies.routers.models import Support, best_arms
from policies.routers.schema import Schema

_MOST_PROXIMALS, _MOST_VERDICTS, _MOST_COLUMNS = 3, 5, 600
_FEATURE_SIZE, _CLUE_SIZE = 0.03, 0.09  # prior sizes of coefficients, in standard deviations of a score
_CARRY, _MOST_WEIGHT = 0.5, 5.0  # rows are weighted part of the way to the states that the router would meet
_CLEAR_IMPROVEMENT = 2.5  # in standard errors

Charge = Callable[[Floats], Floats]  # from [row, treatment] gains, what each treatment must gain to be taken


@dataclass(frozen=True)
class Teacher:
    """Arrays have a row for every row of the log."""

    log: Log
    fit: Fit
    schema: Schema
    support: Support

    @cached_property
    def _inputs(self) -> Floats:
        return self.schema.inputs(self.schema.values(self.log.rows))

    def lesson(self, episodes: Bools, charge: Charge, iterations: int) -> Lesson:
        """From these episodes alone.

        The first scores value a review while the coin decides the later ones. Each iteration values it while the
        router so far does: later draws are swapped for its choices through their fitted effects (Murphy, 2003), which
        needs no Markov state. That adds noise, so a round is kept only if it clearly finds better choices.
        """
        log, data, allowed = self.log, self.fit.trajectories, self.log.propensity != 0
        taught = (episodes & self.fit.observed)[log.episode_of_row] & log.randomized & allowed[:, 0]
        fold = assign_folds(np.zeros(log.n_episodes, dtype=np.int64), FOLDS)[log.episode_of_row]
        row, arm = np.nonzero((data.logged[:, 1:] != 0) & taught[:, None])
        kinds, inputs = self._terms(self._clues(taught), row, arm)
        precision = 1 / (1 / data.logged[row, arm + 1] + 1 / data.logged[row, 0])
        precision[:] = 1.0 if np.isnan(data.logged).any() else precision  # pscore gives the drawn arm's chance alone

        def scored(later: Floats) -> tuple[Floats, Floats, Floats]:
            result = data.reward_to_go() - self._unexpected(later, taught & data.randomized)
            scores, smoothed, blips = np.zeros((3, len(result), log.n_arms - 1))
            scores[row, arm] = np.column_stack([aipw_scores(data, result, k) for k in range(1, log.n_arms)])[row, arm]
            found = smooth(kinds, inputs, scores[row, arm], precision, fold[row])
            smoothed[row, arm], blips[row, arm] = found.fitted, found.out_of_fold
            return scores, smoothed, blips

        def greedy(smoothed: Floats, weight: Floats) -> tuple[Ints, Floats]:
            gains = np.column_stack([quick_fit(self._inputs, column, weight) for column in smoothed.T])
            charges = charge(gains)
            return best_arms(gains - charges, allowed), charges

        (scores, smoothed, blips), weight = scored(np.zeros(len(taught))), 1.0 * taught
        choice = greedy(smoothed, weight)
        for _ in range(iterations):
            target, charges = np.eye(log.n_arms)[choice[0]], choice[1]
            regret = ((np.eye(log.n_arms)[log.arm] - target)[:, 1:] * blips).sum(axis=1)
            proposed = scored(sum_after(regret + target[:, 1:] @ charges, log.offsets))
            ratio = data.drawn(merge_equivalent_arms(target, self.fit.shadow.like_control)) / data.drawn_propensity
            reach = taught * np.minimum(product_before(1 + _CARRY * (ratio - 1), log.offsets), _MOST_WEIGHT)
            choice = greedy(proposed[1], reach)
            change = reach * ((np.eye(log.n_arms)[choice[0]] - target)[:, 1:] * (proposed[0] - choice[1])).sum(axis=1)
            if not change.sum() > _CLEAR_IMPROVEMENT * np.linalg.norm(change):
                break
            (scores, smoothed, blips), weight = proposed, reach
        rows = log.eligible
        features = log.eligible_covariates.reset_index(drop=True)
        by_row: list[Any] = [each[rows] for each in (allowed, log.episode_of_row, fold, weight, scores, smoothed)]
        return Lesson(features, self.schema, self._inputs[rows], self.support, *by_row)

    def _unexpected(self, values: Floats, rows: Bools) -> Floats:
        """Less what the features foretell, which is the same in every arm and would only add noise."""
        if not values[rows].any():
            return values
        design = np.column_stack([np.ones(len(values)), self._inputs])
        return values - design @ ridge(design[rows], values[rows], 1.0)

    def _clues(self, taught: Bools) -> Floats:
        """[row, treatment, clue]: how much a review changes the next result, and how often it objects.

        Both are far easier to learn than its effect on the outcome, which often follows them. As functions of the
        features, they need no assumption.
        """
        log, approves, drawn = self.log, self.fit.shadow.like_control, self.fit.trajectories.arm
        proximals = log.family("proximal")[:_MOST_PROXIMALS]
        clues = np.zeros((len(taught), log.n_arms - 1, len(proximals) + 1))
        for arm in range(1, log.n_arms):
            for k, name in enumerate(proximals):
                values = log.rows[name].to_numpy()
                rows = taught & np.isfinite(values) & ~approves[:, arm]
                treated, control = (quick_fit(self._inputs, values, 1.0 * (rows & (drawn == a))) for a in (arm, 0))
                clues[:, arm - 1, k] = treated - control
            if approves[:, arm].any():
                clues[:, arm - 1, -1] = quick_fit(self._inputs, 1.0 * ~approves[:, arm], 1.0 * taught)
            elif "verdict" in log.rows:
                objects = (log.rows["verdict"] != "approve").to_numpy(dtype=float)
                clues[:, arm - 1, -1] = quick_fit(self._inputs, objects, 1.0 * (taught & (log.arm == arm)))
        centre, spread = clues[taught].mean(axis=(0, 1)), clues[taught].std(axis=(0, 1))
        varies = spread > 1e-9 * np.abs(centre)
        return (clues - centre)[:, :, varies] / spread[varies]

    @cached_property
    def _objections(self) -> Floats:
        """[row, treatment, kind]. The teacher may see verdicts, since the router learns only their average."""
        verdicts = self.fit.shadow.verdicts.astype("str")
        kinds = verdicts.stack().value_counts().drop("approve", errors="ignore").index[:_MOST_VERDICTS]
        found = np.zeros((len(self.log.arm), self.log.n_arms - 1, len(kinds)))
        for arm in range(1, self.log.n_arms):
            if (column := verdicts.get(f"shadow_verdict_{arm}", verdicts.get("shadow_verdict"))) is not None:
                for k, kind in enumerate(kinds):
                    found[:, arm - 1, k] = column == kind
        return found

    def _terms(self, clues: Floats, row: Ints, arm: Ints) -> tuple[list[Kind], Floats]:
        """For one model of all treatments, which often stop the same mistakes. Indicators are doubled to unit size."""
        which, objects = np.eye(self.log.n_arms - 1)[arm], self._objections[row].any(axis=2)
        features, owner = self._inputs[row], self.schema.field_of_input
        fields = [features[:, owner == k] * (2 if field.levels else 1) for k, field in enumerate(self.schema.fields)]
        seen = [2 * self._objections[row, arm], 2 * (objects * (1 - which)).sum(axis=1, keepdims=True)]
        hints = [column[:, None] for column in clues[row, arm].T]
        kinds = [(_FEATURE_SIZE, fields), (_CLUE_SIZE, seen), (_CLUE_SIZE, hints)]
        inputs = np.hstack([*fields, *seen, *hints, which])
        if which.shape[1] > 1:
            apart = which - 1 / which.shape[1]
            own = kinds[inputs.shape[1] * which.shape[1] > _MOST_COLUMNS :]
            kinds += [
                (size, [np.hstack([b * side[:, None] for side in apart.T]) for b in blocks]) for size, blocks in own
            ]
            kinds.append((_CLUE_SIZE, [apart]))
        return kinds, inputs
