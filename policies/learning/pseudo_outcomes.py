"""Pseudo-outcomes, the targets that learners fit: estimates of each treatment's gain at every decision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Bools, Floats, Ints, at_arm, product_before, sum_after
from ope.estimators.excursions import aipw_scores
from ope.log.model import Log
from ope.models.crossfit import Folds
from ope.models.fit import Fit
from ope.models.regressors import ridge
from ope.models.trajectories import merge_equivalent_arms, merged_arm
from policies.learning.boosting import quick_fit
from policies.learning.smoothing import Family, smooth
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.routers.encoding import RouterEncoder
from policies.routers.models import ActionMask, best_arms

ThresholdRule = Callable[[Floats], Floats]  # from gains [rows, treatments] to cost thresholds [treatments]


@dataclass(frozen=True)
class PseudoOutcomeBuilder:
    """Builds training sets for one outcome. Its arrays have a row for every row of the log, eligible or not.

    With regimes, `fit` has each episode's own regime's probabilities. Under their mixture, a review would also signal
    later reviews. So only the stochastic regimes give scores, and the others help to fit the auxiliary predictors.
    """

    log: Log
    fit: Fit
    like_control: Bools  # [rows, arms]. Unlike `fit.shadow.like_control`, it covers the deterministic regimes' rows.
    sign: int  # -1 if lower is better. Scores are multiplied by it, so learners always maximise.
    encoder: RouterEncoder
    mask: ActionMask

    def training_set(self, episodes: Bools, thresholds_for: ThresholdRule, iterations: int) -> TrainingSet:
        """Return a training set in which only the marked episodes have weight.

        The first scores estimate a review's advantage when the logging policy makes all later decisions. Each round
        of policy iteration re-estimates it under the current greedy router. To do so, it removes the fitted effects
        (blips) of the later logged arms, and adds those of the router's choices (Murphy, 2003). This needs no Markov
        state, but it adds noise, so a round is kept only if it clearly improves the router's choices.
        """
        log, data, allowed = self.log, self.fit.trajectories, self.log.possible
        seen = (episodes & self.fit.observed)[log.episode_of_row] & log.eligible & ~log.forced & allowed[:, 0]
        own = log.propensity if log.regimes is None else log.regimes.own_probabilities(log.episode_of_row)
        used = seen & (at_arm(own, log.arm) < 1) & (own[:, 0] != 0)
        # These folds only tune the smoothing, which needs several of them, so a log of a few blocks is split anyway.
        enough_blocks = log.block_of_episode.max() + 1 >= LEARNING.min_clusters
        groups = log.block_of_episode if enough_blocks else np.arange(log.n_episodes)
        folds = Folds.assign(LEARNING.smoothing_folds, groups).take(log.episode_of_row)
        one_hot = np.eye(log.n_arms)

        # One regression smooths all treatments, with an observation for each (row, treatment) pair.
        row, treatment = np.nonzero((data.logged[:, 1:] != 0) & used[:, None])
        families, inputs = self._regressors(self._auxiliary_predictors(seen), row, treatment)
        pair_folds = folds.take(row)
        precision = 1 / (1 / data.logged[row, treatment + 1] + 1 / data.logged[row, 0])
        if np.isnan(data.logged).any():  # A `pscore` column gives only the probability of the assigned arm.
            precision[:] = 1.0

        def score(later_losses: Floats) -> tuple[Floats, Floats, Floats]:
            """Return raw, smoothed and out-of-fold smoothed scores, each of shape [rows, treatments]."""
            result = data.reward_to_go() - self.sign * self._residualize(later_losses, used & data.randomized)
            aipw = np.column_stack([aipw_scores(data, result, arm) for arm in range(1, log.n_arms)])
            scores, smoothed, blips = np.zeros((3, *aipw.shape))
            scores[row, treatment] = target = self.sign * aipw[row, treatment]
            smoothed[row, treatment], blips[row, treatment] = smooth(families, inputs, target, precision, pair_folds)
            return scores, smoothed, blips

        def greedy(smoothed: Floats, weight: Floats) -> tuple[Floats, Floats]:
            """Return the greedy router's one-hot choices, shape [rows, arms], and the thresholds that it used."""
            gains = np.column_stack([quick_fit(self._inputs, column, weight) for column in smoothed.T])
            thresholds = thresholds_for(gains)
            return one_hot[best_arms(gains - thresholds, allowed)], thresholds

        scores, smoothed, blips = score(np.zeros(len(used)))
        weight = used.astype(float)
        choices, thresholds = greedy(smoothed, weight)
        for _ in range(iterations):
            # Following the router later gives up the logged arm's blip, gains its own, and pays for its reviews.
            losses = ((one_hot[log.arm] - choices)[:, 1:] * blips).sum(axis=1) + choices[:, 1:] @ thresholds
            new_scores, new_smoothed, blips = score(sum_after(losses, log.offsets))
            ratio = data.drawn(merge_equivalent_arms(choices, self.fit.shadow.like_control)) / data.drawn_propensity
            traces = product_before(1 + LEARNING.trace * (ratio - 1), log.offsets)
            new_weight = used * np.minimum(traces, LEARNING.max_weight)
            new_choices, thresholds = greedy(new_smoothed, new_weight)
            improvement = new_weight * ((new_choices - choices)[:, 1:] * (new_scores - thresholds)).sum(axis=1)
            if not improvement.sum() > LEARNING.improvement_z * np.linalg.norm(improvement):
                break
            scores, smoothed, weight, choices = new_scores, new_smoothed, new_weight, new_choices

        rows = log.eligible
        return TrainingSet(
            features=log.eligible_covariates.reset_index(drop=True),
            encoder=self.encoder,
            inputs=self._inputs[rows],
            mask=self.mask,
            allowed=allowed[rows],
            episode=log.episode_of_row[rows],
            fold=folds.of_unit[rows],
            weight=weight[rows],
            scores=scores[rows],
            smoothed=smoothed[rows],
        )

    @cached_property
    def _inputs(self) -> Floats:
        return self.encoder.expand(self.encoder.values(self.log.rows))

    def _residualize(self, values: Floats, rows: Bools) -> Floats:
        """Subtract what the features predict, shape [rows]. That part is the same in every arm, and only adds noise."""
        if not values[rows].any():
            return values
        design = np.column_stack([np.ones(len(values)), self._inputs])
        return values - design @ ridge(design[rows], values[rows], 1.0)

    def _auxiliary_predictors(self, used: Bools) -> Floats:
        """Return standardized predictors of each treatment's effect, shape [rows, treatments, predictors].

        They are the review's fitted effect on each proximal result, and its fitted probability of objecting. These are
        far easier to learn than the effect on the outcome, which often follows them. They are functions of the
        features alone, so using them adds no assumption.
        """
        log, approves, assigned = self.log, self.like_control, merged_arm(self.log, self.like_control)
        proximals = log.family("proximal")[: LEARNING.max_proximals]
        predictors = np.zeros((len(used), log.n_arms - 1, len(proximals) + 1))
        for arm in range(1, log.n_arms):
            for k, name in enumerate(proximals):
                values = log.rows[name].to_numpy()
                rows = used & np.isfinite(values) & ~approves[:, arm]
                treated, control = (quick_fit(self._inputs, values, 1.0 * (rows & (assigned == a))) for a in (arm, 0))
                predictors[:, arm - 1, k] = treated - control
            if approves[:, arm].any():
                predictors[:, arm - 1, -1] = quick_fit(self._inputs, 1.0 * ~approves[:, arm], 1.0 * used)
            elif "verdict" in log.rows:
                objects = (log.rows["verdict"] != "approve").to_numpy(dtype=float)
                predictors[:, arm - 1, -1] = quick_fit(self._inputs, objects, 1.0 * (used & (log.arm == arm)))
        centre, spread = predictors[used].mean(axis=(0, 1)), predictors[used].std(axis=(0, 1))
        varies = spread > 1e-9 * np.abs(centre)
        return (predictors - centre)[:, :, varies] / spread[varies]

    @cached_property
    def _objections(self) -> Floats:
        """Indicators of the commonest shadow verdicts other than approval, shape [rows, treatments, kinds].

        A router cannot see verdicts. Smoothing may, because the router is then fitted to their average.
        """
        verdicts = self.fit.shadow.verdicts.astype("str")
        kinds = verdicts.stack().value_counts().drop("approve", errors="ignore").index[: LEARNING.max_verdict_kinds]
        indicators = np.zeros((len(self.log.arm), self.log.n_arms - 1, len(kinds)))
        for arm in range(1, self.log.n_arms):
            if (column := verdicts.get(f"shadow_verdict_{arm}", verdicts.get("shadow_verdict"))) is not None:
                for k, kind in enumerate(kinds):
                    indicators[:, arm - 1, k] = column == kind
        return indicators

    def _regressors(self, auxiliary: Floats, row: Ints, treatment: Ints) -> tuple[list[Family], Floats]:
        """Return the `families` and `inputs` for `smooth`, with a row for each (row, treatment) pair.

        Treatments share one model, because they often stop the same mistakes. Indicators are doubled, which gives a
        balanced one a standard deviation of 1.
        """
        n_treatments = self.log.n_arms - 1
        which, objects = np.eye(n_treatments)[treatment], self._objections[row].any(axis=2)
        encoded, owner = self._inputs[row], self.encoder.field_of_column
        fields = [encoded[:, owner == k] * (2 if field.levels else 1) for k, field in enumerate(self.encoder.fields)]
        # This treatment's verdict, and the number of other treatments that object.
        verdicts = [2 * self._objections[row, treatment], 2 * (objects * (1 - which)).sum(axis=1, keepdims=True)]
        predictors = [column[:, None] for column in auxiliary[row, treatment].T]
        prior = LEARNING.auxiliary_prior
        families = [(LEARNING.feature_prior, fields), (prior, verdicts), (prior, predictors)]
        inputs = np.hstack([*fields, *verdicts, *predictors, which])
        if n_treatments > 1:  # Each treatment also gets its own deviations from the shared coefficients.
            contrasts = which - 1 / n_treatments
            varying = families[1:] if inputs.shape[1] * n_treatments > LEARNING.max_interactions else families
            families += [
                (size, [np.hstack([group * contrast[:, None] for contrast in contrasts.T]) for group in groups])
                for size, groups in varying
            ]
            families.append((prior, [contrasts]))
        return families, inputs
