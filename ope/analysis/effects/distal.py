"""Effects of one review on the episode's final outcome: the local and once estimands."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ope.analysis.effects.terms import Found, Terms
from ope.analysis.formulas import columns_named, design_matrix
from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, warn
from ope.estimators.blend import Blend, blend, why_no_blips
from ope.estimators.excursions import aipw_scores, projection_scores
from ope.estimators.snmm import BlipModel, RowEffects
from ope.estimators.weighting import dr_from_each_row, final_weights
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate, effective_sample_size, from_influence, with_model_error
from ope.inference.limits import LEAST_ESS, MISFIT_DOUBT, MISFIT_LEVEL, SAFE_CARRY
from ope.log.model import Log
from ope.models.fit import Fit, fit
from ope.models.outcome_model import LeastSquares
from ope.models.trajectories import Trajectories

_CLUSTERS_PER_CONTROL, _LEAST_CLUSTERS_UNCORRECTED = 10, 50


def _never(data: Trajectories) -> Floats:
    return np.tile(np.eye(data.logged.shape[1])[0], (len(data.arm), 1))


def row_scores(data: Trajectories, estimand: str, arm: int) -> Floats:
    """Per row, an out-of-fold doubly robust score for the effect of `arm` there."""
    if estimand == "local":
        return aipw_scores(data, data.reward_to_go(), arm)
    later = np.roll(dr_from_each_row(data, _never(data)), -1)
    later[data.offsets[1:] - 1] = 0
    return aipw_scores(data, data.reward + later, arm)


def least_squares(log: Log, controls: str) -> LeastSquares:
    """Ineligible rows join the control arm's regression, as in MRTAnalysis, if the formula is defined on them."""
    rows = log.randomized | (
        ~log.eligible & log.rows[sorted(columns_named(controls, log))].notna().all(axis=1).to_numpy()
    )
    try:
        return LeastSquares(design_matrix(controls, log, rows).to_numpy(), rows)
    except LogError:
        return LeastSquares(design_matrix(controls, log, log.randomized).to_numpy(), log.randomized)


@dataclass(frozen=True)
class Distal:
    log: Log
    estimand: str
    outcome: str
    features: tuple[str, ...]
    fit: Fit
    model: Any = None

    @classmethod
    def of(
        cls, log: Log, estimand: str, outcome: str, features: tuple[str, ...], shadow: bool, model: Any = None
    ) -> "Distal":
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
        return cls(log, estimand, outcome, features, fitted, model)

    @property
    def results(self) -> Floats:
        return self.fit.totals[self.log.episode_of_row]

    @property
    def observed(self) -> Bools:
        return self.fit.observed[self.log.episode_of_row]

    @cached_property
    def _by_blips(self) -> bool:
        return self.estimand == "once" and why_no_blips(self.fit.with_outcomes.decisions) is None

    @cached_property
    def _few_followers(self) -> bool:
        data = self.fit.with_outcomes
        return self.estimand == "once" and effective_sample_size(final_weights(data, _never(data))) < LEAST_ESS

    @property
    def method(self) -> str:
        if self._by_blips:
            return "model-based: " * self._few_followers + "blip model, corrected by weights"
        if isinstance(self.model, LeastSquares):
            return "AIPW with least-squares controls"
        return "cross-fitted AIPW" if self.estimand == "local" else "doubly robust"

    def scores(self, arm: int) -> Floats:
        """Per row of the log."""
        if not self._by_blips:
            return row_scores(self.fit.trajectories, self.estimand, arm)
        return self._on_rows(self._from_blips(arm)[0].scores)

    def scores_if(self, arm: int, ending: float) -> Floats:
        return replace(self, fit=self.fit.completed(self.log, ending)).scores(arm)

    def _from_blips(self, arm: int) -> tuple[RowEffects, BlipModel, Blend]:
        data = self.fit.with_outcomes
        model = BlipModel(self.fit.blip_design(), _never(data)[data.randomized])
        choice = blend(model)
        return model.row_effects(arm, choice.carry, choice.carry_for_errors), model, choice

    def _on_rows(self, by_decision: Floats) -> Floats:
        values = np.zeros((len(self.log.arm), *by_decision.shape[1:]))
        values[self.observed & self.fit.trajectories.randomized] = by_decision
        return values

    def estimate(self, arm: int, terms: Terms, clusters: Clusters) -> Found:
        cluster = clusters.of_episode[self.log.episode_of_row[terms.rows]]
        if isinstance(self.model, LeastSquares):
            return self._uncorrected(self.scores(arm)[terms.rows], terms, cluster, clusters.count)
        if not self._by_blips:
            doubt = Diagnostic(
                Code.LOW_ESS,
                f"fewer than {LEAST_ESS} effective episodes go unreviewed, so the interval may be too narrow",
            )
            estimates = _by_term(self.scores(arm)[terms.rows], terms, cluster)
            return Found(estimates, self.fit.shadow, (doubt,) * self._few_followers)

        effects, model, choice = self._from_blips(arm)
        owners = clusters.select(self.fit.observed)
        values = terms.coefficients(self._on_rows(effects.scores)[terms.rows])
        through_blips = terms.coefficients(self._on_rows(effects.gradient)[terms.rows]) @ effects.influence.T
        given_blips = _by_term(self._on_rows(effects.spread)[terms.rows], terms, cluster)
        estimates = [
            with_model_error(estimate, value, np.bincount(owners.of_episode, error).astype(float))
            for estimate, value, error in zip(given_blips, values, through_blips, strict=True)
        ]
        misfits = choice.carry < SAFE_CARRY and owners.estimate(choice.misfit).p_value < MISFIT_LEVEL
        return Found(estimates, self.fit.shadow, (*model.doubts, *[MISFIT_DOUBT] * bool(misfits)))

    def _uncorrected(self, scores: Floats, terms: Terms, cluster: Ints, count: int) -> Found:
        """The plain sandwich of Qian (2025), with as many degrees of freedom as clusters, less terms."""
        present = [k for k in range(len(terms.names)) if terms.members(k).any()]
        estimates = [UNKNOWN] * len(terms.names)
        for k, column in zip(present, projection_scores(scores, terms.matrix()[:, present]).T, strict=True):
            influence = np.bincount(cluster, column - column.mean()) / len(column)
            estimates[k] = from_influence(
                column.mean(), influence, count - (len(present) if terms.group is None else 1)
            )
        few = count < max(_LEAST_CLUSTERS_UNCORRECTED, _CLUSTERS_PER_CONTROL * self.model.controls.shape[1])
        doubt = Diagnostic(
            Code.UNCORRECTED_SANDWICH,
            "with so few clusters, least-squares controls make the interval too narrow (leave out --controls)",
        )
        return Found(estimates, self.fit.shadow, (doubt,) * few)


def _by_term(scores: Floats, terms: Terms, cluster: Ints) -> list[Estimate]:
    if terms.group is not None:
        return [
            Estimate.from_scores(scores[rows], cluster[rows]) for rows in map(terms.members, range(len(terms.names)))
        ]
    estimates = [Estimate.from_scores(column, cluster) for column in projection_scores(scores, terms.matrix()).T]
    return [replace(each, df=max(each.df + 1 - len(estimates), 0)) for each in estimates]
