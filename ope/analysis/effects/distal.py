"""Effects of one review on the episode's final outcome: the "local" and "once" estimands."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.effects.terms import TermEstimates, Terms
from ope.analysis.formulas import columns_named, control_matrix
from ope.arrays import Bools, Floats, Ints, backward_recursion
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, warn
from ope.estimators.blend import MISFIT, misfit_scores, why_no_blips
from ope.estimators.excursions import aipw_scores, projection_scores
from ope.estimators.interface import EstimatorInput
from ope.estimators.overlap import Overlap, follow_probabilities
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate, effective_sample_size, from_influence, with_model_error
from ope.inference.small_sample import adjust_for_skew
from ope.log.model import Log
from ope.models.fit import Fit, fit
from ope.models.outcome_model import LeastSquares
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING

_FEW_UNREVIEWED = "too few episodes, or too few of the long ones, go unreviewed"


def row_scores(data: Trajectories, estimand: str, arm: int) -> Floats:
    """Return an out-of-fold doubly robust score for the effect of `arm` on each row, shape [rows]."""
    if estimand == "local":
        return aipw_scores(data, data.reward_to_go(), arm)
    # This is the recursion of `dr_scores` for never reviewing. Each row takes its result at the next row.
    ratio = (data.arm == 0) / data.drawn_propensity
    terms = ratio * data.reward + np.where(data.randomized, data.q[:, 0] - ratio * data.drawn(data.q), 0.0)
    never_again = np.roll(backward_recursion(terms, ratio, data.offsets), -1)
    never_again[data.offsets[1:] - 1] = 0
    return aipw_scores(data, data.reward + never_again, arm)


def least_squares(log: Log, controls: str) -> LeastSquares:
    """Return the linear outcome model on a formula of controls.

    As in MRTAnalysis, ineligible rows join the control arm's regression, provided that the formula is defined on them.
    """
    complete = log.rows[sorted(columns_named(controls, log))].notna().all(axis=1).to_numpy()
    rows = log.randomized | (~log.eligible & complete)
    try:
        return LeastSquares(control_matrix(controls, log, rows), rows)
    except LogError:
        return LeastSquares(control_matrix(controls, log, log.randomized), log.randomized)


@dataclass(frozen=True)
class Distal:
    """Estimates one of the two estimands on one log. `model` is the user's outcome model, if any."""

    log: Log
    estimand: str
    fit: Fit
    model: Any = None

    @classmethod
    def of(
        cls, log: Log, estimand: str, outcome: str, features: tuple[str, ...], shadow: bool, model: Any = None
    ) -> "Distal":
        """Fit the outcome model, with shadow verdicts if `shadow` allows them and the estimand can use them."""
        if estimand == "once" and (log.propensity[:, 0] == 0).any():
            raise LogError(
                f"{log.source}: has mandatory reviews, so it cannot say what follows from never reviewing again. "
                "Use --estimand local, or mark those rows ineligible."
            )
        fitted = fit(log, outcome, features, shadow, model)
        if estimand == "local" and "propensity" in fitted.shadow.changed_by_approval:
            warn(
                Code.SHADOW_NOT_USED,
                f"{log.source}: an approval changes later propensities, so local effects do not use shadow verdicts.",
            )
            fitted = fit(log, outcome, features, False, model)
        return cls(log, estimand, fitted, model)

    @property
    def results(self) -> Floats:
        """The outcome of each row's episode, shape [rows]."""
        return self.fit.totals[self.log.episode_of_row]

    @property
    def observed(self) -> Bools:
        """Whether each row's episode has an outcome."""
        return self.fit.observed[self.log.episode_of_row]

    @cached_property
    def _never_again(self) -> EstimatorInput:
        """The policy that never reviews, which makes the later decisions for the "once" estimand."""
        return EstimatorInput(self.log, self.fit, np.tile(np.eye(1, self.log.n_arms), (len(self.log.arm), 1)))

    @cached_property
    def _uses_blips(self) -> bool:
        """Whether the estimand needs that policy's blip model, and the log can fit one."""
        return self.estimand == "once" and not why_no_blips(self.fit.with_outcomes.decisions)

    @cached_property
    def _lacks_support(self) -> bool:
        """Whether the estimand needs episodes with no later review, and the log has too few."""
        if self.estimand != "once":
            return False
        overlap = Overlap.of(follow_probabilities(self._never_again)[self.fit.observed])
        # A share of 1 / sqrt(n) can move the mean of n outcomes by about its standard error.
        has_unseen = overlap.unseen_share > self.fit.observed.sum() ** -0.5
        return has_unseen or effective_sample_size(self._never_again.weights[1]) < TUNING.min_ess

    @property
    def method(self) -> str:
        """The description for the `method` column."""
        if self._uses_blips:
            return f"{'model-based: ' if self._lacks_support else ''}blip model, corrected by weights"
        if isinstance(self.model, LeastSquares):
            return "AIPW with least-squares controls"
        return "cross-fitted AIPW" if self.estimand == "local" else "doubly robust"

    def scores(self, arm: int) -> Floats:
        """Return a score for the effect of `arm` on each row of the log, shape [rows]."""
        if not self._uses_blips:
            return row_scores(self.fit.trajectories, self.estimand, arm)
        model, blend = self._never_again.blip_model, self._never_again.blend
        return self._on_rows(model.row_effects(arm, blend.trace, blend.error_trace).scores)

    def scores_if(self, arm: int, outcome: float) -> Floats:
        """Return the same scores, if every missing outcome had been `outcome`."""
        return replace(self, fit=self.fit.impute(self.log, outcome)).scores(arm)

    def estimate(self, arm: int, terms: Terms, clusters: Clusters) -> TermEstimates:
        """Return the effect of `arm` for each term."""
        cluster = clusters.of_episode[self.log.episode_of_row[terms.rows]]
        if self._uses_blips:
            return self._from_blips(arm, terms, clusters.select(self.fit.observed), cluster)
        scores = self.scores(arm)[terms.rows]
        if isinstance(self.model, LeastSquares):  # this follows its paper exactly, with no allowance for skew
            return self._with_plain_sandwich(scores, terms, cluster, clusters.count)
        low_ess = Diagnostic(Code.LOW_ESS, f"{_FEW_UNREVIEWED}, so the interval may be too narrow")
        estimates = list(map(adjust_for_skew, _by_term(scores, terms, cluster)))
        return TermEstimates(estimates, self.fit.shadow, (low_ess,) if self._lacks_support else ())

    def _from_blips(self, arm: int, terms: Terms, episodes: Clusters, cluster: Ints) -> TermEstimates:
        """Estimate with the blip model. Each standard error adds the blips' own error to that of the scores."""
        model, blend = self._never_again.blip_model, self._never_again.blend
        effects = model.row_effects(arm, blend.trace, blend.error_trace)
        values = terms.coefficients(self._on_rows(effects.scores)[terms.rows])
        given_blips = _by_term(self._on_rows(effects.error_scores)[terms.rows], terms, cluster)
        through_blips = terms.coefficients(self._on_rows(effects.gradient)[terms.rows]) @ effects.influence.T
        estimates = [
            with_model_error(estimate, value, np.bincount(episodes.of_episode, error).astype(float))
            for estimate, value, error in zip(given_blips, values, through_blips, strict=True)
        ]
        diagnostics, misfit = list(model.diagnostics()), episodes.estimate(misfit_scores(model.scores, blend.probe))
        if blend.trace < TUNING.safe_trace and misfit.p_value < TUNING.misfit_level:
            diagnostics.append(MISFIT)
        if self._lacks_support:
            message = f"the estimate relies on a model that cannot be checked, because {_FEW_UNREVIEWED}"
            diagnostics.append(Diagnostic(Code.MODEL_BASED, message))
        return TermEstimates(list(map(adjust_for_skew, estimates)), self.fit.shadow, tuple(diagnostics))

    def _on_rows(self, by_decision: Floats) -> Floats:
        """Spread values for the decisions of episodes with an outcome over all the rows, with 0 on the others."""
        values = np.zeros((len(self.log.arm), *by_decision.shape[1:]))
        values[self.observed & self.fit.trajectories.randomized] = by_decision
        return values

    def _with_plain_sandwich(self, scores: Floats, terms: Terms, cluster: Ints, n_clusters: int) -> TermEstimates:
        """Use the uncorrected sandwich of Qian (2025), whose degrees of freedom are the clusters minus the terms."""
        present = [k for k in range(len(terms.names)) if terms.members(k).any()]
        estimates, df = [UNKNOWN] * len(terms.names), n_clusters - (len(present) if terms.group is None else 1)
        for k, column in zip(present, projection_scores(scores, terms.matrix()[:, present]).T, strict=True):
            estimates[k] = from_influence(column.mean(), np.bincount(cluster, column - column.mean()) / len(column), df)
        needed = max(TUNING.min_clusters_uncorrected, TUNING.clusters_per_control * self.model.controls.shape[1])
        message = "with so few clusters, least-squares controls make the interval too narrow (leave out --controls)"
        diagnostics = (Diagnostic(Code.UNCORRECTED_SANDWICH, message),) if n_clusters < needed else ()
        return TermEstimates(estimates, self.fit.shadow, diagnostics)


def _by_term(scores: Floats, terms: Terms, cluster: Ints) -> list[Estimate]:
    """Return the mean score of each group, or the scores' regression coefficients on the moderators."""
    if terms.group is not None:
        groups = map(terms.members, range(len(terms.names)))
        return [Estimate.from_scores(scores[rows], cluster[rows]) for rows in groups]
    estimates = [Estimate.from_scores(column, cluster) for column in projection_scores(scores, terms.matrix()).T]
    return [replace(each, df=max(each.df + 1 - len(estimates), 0)) for each in estimates]
